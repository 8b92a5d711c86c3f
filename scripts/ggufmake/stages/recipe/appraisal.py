"""Turns what one backward pass saw at a matrix into the KL divergence that each type would cost there.

To second order, noise in a weight costs half its variance times the Fisher information there. A sample of rows is
rounded at each type, and judged on text that the rounding has not seen.
"""

import math
import zlib
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ggufmake.llama.ggml import Ggml
from ggufmake.stages.recipe import calibration, grid, rounding, rows
from ggufmake.stages.recipe.findings import Findings
from ggufmake.stages.recipe.network import Link, Network, Site

SAMPLED_ROWS = 256
# A token counts by this power of its gradient's energy. The full power would leave only a few tokens counting.
TEMPER = 0.5
# Rows help each other only where held-out text shows a clear gain, and then about this power of it comes true.
MOST_ROW_EXPOSURE, ROW_TRUST = 0.75, 0.7
# For these types llama.cpp keeps activations, or sums of 32 of them, as float16. One overflow spoils every output.
OVERFLOWING, SAFE_ACTIVATION, RUIN = ("f16", "q4_1", "q5_1"), 2.0**14, 1.0


@dataclass
class Evidence:
    """For each batch, a site's inputs and how much each token's outputs matter. For each tensor, how much each row."""

    inputs: list[Tensor] = field(default_factory=list)
    stakes: list[Tensor] = field(default_factory=list)
    masses: dict[str, Tensor] = field(default_factory=dict)
    bands: dict[str, list[Tensor]] = field(default_factory=dict)
    products: int = 0  # the first batches, whose inputs llama.cpp multiplies: an embedding's only where it is the head

    def add(self, given: Tensor, gradients: dict[Link, Tensor], banded: bool) -> None:
        lengths = torch.linalg.vector_norm(given, dim=-1, dtype=torch.float32).flatten().square()
        self.inputs.append(given.detach())
        self.products += 1
        self.stakes.append(torch.zeros(given.shape[:-1]))
        for link, gradient in gradients.items():
            squares = gradient.flatten(0, 1).to(torch.float32, copy=True).square_()
            stakes = squares @ torch.zeros(squares.shape[1]).index_fill_(0, link.rows, 1)
            self.stakes[-1] += stakes.view(given.shape[:-1])
            self.masses[link.name] = self.masses.get(link.name, 0) + (lengths @ squares)[link.rows]
            if banded and len(link.rows) % rows.RUN == 0:
                weights = (stakes + 0.01 * stakes.mean() + 1e-30) ** (TEMPER - 1)
                found = rows.moments(gradient.flatten(0, 1)[:, link.rows].float(), weights)
                self.bands.setdefault(link.name, []).append(found)


def _shares(stakes: list[Tensor], power: float) -> Tensor:
    """First tokens are all much alike, and attention leans on them, so together they keep their whole share."""
    values = torch.stack(stakes)
    values = values / values.mean().clamp(min=1e-30) + 0.01
    for part in values[..., :1], values[..., 1:]:
        whole = part.sum()
        part.pow_(power).mul_(whole / part.sum())
    return values / values.sum()


def _activation_noise(inputs: Tensor, block: int) -> float:
    """llama.cpp rounds the inputs of a quantized matrix to 8 bits, in blocks as long as the weights' own."""
    blocks = inputs.unflatten(-1, (-1, block))
    steps = (blocks.abs().amax(dim=-1, keepdim=True) / 127).clamp_(min=1e-30)
    return float((blocks / steps).round_().mul_(steps).sub_(blocks).square_().sum())


def _may_overflow(inputs: list[Tensor]) -> bool:
    blocks = (given.unflatten(-1, (-1, math.gcd(given.shape[-1], 32))) for given in inputs)
    return any(max(block.abs().max(), block.sum(dim=-1).abs().max()) > SAFE_ACTIVATION for block in blocks)


def _relay(bands: list[Tensor]) -> tuple[dict[str, Tensor], float]:
    """The arrays of a relay, if one pays, and the share of the cost that it leaves."""
    if bands:
        fitted, unseen = (torch.stack(part).sum(dim=0) for part in calibration.split(bands))
        if 0 < (exposure := rows.Relay.fit(fitted).exposure(unseen)) < MOST_ROW_EXPOSURE:
            return rows.Relay.fit(fitted + unseen)._asdict(), exposure**ROW_TRUST
    return {}, 1


def appraise(network: Network, ggml: Ggml, site: Site, evidence: Evidence, scored: float, findings: Findings) -> None:
    """Adds a site's tensors to the findings. `scored` is the number of predictions that the gradients came from."""
    power = 1 if site is network.entrance or site is network.exit else TEMPER
    (inputs, unseen_inputs), (stakes, unseen_stakes) = map(calibration.split, (evidence.inputs, evidence.stakes))
    metric = calibration.metric(network, inputs, list(_shares(stakes, power)))
    unseen = torch.cat(unseen_inputs).flatten(0, 1).float().mul_(torch.cat(unseen_stakes).flatten().sqrt()[:, None])
    unseen /= unseen.norm().clamp(min=1e-30)
    kinds = {kind: ggml.block_size(kind) for kind in grid.candidates(ggml, unseen.shape[1])}
    multiplied = unseen[: sum(stake.numel() for stake in calibration.split(evidence.stakes[: evidence.products])[1])]
    noise = {block: _activation_noise(multiplied, block) for block in set(kinds.values()) - {1}}
    risky = OVERFLOWING if _may_overflow(evidence.inputs[: evidence.products]) else ()
    unseen, shares = unseen.to(network.fastest), _shares(evidence.stakes, power)

    def harm(errors: Tensor) -> float:
        return float((errors.to(unseen.dtype) @ unseen.T).float().square_().sum()) / SAMPLED_ROWS

    for link in site.links:
        weights, random = network.weights(link.name), torch.Generator().manual_seed(zlib.crc32(link.name.encode()))
        sizes = weights.square().mean(dim=1).sqrt_().clamp_(min=1e-15)
        chances = evidence.masses[link.name] * sizes * sizes
        scale = float(chances.sum()) / scored / 2
        chosen = torch.multinomial(chances + 1e-30, SAMPLED_ROWS, replacement=True, generator=random)
        sample, sizes = weights[chosen], sizes[chosen, None]
        relay, left = _relay(evidence.bands.get(link.name, []))
        findings.arrays[link.name] = {"shares": shares, "energy": metric.energy, **relay}
        findings.costs[link.name], findings.plain_costs[link.name] = {}, {}
        for kind, block in kinds.items():
            plain = ggml.dequantize(kind, grid.encode(ggml, kind, sample.numpy(), metric.energy.numpy()))
            for table, errors, share in (
                (findings.costs, rounding.quantize(ggml, kind, sample, metric)[1], left),
                (findings.plain_costs, sample - torch.from_numpy(plain), 1),
            ):
                cost = scale * (share * harm(errors / sizes) + noise.get(block, 0))
                table[link.name][kind] = cost if math.isfinite(cost) and kind not in risky else RUIN
