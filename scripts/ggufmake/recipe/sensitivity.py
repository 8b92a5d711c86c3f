"""Stage: measures, once for all sizes, the KL divergence that each type of each tensor would cost the model.

To second order, noise in a weight costs half its variance times the Fisher information there. One backward pass from
random signs on the logits, scaled to the Fisher's covariance, gives that for every matrix at once.
"""

import json
import tempfile
from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save
from torch import Tensor
from torch.nn import Module

from ggufmake import console, files
from ggufmake.ggml import Ggml
from ggufmake.llama.build import Build
from ggufmake.recipe import calibration, grid, options
from ggufmake.recipe.network import EMBEDDING, Forward, Layer, Network, Site, watching
from ggufmake.recipe.rounding import Metric

SAMPLED_ROWS = 256
# Every fourth batch is kept from the metric, to show how much compensation helps on text that it has not seen.
HELD_OUT = 4
# A token counts by this power of its gradient's energy. The full power would leave only a few tokens counting.
TEMPER = 0.5
# The start of each sequence is only context. Its first tokens carry huge activations, which make their own predictions
# so touchy that they would draw the budget to a few tensors.
UNSCORED = 1 / 8
EMBEDDING_MOMENTS = ("moments", "mean", "samples")


@dataclass
class Evidence:
    """For each batch, a site's inputs and how much each token's outputs matter. For each module, how much each row."""

    inputs: list[Tensor] = field(default_factory=list)
    stakes: list[Tensor] = field(default_factory=list)
    masses: dict[Module, Tensor] = field(default_factory=lambda: defaultdict(lambda: torch.zeros(1)))

    def add(self, given: Tensor, gradients: dict[Module, Tensor]) -> None:
        lengths = torch.linalg.vector_norm(given, dim=-1, dtype=torch.float32).flatten().square()
        squares = {module: gradient.to(torch.float32, copy=True).square_() for module, gradient in gradients.items()}
        self.inputs.append(given.detach())
        self.stakes.append(torch.stack([square.sum(dim=-1) for square in squares.values()]).sum(dim=0))
        for module, square in squares.items():
            self.masses[module] = self.masses[module] + lengths @ square.flatten(0, 1)


def _shares(stakes: list[Tensor], power: float) -> Tensor:
    values = torch.stack(stakes)
    values = (values / values.mean().clamp(min=1e-30) + 0.01) ** power
    return values / values.sum()


def _activation_noise(inputs: Tensor, block: int) -> Tensor:
    """llama.cpp rounds the inputs of a quantized matrix to 8 bits, in blocks as long as the weights' own."""
    return (inputs.unflatten(-1, (-1, block)).abs().amax(dim=-1) / 127).square().sum(dim=-1) * block / 12


class _Measurement:
    def __init__(self, network: Network, ggml: Ggml, tokens: int) -> None:
        self._network, self._ggml, self._tokens = network, ggml, tokens
        self._random, self._bits = torch.Generator().manual_seed(0), np.random.default_rng(0)
        self.costs: dict[str, dict[str, float]] = {}
        self.kept: dict[str, Tensor] = {}

    def _appraise(self, site: Site, evidence: Evidence, power: float) -> None:
        if not site.links:
            return
        inputs, stakes = evidence.inputs, evidence.stakes
        self.kept[site.links[0].name] = _shares(stakes, power)
        fitted = [place for place in range(len(inputs)) if place % HELD_OUT]
        shares = list(_shares([stakes[place] for place in fitted], power))
        metric = calibration.metric(self._network, [inputs[place] for place in fitted], shares)
        unseen, stake = torch.cat(inputs[::HELD_OUT]).flatten(0, 1).float(), torch.cat(stakes[::HELD_OUT]).flatten()
        whole = (stake @ unseen.square().sum(dim=-1)).clamp(min=1e-30)
        exposed = float(stake @ metric.exposure(unseen) / whole)
        kinds = {kind: self._ggml.block_size(kind) for kind in options.candidates(self._ggml, unseen.shape[1])}
        noise = {block: float(stake @ _activation_noise(unseen, block) / whole) for block in set(kinds.values()) - {1}}
        for link in site.links:
            weights = self._network.weights(link.name)
            power_of_rows = weights.square().mean(dim=1)
            chances = evidence.masses[link.module][link.rows] * power_of_rows
            scale = float(chances.sum()) / self._tokens / (1 - UNSCORED) / 2
            rows = torch.multinomial(chances + 1e-30, SAMPLED_ROWS, replacement=True, generator=self._random)
            errors = {kind: self._error(kind, weights[rows], metric) for kind in kinds}
            self.costs[link.name] = {
                kind: scale * (exposed * errors[kind] + noise.get(block, 0) * (site is not self._network.entrance))
                for kind, block in kinds.items()
            }

    def _error(self, kind: str, rows: Tensor, metric: Metric) -> float:
        """The mean over rows of the squared error, as a share of the squared weights."""
        data = grid.encode(self._ggml, kind, rows.numpy(), metric.importance.numpy())
        errors = (torch.from_numpy(self._ggml.dequantize(kind, data)) - rows).square() @ metric.importance
        return float((errors / metric.importance.sum() / rows.square().mean(dim=1).clamp(min=1e-30)).mean())

    def _backward(
        self, sites: list[Site], found: list[Evidence], run: Forward, hidden: Tensor, pull: Tensor | None
    ) -> Tensor:
        """Adds one batch to the evidence of some sites, and returns the gradient at their layer's input."""
        seen: dict[Module, tuple[Tensor, Tensor]] = {}
        modules = [module for site in sites for module in site.modules]
        with torch.enable_grad(), watching(modules, lambda module, *pair: seen.update({module: pair})):
            result = run(hidden := hidden.clone().requires_grad_())
        wanted = [hidden, *(seen[module][1] for module in modules)]
        pull = self._probe(result.detach()) if pull is None else pull
        gradient, *others = torch.autograd.grad(result, wanted, pull, materialize_grads=True)
        gradients = dict(zip(modules, others, strict=True))
        for site, evidence in zip(sites, found, strict=True):
            evidence.add(seen[site.modules[0]][0], {module: gradients[module] for module in site.modules})
        return gradient

    def _probe(self, logits: Tensor) -> Tensor:
        """Its covariance is diag(p) - p p', the Fisher information of a softmax."""
        chances = logits.softmax(dim=-1)
        bits = np.unpackbits(np.frombuffer(self._bits.bytes(chances.numel() // 8 + 1), np.uint8), count=chances.numel())
        draw = chances.sqrt().mul_(torch.from_numpy(bits.view(np.int8)).view_as(chances).mul_(2).sub_(1))
        draw[:, : int(UNSCORED * draw.shape[1])] = 0
        return draw.sub_(chances.mul_(draw.sum(dim=-1, keepdim=True)))

    def head(self, hidden: Tensor) -> tuple[list[Tensor], Evidence]:
        network, evidence = self._network, Evidence()
        gradients = [self._backward([network.exit], [evidence], network.finish, each, None) for each in hidden]
        if not network.is_tied:
            self._appraise(network.exit, evidence, 1)
        return gradients, evidence

    def layer(self, layer: Layer, hidden: Tensor, gradients: list[Tensor]) -> None:
        found = [Evidence() for _ in layer.sites]
        with self._network.loaded(layer.module):
            for place, each in enumerate(hidden):
                run = partial(self._network.step, layer)
                gradients[place] = self._backward(layer.sites, found, run, each, gradients[place])
        for site, evidence in zip(layer.sites, found, strict=True):
            self._appraise(site, evidence, TEMPER)

    def embedding(self, batches: Tensor, gradients: list[Tensor], head: Evidence) -> None:
        """An error in a token's row meets the gradient at that token, as an error in a matrix meets its input."""
        network, table = self._network, self._network.embedding
        evidence = head if network.is_tied else Evidence()
        masses = sum(evidence.masses.values(), torch.zeros(len(table.weight)))
        rows: list[Tensor] = []
        for tokens, pull in zip(batches, gradients, strict=True):
            rows.clear()
            with (
                torch.enable_grad(),
                watching([table], lambda _, __, out: rows.append(out.requires_grad_())),
            ):
                hidden = network.begin(tokens)
            scale = rows[0].detach().norm() / table.weight[tokens].norm()  # some families multiply their embeddings
            gradient = torch.autograd.grad(hidden, rows[0], pull)[0] * scale
            evidence.inputs.append(gradient)
            evidence.stakes.append(torch.ones(tokens.shape))
            masses.index_add_(0, tokens.flatten(), gradient.square().sum(dim=-1).flatten())
        evidence.masses[table] = masses
        self._appraise(network.entrance, evidence, 1)
        if EMBEDDING in self.kept:
            found = calibration.moments(evidence.inputs, list(self.kept.pop(EMBEDDING)), torch.float32)
            self.kept |= dict(zip(EMBEDDING_MOMENTS, map(torch.as_tensor, found), strict=True))


def run(
    snapshot: Path, adapter: list[Path], base: Path, corpus: Path, llama_cpp: dict[str, Any], threads: int, output: Path
) -> None:
    """Write the costs, how much each token matters to each matrix, and what the embedding is rounded against."""
    build = Build(**llama_cpp, threads=threads)
    with tempfile.TemporaryDirectory() as scratch:
        network, batches = calibration.load(build, snapshot, adapter, base, corpus, Path(scratch))
        progress = console.Progress(f"Measuring the tensors of {base.name}", 4 * len(network.layers))
        hidden = torch.stack([network.begin(tokens) for tokens in batches])
        for number, layer in enumerate(network.layers):
            torch.save(hidden, Path(scratch, f"{number}.pt"))
            with network.loaded(layer.module):
                hidden = torch.stack([network.step(layer, each) for each in hidden])
            progress.add()
        measurement = _Measurement(network, Ggml(build.ggml_library()), batches.numel())
        gradients, head = measurement.head(hidden)
        for number, layer in reversed(list(enumerate(network.layers))):
            measurement.layer(layer, torch.load(Path(scratch, f"{number}.pt")), gradients)
            progress.add(3)
        measurement.embedding(batches, gradients, head)
    files.write_bytes(output, save(measurement.kept, {"costs": json.dumps(measurement.costs)}))
