"""Rounds a network from its embedding to its head, each matrix so as to undo the errors of all before it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from ggufmake.ggml import Ggml
from ggufmake.recipe import calibration, grid, rounding
from ggufmake.recipe.draft import Draft
from ggufmake.recipe.network import Forward, Layer, Link, Network, Site, input_of, replaced, watching
from ggufmake.recipe.rounding import Metric
from ggufmake.recipe.sensitivity import EMBEDDING_MOMENTS

ROWS_AT_ONCE = 1 << 14
# The whole of the least-squares correction would fit the calibration text too closely.
CORRECTION = 0.5


class Tuner:
    """Two streams run side by side: `exact` through the source's weights, and `rounded` through the file's."""

    def __init__(
        self, network: Network, ggml: Ggml, draft: Draft, measured: dict[str, Tensor], batches: Tensor, compensate: bool
    ) -> None:
        self._compensate = compensate
        self._network, self._ggml, self._draft, self._measured, self._batches = network, ggml, draft, measured, batches
        self._exact, self._rounded = list[Tensor](), list[Tensor]()

    def _round(self, link: Link, metric: Metric, correct: Callable[[Tensor, Tensor], Tensor] | None = None) -> None:
        weights, kind, pieces = self._network.weights(link.name), self._draft.type_of(link.name), []
        for values, rows in zip(weights.split(ROWS_AT_ONCE), link.rows.split(ROWS_AT_ONCE), strict=True):
            if not self._compensate:
                pieces.append(grid.encode(self._ggml, kind, values.numpy(), metric.energy.numpy()))
                continue
            aim = values + CORRECTION * metric.solve(correct(values, rows)).T if correct else values
            pieces.append(rounding.quantize(self._ggml, kind, aim, metric))
        self._draft.write(link.name, np.concatenate(pieces))

    def _adopt(self, site: Site) -> None:
        for link in site.links:
            link.assign(
                torch.from_numpy(self._ggml.dequantize(self._draft.type_of(link.name), self._draft.read(link.name)))
            )

    def _is_done(self, site: Site) -> bool:
        return all(link.name in self._draft.done for link in site.links)

    def _fit(self, site: Site, inputs: list[Tensor], exact: list[Tensor], drift: list[Tensor] | None) -> None:
        """Least squares first moves the weights to where, on the rounded stream, they best give the exact outputs."""
        shares = list(self._measured[site.links[0].name])
        metric = calibration.metric(self._network, inputs, shares)
        lost = [theirs - ours for theirs, ours in zip(exact, inputs, strict=True)]
        across = calibration.product(inputs, lost, shares, self._network.fastest).to(self._network.fastest)
        owed = calibration.product(inputs, drift, shares, self._network.fastest) if drift else None
        for link in site.links:
            self._round(
                link,
                metric,
                lambda values, rows: (
                    (across @ values.T.to(across.dtype)).float() + (0 if owed is None else owed[:, rows])
                ),
            )

    def embedding(self) -> None:
        network = self._network
        self._exact = [network.begin(tokens) for tokens in self._batches]
        if not self._is_done(network.entrance):
            moments, mean, samples = (self._measured[key] for key in EMBEDDING_MOMENTS)
            self._round(network.entrance.links[0], Metric(moments, mean, int(samples)))
        self._adopt(network.entrance)
        self._rounded = [network.begin(tokens) for tokens in self._batches]

    def layer(self, layer: Layer) -> None:
        inputs: dict[Module, list[Tensor]] = {site.modules[0]: [] for site in layer.sites}
        outputs: dict[Module, list[Tensor]] = {site.modules[0]: [] for site in layer.sites if site.writes}
        settled: dict[Module, dict[int, Any]] = {}

        def keep(module: Module, given: Tensor, result: Tensor) -> None:
            inputs[module].append(given)
            outputs.get(module, []).append(result)

        def step(place: int) -> Tensor:
            """A matrix that is rounded, or a block whose matrices all are, runs only once."""
            with replaced({part: partial(_once, part.forward, results, place) for part, results in settled.items()}):
                return self._network.step(layer, self._rounded[place])

        matrices = {module for site in layer.sites for module in site.modules}
        drift, places = [a - b for a, b in zip(self._exact, self._rounded, strict=True)], range(len(self._exact))
        with self._network.loaded(layer.module):
            with watching(inputs, keep):
                self._exact = [self._network.step(layer, hidden) for hidden in self._exact]
            for site in layer.sites:
                first = site.modules[0]
                given, exact = [input_of(first, partial(step, place)) for place in places], inputs.pop(first)
                if not self._is_done(site):
                    self._fit(site, given, exact, drift if site.writes else None)
                self._adopt(site)
                settled |= {module: {} for module in site.modules}
                for block in layer.module.children():
                    if (inner := matrices & {*block.modules()}) and inner <= settled.keys():
                        settled.setdefault(block, {})
                for place, theirs in enumerate(outputs.pop(first, [])):
                    with self._network.computing():
                        settled[first][place] = first(given[place])
                    drift[place].add_(theirs).sub_(settled[first][place])
            self._rounded = [step(place) for place in places]

    def head(self) -> None:
        network = self._network
        if not self._is_done(network.exit):
            given, exact = (
                [input_of(network.exit.modules[0], partial(network.finish, hidden)) for hidden in stream]
                for stream in (self._rounded, self._exact)
            )
            self._fit(network.exit, given, exact, None)


def _once(forward: Forward, results: dict[int, Any], place: int, *arguments: Any, **options: Any) -> Any:
    if place not in results:
        results[place] = forward(*arguments, **options)
    return results[place]
