"""Stage: measures, once for all sizes, the KL divergence that each type of each tensor would cost the model.

One backward pass from random signs on the logits, scaled to the Fisher's covariance, serves every matrix at once.
"""

import tempfile
from dataclasses import fields
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from ggufmake import console, files, manifest, paths
from ggufmake.llama.build import Build
from ggufmake.llama.ggml import Ggml
from ggufmake.llama.gguf_file import EMBEDDING
from ggufmake.revisions import EDITIONS, REVISIONS
from ggufmake.stages.recipe import calibration, fisher
from ggufmake.stages.recipe.checkpoints import Checkpoints
from ggufmake.stages.recipe.costs import Sensitivities
from ggufmake.stages.recipe.fisher import FisherTerms
from ggufmake.stages.recipe.network import Forward, InputGroup, Layer, Network, watching

# The start of each sequence is only context. Its first tokens carry huge activations, so their predictions are
# very sensitive, and scoring them would draw the whole budget to a few tensors.
UNSCORED = 1 / 8


class _Measurement:
    def __init__(self, network: Network, ggml: Ggml, tokens: int) -> None:
        self._network, self._ggml, self._scored = network, ggml, tokens * (1 - UNSCORED)
        self._bits, self.sensitivities = np.random.default_rng(0), Sensitivities()

    def _estimate_costs(self, group: InputGroup, terms: FisherTerms) -> None:
        if group.tensors:
            fisher.estimate_costs(self._network, self._ggml, group, terms, self._scored, self.sensitivities)

    def _backward(
        self,
        groups: list[InputGroup],
        found: list[FisherTerms],
        run: Forward,
        hidden: Tensor,
        output_gradient: Tensor | None,
    ) -> Tensor:
        """Adds one batch to the Fisher terms of some groups, and returns the gradient at their layer's input."""
        seen: dict[Module, tuple[Tensor, Tensor]] = {}
        modules = [module for group in groups for module in group.modules]
        with torch.enable_grad(), watching(modules, lambda module, *pair: seen.update({module: pair})):
            result = run(hidden := hidden.clone().requires_grad_())
        wanted = [hidden, *(seen[module][1] for module in modules)]
        output_gradient = self._probe(result.detach()) if output_gradient is None else output_gradient
        gradient, *others = torch.autograd.grad(result, wanted, output_gradient, materialize_grads=True)
        gradients = dict(zip(modules, others, strict=True))
        for group, terms in zip(groups, found, strict=True):
            attends = group is groups[0] and group is not self._network.head_group
            terms.add(
                seen[group.modules[0]][0], {matched: gradients[matched.module] for matched in group.tensors}, attends
            )
        return gradient

    def _probe(self, logits: Tensor) -> Tensor:
        """Its covariance is diag(p) - p p', the Fisher information of a softmax."""
        probabilities = logits.softmax(dim=-1)
        bits = np.unpackbits(
            np.frombuffer(self._bits.bytes(probabilities.numel() // 8 + 1), np.uint8), count=probabilities.numel()
        )
        draw = probabilities.sqrt().mul_(torch.from_numpy(bits.view(np.int8)).view_as(probabilities).mul_(2).sub_(1))
        draw[:, : int(UNSCORED * draw.shape[1])] = 0
        return draw.sub_(probabilities.mul_(draw.sum(dim=-1, keepdim=True)))

    def head(self, hidden: Tensor) -> tuple[Tensor, FisherTerms]:
        """The gradients at the last layer's output, and the terms that a tied embedding starts from."""
        network, terms = self._network, FisherTerms()
        gradients = [self._backward([network.head_group], [terms], network.finish, each, None) for each in hidden]
        if not network.is_tied:
            self._estimate_costs(network.head_group, terms)
        return torch.stack(gradients), terms if network.is_tied else FisherTerms()

    def layer(self, layer: Layer, hidden: Tensor, gradients: Tensor) -> None:
        found = [FisherTerms() for _ in layer.groups]
        with self._network.loaded(layer.module):
            for place, each in enumerate(hidden):
                run = partial(self._network.step, layer)
                gradients[place] = self._backward(layer.groups, found, run, each, gradients[place])
        for group, terms in zip(layer.groups, found, strict=True):
            self._estimate_costs(group, terms)

    def embedding(self, batches: Tensor, gradients: Tensor, terms: FisherTerms) -> None:
        """For an embedding, the gradient at each token plays the part that the input plays for a matrix."""
        network, table = self._network, self._network.embedding
        row_fisher, rows = torch.zeros(len(table.weight)), list[Tensor]()
        for tokens, output_gradient in zip(batches, gradients, strict=True):
            rows.clear()
            with torch.enable_grad(), watching([table], lambda _, __, out: rows.append(out.requires_grad_())):
                hidden = network.begin(tokens)
            scale = rows[0].detach().norm() / table.weight[tokens].norm()  # some families multiply their embeddings
            gradient = torch.autograd.grad(hidden, rows[0], output_gradient)[0] * scale
            terms.inputs.append(gradient)
            terms.token_fisher.append(torch.ones(tokens.shape))
            row_fisher.index_add_(0, tokens.flatten(), gradient.square().sum(dim=-1).flatten())
        for matched in network.embedding_group.tensors:
            terms.row_fisher[EMBEDDING] = terms.row_fisher.get(EMBEDDING, 0) + row_fisher[matched.rows]
            self._estimate_costs(network.embedding_group, terms)
            arrays = self.sensitivities.arrays[EMBEDDING]
            moments, mean, samples = calibration.hessian_terms(terms.inputs, list(arrays.pop("shares")), torch.float32)
            arrays |= {"moments": moments, "mean": mean, "samples": torch.tensor(samples)}


def run(
    snapshot: Path,
    adapter: list[Path],
    base: Path,
    corpus: Path,
    build: Build,
    output: Path,
) -> None:
    """Write the costs, and what the rounding needs to know of the gradients. A killed job resumes at its last layer."""
    code = REVISIONS["sensitivity"], EDITIONS["tune"], [field.name for field in fields(FisherTerms)]
    key = files.digest(manifest.read(base)["sha256"], files.sha256(corpus), code, calibration.machine(), build.threads)
    checkpoints = Checkpoints(paths.DRAFTS / output.stem, key)
    if checkpoints.has("input-0"):
        console.say(f"Resuming the measuring of {base.name}.")
    with tempfile.TemporaryDirectory() as scratch:
        network, batches = calibration.load(build, snapshot, adapter, base, corpus, Path(scratch))
        measurement, depth = _Measurement(network, Ggml(build), batches.numel()), len(network.layers)
        progress = console.Progress(f"Measuring the tensors of {base.name}", 4 * depth)
        if not checkpoints.has("input-0"):
            checkpoints.save("input-0", torch.stack([network.begin(tokens) for tokens in batches]))
        for number, layer in enumerate(network.layers):
            if not checkpoints.has(f"input-{number + 1}"):
                with network.loaded(layer.module):
                    hidden = torch.stack([network.step(layer, each) for each in checkpoints.load(f"input-{number}")])
                checkpoints.save(f"input-{number + 1}", hidden)
            progress.add()
        if not checkpoints.has("backward"):
            gradients, head = measurement.head(checkpoints.load(f"input-{depth}"))
            checkpoints.save("head", vars(head))
            checkpoints.save("backward", (depth, gradients, vars(measurement.sensitivities)))
        left, gradients, found = checkpoints.load("backward")
        measurement.sensitivities = Sensitivities(**found)
        progress.add(3 * (depth - left))
        for number in reversed(range(left)):
            measurement.layer(network.layers[number], checkpoints.load(f"input-{number}"), gradients)
            checkpoints.save("backward", (number, gradients, vars(measurement.sensitivities)))
            progress.add(3)
        measurement.embedding(batches, gradients, FisherTerms(**checkpoints.load("head")))
    measurement.sensitivities.write(output)
    checkpoints.clear()
