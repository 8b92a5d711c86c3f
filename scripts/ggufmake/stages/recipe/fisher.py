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
from ggufmake.stages.recipe import calibration, gptq, grid, row_feedback
from ggufmake.stages.recipe.costs import Sensitivities
from ggufmake.stages.recipe.network import InputGroup, MatchedTensor, Network

SAMPLED_ROWS = 256
# A token's weight in the Hessian is this power of its squared gradient. At 1, only a few tokens would count.
TEMPER = 0.5
# Row feedback is used only where it leaves less than this share of the cost on held-out text. That estimate is
# optimistic, so it is raised to the power ROW_TRUST.
MOST_REMAINING_COST, ROW_TRUST = 0.75, 0.7
# For these types llama.cpp keeps activations, or sums of 32 of them, as float16. One overflow spoils every output.
OVERFLOWING, SAFE_ACTIVATION, RUINOUS_COST = ("f16", "q4_1", "q5_1"), 2.0**14, 1.0


@dataclass
class FisherTerms:
    """What the backward pass saw at one InputGroup.

    For each batch: its `inputs`, and in `token_fisher` the squared norm of the gradient at each token's outputs. For
    each tensor: the trace of the Fisher matrix of each row's weights and, for attention, that matrix across rows.
    """

    inputs: list[Tensor] = field(default_factory=list)
    token_fisher: list[Tensor] = field(default_factory=list)
    row_fisher: dict[str, Tensor] = field(default_factory=dict)
    band_fishers: dict[str, list[Tensor]] = field(default_factory=dict)
    products: int = 0  # the first batches, whose inputs llama.cpp multiplies: an embedding's only where it is the head

    def add(self, given: Tensor, gradients: dict[MatchedTensor, Tensor], banded: bool) -> None:
        lengths = torch.linalg.vector_norm(given, dim=-1, dtype=torch.float32).flatten().square()
        self.inputs.append(given.detach())
        self.products += 1
        self.token_fisher.append(torch.zeros(given.shape[:-1]))
        for matched, gradient in gradients.items():
            squares = gradient.flatten(0, 1).to(torch.float32, copy=True).square_()
            token_fisher = squares @ torch.zeros(squares.shape[1]).index_fill_(0, matched.rows, 1)
            self.token_fisher[-1] += token_fisher.view(given.shape[:-1])
            self.row_fisher[matched.name] = self.row_fisher.get(matched.name, 0) + (lengths @ squares)[matched.rows]
            if banded and len(matched.rows) % row_feedback.RUN == 0:
                weights = (token_fisher + 0.01 * token_fisher.mean() + 1e-30) ** (TEMPER - 1)
                found = row_feedback.output_fisher(gradient.flatten(0, 1)[:, matched.rows].float(), weights)
                self.band_fishers.setdefault(matched.name, []).append(found)


def _token_weights(token_fisher: list[Tensor], power: float) -> Tensor:
    """Tempers the tokens' weights. The first ones are attention sinks, so as a group they keep their total weight."""
    values = torch.stack(token_fisher)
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


def _row_feedback(band_fishers: list[Tensor]) -> tuple[dict[str, Tensor], float]:
    """The arrays of a RowFeedback, if one pays, and the share of the cost that it leaves."""
    if band_fishers:
        fitted, unseen = (torch.stack(part).sum(dim=0) for part in calibration.split(band_fishers))
        if 0 < (remaining := row_feedback.RowFeedback.fit(fitted).remaining_cost(unseen)) < MOST_REMAINING_COST:
            return row_feedback.RowFeedback.fit(fitted + unseen).arrays(), remaining**ROW_TRUST
    return {}, 1


def estimate_costs(
    network: Network, ggml: Ggml, group: InputGroup, terms: FisherTerms, scored: float, sensitivities: Sensitivities
) -> None:
    """Fills in a group's sensitivities. `scored` is the number of predictions that the gradients came from."""
    power = 1 if group is network.embedding_group or group is network.head_group else TEMPER
    (inputs, unseen_inputs), (token_fisher, unseen_fisher) = map(calibration.split, (terms.inputs, terms.token_fisher))
    hessian = calibration.hessian(network, inputs, list(_token_weights(token_fisher, power)))
    unseen = torch.cat(unseen_inputs).flatten(0, 1).float().mul_(torch.cat(unseen_fisher).flatten().sqrt()[:, None])
    unseen /= unseen.norm().clamp(min=1e-30)
    kinds = {kind: ggml.block_size(kind) for kind in grid.candidates(ggml, unseen.shape[1])}
    multiplied = unseen[: sum(batch.numel() for batch in calibration.split(terms.token_fisher[: terms.products])[1])]
    noise = {block: _activation_noise(multiplied, block) for block in set(kinds.values()) - {1}}
    risky = OVERFLOWING if _may_overflow(terms.inputs[: terms.products]) else ()
    unseen, token_weights = unseen.to(network.fastest), _token_weights(terms.token_fisher, power)

    def held_out_error(errors: Tensor) -> float:
        return float((errors.to(unseen.dtype) @ unseen.T).float().square_().sum()) / SAMPLED_ROWS

    for matched in group.tensors:
        weights = network.weights(matched.name)
        random = torch.Generator().manual_seed(zlib.crc32(matched.name.encode()))
        sizes = weights.square().mean(dim=1).sqrt_().clamp_(min=1e-15)
        row_costs = terms.row_fisher[matched.name] * sizes * sizes
        scale = float(row_costs.sum()) / scored / 2
        chosen = torch.multinomial(row_costs + 1e-30, SAMPLED_ROWS, replacement=True, generator=random)
        sample, sizes = weights[chosen], sizes[chosen, None]
        row_arrays, left = _row_feedback(terms.band_fishers.get(matched.name, []))
        sensitivities.arrays[matched.name] = {"shares": token_weights, "energy": hessian.diagonal, **row_arrays}
        sensitivities.costs[matched.name], sensitivities.plain_costs[matched.name] = {}, {}
        for kind, block in kinds.items():
            plain = ggml.dequantize(kind, grid.encode(ggml, kind, sample.numpy(), hessian.diagonal.numpy()))
            for table, errors, share in (
                (sensitivities.costs, gptq.quantize(ggml, kind, sample, hessian)[1], left),
                (sensitivities.plain_costs, sample - torch.from_numpy(plain), 1),
            ):
                cost = scale * (share * held_out_error(errors / sizes) + noise.get(block, 0))
                table[matched.name][kind] = cost if math.isfinite(cost) and kind not in risky else RUINOUS_COST
