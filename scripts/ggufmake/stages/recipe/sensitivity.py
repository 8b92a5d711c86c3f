"""Stage: measures, once for all sizes, the KL divergence that each type of each tensor would cost the model.

One backward pass from random signs on the logits, scaled to the Fisher's covariance, serves every matrix at once.
"""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from ggufmake import console, files, manifest, paths
from ggufmake.llama.build import Build
from ggufmake.llama.ggml import Ggml
from ggufmake.llama.gguf_file import EMBEDDING
from ggufmake.revisions import EDITIONS, REVISIONS
from ggufmake.stages.recipe import appraisal, calibration
from ggufmake.stages.recipe.appraisal import Evidence
from ggufmake.stages.recipe.draft import Desk
from ggufmake.stages.recipe.findings import Findings
from ggufmake.stages.recipe.network import Forward, Layer, Network, Site, watching

# The start of each sequence is only context. Its first tokens carry huge activations, which make their own predictions
# so touchy that they would draw the budget to a few tensors.
UNSCORED = 1 / 8


class _Measurement:
    def __init__(self, network: Network, ggml: Ggml, tokens: int) -> None:
        self._network, self._ggml, self._scored = network, ggml, tokens * (1 - UNSCORED)
        self._bits, self.findings = np.random.default_rng(0), Findings()

    def _appraise(self, site: Site, evidence: Evidence) -> None:
        if site.links:
            appraisal.appraise(self._network, self._ggml, site, evidence, self._scored, self.findings)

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
            attends = site is sites[0] and site is not self._network.exit
            evidence.add(seen[site.modules[0]][0], {link: gradients[link.module] for link in site.links}, attends)
        return gradient

    def _probe(self, logits: Tensor) -> Tensor:
        """Its covariance is diag(p) - p p', the Fisher information of a softmax."""
        chances = logits.softmax(dim=-1)
        bits = np.unpackbits(np.frombuffer(self._bits.bytes(chances.numel() // 8 + 1), np.uint8), count=chances.numel())
        draw = chances.sqrt().mul_(torch.from_numpy(bits.view(np.int8)).view_as(chances).mul_(2).sub_(1))
        draw[:, : int(UNSCORED * draw.shape[1])] = 0
        return draw.sub_(chances.mul_(draw.sum(dim=-1, keepdim=True)))

    def head(self, hidden: Tensor) -> tuple[Tensor, Evidence]:
        """The gradients at the last layer's output, and the evidence that a tied embedding starts from."""
        network, evidence = self._network, Evidence()
        gradients = [self._backward([network.exit], [evidence], network.finish, each, None) for each in hidden]
        if not network.is_tied:
            self._appraise(network.exit, evidence)
        return torch.stack(gradients), evidence if network.is_tied else Evidence()

    def layer(self, layer: Layer, hidden: Tensor, gradients: Tensor) -> None:
        found = [Evidence() for _ in layer.sites]
        with self._network.loaded(layer.module):
            for place, each in enumerate(hidden):
                run = partial(self._network.step, layer)
                gradients[place] = self._backward(layer.sites, found, run, each, gradients[place])
        for site, evidence in zip(layer.sites, found, strict=True):
            self._appraise(site, evidence)

    def embedding(self, batches: Tensor, gradients: Tensor, evidence: Evidence) -> None:
        """An error in a token's row meets the gradient at that token, as an error in a matrix meets its input."""
        network, table = self._network, self._network.embedding
        masses, rows = torch.zeros(len(table.weight)), list[Tensor]()
        for tokens, pull in zip(batches, gradients, strict=True):
            rows.clear()
            with torch.enable_grad(), watching([table], lambda _, __, out: rows.append(out.requires_grad_())):
                hidden = network.begin(tokens)
            scale = rows[0].detach().norm() / table.weight[tokens].norm()  # some families multiply their embeddings
            gradient = torch.autograd.grad(hidden, rows[0], pull)[0] * scale
            evidence.inputs.append(gradient)
            evidence.stakes.append(torch.ones(tokens.shape))
            masses.index_add_(0, tokens.flatten(), gradient.square().sum(dim=-1).flatten())
        for link in network.entrance.links:
            evidence.masses[EMBEDDING] = evidence.masses.get(EMBEDDING, 0) + masses[link.rows]
            self._appraise(network.entrance, evidence)
            arrays = self.findings.arrays[EMBEDDING]
            moments, mean, samples = calibration.moments(evidence.inputs, list(arrays.pop("shares")), torch.float32)
            arrays |= {"moments": moments, "mean": mean, "samples": torch.tensor(samples)}


def run(
    snapshot: Path,
    adapter: list[Path],
    base: Path,
    corpus: Path,
    llama_cpp: dict[str, Any],
    threads: int,
    output: Path,
) -> None:
    """Write the costs, and what the rounding needs to know of the gradients. A killed job resumes at its last layer."""
    build = Build(**llama_cpp, threads=threads)
    code = REVISIONS["sensitivity"], EDITIONS["tune"]
    key = files.digest(manifest.read(base)["sha256"], files.sha256(corpus), code, calibration.machine(), threads)
    desk = Desk(paths.DRAFTS / output.stem, key)
    if desk.has("input-0"):
        console.say(f"Resuming the measuring of {base.name}.")
    with tempfile.TemporaryDirectory() as scratch:
        network, batches = calibration.load(build, snapshot, adapter, base, corpus, Path(scratch))
        measurement, depth = _Measurement(network, Ggml(build.ggml_library()), batches.numel()), len(network.layers)
        progress = console.Progress(f"Measuring the tensors of {base.name}", 4 * depth)
        if not desk.has("input-0"):
            desk.save("input-0", torch.stack([network.begin(tokens) for tokens in batches]))
        for number, layer in enumerate(network.layers):
            if not desk.has(f"input-{number + 1}"):
                with network.loaded(layer.module):
                    hidden = torch.stack([network.step(layer, each) for each in desk.load(f"input-{number}")])
                desk.save(f"input-{number + 1}", hidden)
            progress.add()
        if not desk.has("backward"):
            gradients, head = measurement.head(desk.load(f"input-{depth}"))
            desk.save("head", vars(head))
            desk.save("backward", (depth, gradients, vars(measurement.findings)))
        left, gradients, found = desk.load("backward")
        measurement.findings = Findings(**found)
        progress.add(3 * (depth - left))
        for number in reversed(range(left)):
            measurement.layer(network.layers[number], desk.load(f"input-{number}"), gradients)
            desk.save("backward", (number, gradients, vars(measurement.findings)))
            progress.add(3)
        measurement.embedding(batches, gradients, Evidence(**desk.load("head")))
    measurement.findings.write(output)
    desk.clear()
