"""Rounds a network from its embedding to its head, each matrix so as to undo the errors of all before it."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from ggufmake import console
from ggufmake.llama.ggml import Ggml
from ggufmake.llama.gguf_file import EMBEDDING
from ggufmake.stages.recipe import calibration, gptq
from ggufmake.stages.recipe.checkpoints import Draft
from ggufmake.stages.recipe.costs import Sensitivities
from ggufmake.stages.recipe.gptq import Hessian
from ggufmake.stages.recipe.network import (
    Forward,
    InputGroup,
    Layer,
    MatchedTensor,
    Network,
    input_of,
    replaced,
    trim_memory,
    watching,
)
from ggufmake.stages.recipe.row_feedback import RowFeedback

ROWS_AT_ONCE = 1 << 14
JUDGED_ROWS = 256
TRIMMED_WIDTH = 8192  # the gaps that narrower matrices leave are not worth the time to get memory again
# Held-out calibration text is nearer to the rest than users' texts are, so it overrates the correction.
TRUST = 0.8


class LayerwiseRounder:
    """Two streams run side by side: `exact` through the source's weights, and `rounded` through the file's."""

    def __init__(
        self, network: Network, ggml: Ggml, draft: Draft, sensitivities: Sensitivities, batches: Tensor
    ) -> None:
        self._network, self._ggml, self._draft = network, ggml, draft
        self._arrays, self._batches = sensitivities.arrays, batches
        self._exact, self._rounded = list[Tensor](), list[Tensor]()

    def run(self, label: str) -> None:
        progress = console.Progress(label, len(self._network.layers))
        self._embedding()
        self._network.release_vocabulary()
        for layer in self._network.layers:
            self._layer(layer)
            self._draft.checkpoint()
            progress.add()
        self._head()

    def _round(self, matched: MatchedTensor, targets: Tensor, hessian: Hessian) -> None:
        arrays = self._arrays[matched.name]
        quantize = partial(gptq.quantize, self._ggml, self._draft.type_of(matched.name), hessian=hessian)
        if rows := RowFeedback.stored_in(arrays):
            data = rows.quantize(targets, quantize)
        else:
            data = np.concatenate([quantize(piece)[0] for piece in targets.split(ROWS_AT_ONCE)])
        self._draft.write(matched.name, data)

    def _adopt(self, group: InputGroup) -> None:
        for matched in group.tensors:
            rounded = self._ggml.dequantize(self._draft.type_of(matched.name), self._draft.read(matched.name))
            matched.assign(torch.from_numpy(rounded))

    def _is_done(self, group: InputGroup) -> bool:
        return all(matched.name in self._draft.done for matched in group.tensors)

    def _fit(
        self, group: InputGroup, inputs: list[Tensor], exact: list[Tensor], residual_errors: list[Tensor] | None
    ) -> None:
        """Asymmetric calibration: before GPTQ, least squares moves the weights to give the exact outputs from the
        rounded stream's inputs. The length of that step is fitted on held-out text.
        """
        token_weights, fast = list(self._arrays[group.tensors[0].name]["shares"]), self._network.fastest
        hessian = calibration.hessian(self._network, inputs, token_weights)
        if len(hessian.order) > TRIMMED_WIDTH:
            trim_memory()
        input_errors = [(theirs - ours).to(fast) for theirs, ours in zip(exact, inputs, strict=True)]
        (inputs, unseen), (token_weights, unseen_weights) = calibration.split(inputs), calibration.split(token_weights)
        held_out, roots = torch.cat(unseen).to(fast), torch.cat(unseen_weights).sqrt()[..., None]
        if not residual_errors:
            fitted, unseen_targets = calibration.split(input_errors)
            cross_moment = calibration.product(inputs, fitted, token_weights, fast).to(fast)
            unseen_errors = torch.cat(unseen_targets)
        for matched in group.tensors:
            targets = self._network.weights(matched.name)
            for values, rows in zip(targets.split(ROWS_AT_ONCE), matched.rows.split(ROWS_AT_ONCE), strict=True):
                columns, judged = values.T.to(fast), slice(None, None, -(-len(rows) // JUDGED_ROWS))
                if residual_errors:
                    output_errors = [
                        a @ columns + b[..., rows] for a, b in zip(input_errors, residual_errors, strict=True)
                    ]
                    fitted, unseen_targets = calibration.split(output_errors)
                    gradient = calibration.product(inputs, fitted, token_weights, fast)
                    shortfall = torch.cat(unseen_targets)[..., judged]
                else:
                    gradient, shortfall = (cross_moment @ columns).float(), unseen_errors @ columns[:, judged]
                update = hessian.solve(gradient)
                gain = held_out @ update[:, judged].to(fast) * roots
                step_length = (gain * shortfall * roots).sum() / gain.square().sum().clamp(min=1e-30)
                values.add_(update.T, alpha=TRUST * float(step_length.clamp(0, 2)))
            self._round(matched, targets, hessian)

    def _embedding(self) -> None:
        network = self._network
        self._exact = [network.begin(tokens) for tokens in self._batches]
        if not self._is_done(network.embedding_group):
            moments, mean, samples = (self._arrays[EMBEDDING][key] for key in ("moments", "mean", "samples"))
            self._round(
                network.embedding_group.tensors[0], network.weights(EMBEDDING), Hessian(moments, mean, int(samples))
            )
        self._adopt(network.embedding_group)
        self._rounded = [network.begin(tokens) for tokens in self._batches]

    def _layer(self, layer: Layer) -> None:
        inputs: dict[Module, list[Tensor]] = {group.modules[0]: [] for group in layer.groups}
        outputs: dict[Module, list[Tensor]] = {group.modules[0]: [] for group in layer.groups if group.adds_to_residual}
        settled: dict[Module, dict[int, Any]] = {}

        def keep(module: Module, given: Tensor, result: Tensor) -> None:
            inputs[module].append(given)
            outputs.get(module, []).append(result)

        def step(place: int) -> Tensor:
            """A matrix that is rounded, or a block whose matrices all are, runs only once."""
            with replaced({part: partial(_once, part.forward, results, place) for part, results in settled.items()}):
                return self._network.step(layer, self._rounded[place])

        matrices = {module for group in layer.groups for module in group.modules}
        residual_errors = [a - b for a, b in zip(self._exact, self._rounded, strict=True)]
        places = range(len(self._exact))
        with self._network.loaded(layer.module):
            with watching(inputs, keep):
                self._exact = [self._network.step(layer, hidden) for hidden in self._exact]
            for group in layer.groups:
                first = group.modules[0]
                given, exact = [input_of(first, partial(step, place)) for place in places], inputs.pop(first)
                if not self._is_done(group):
                    self._fit(group, given, exact, residual_errors if group.adds_to_residual else None)
                self._adopt(group)
                settled |= {module: {} for module in group.modules}
                for block in layer.module.children():
                    if (inner := matrices & {*block.modules()}) and inner <= settled.keys():
                        settled.setdefault(block, {})
                for place, theirs in enumerate(outputs.pop(first, [])):
                    with self._network.computing():
                        settled[first][place] = first(given[place])
                    residual_errors[place].add_(theirs).sub_(settled[first][place])
            self._rounded = [step(place) for place in places]

    def _head(self) -> None:
        network = self._network
        if not self._is_done(network.head_group):
            given, exact = (
                [input_of(network.head_group.modules[0], partial(network.finish, hidden)) for hidden in stream]
                for stream in (self._rounded, self._exact)
            )
            self._fit(network.head_group, given, exact, None)


def _once(forward: Forward, results: dict[int, Any], place: int, *arguments: Any, **options: Any) -> Any:
    if place not in results:
        results[place] = forward(*arguments, **options)
    return results[place]
