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
from ggufmake.stages.recipe import calibration, rounding
from ggufmake.stages.recipe.draft import Draft
from ggufmake.stages.recipe.findings import Findings
from ggufmake.stages.recipe.network import (
    Forward,
    Layer,
    Link,
    Network,
    Site,
    input_of,
    replaced,
    trim_memory,
    watching,
)
from ggufmake.stages.recipe.rounding import Metric
from ggufmake.stages.recipe.rows import Relay

ROWS_AT_ONCE = 1 << 14
JUDGED_ROWS = 256
TRIMMED_WIDTH = 8192  # the gaps that narrower matrices leave are not worth the time to get memory again
# Held-out calibration text is nearer to the rest than users' texts are, so it overrates the correction.
TRUST = 0.8


class Tuner:
    """Two streams run side by side: `exact` through the source's weights, and `rounded` through the file's."""

    def __init__(self, network: Network, ggml: Ggml, draft: Draft, findings: Findings, batches: Tensor) -> None:
        self._network, self._ggml, self._draft = network, ggml, draft
        self._arrays, self._batches = findings.arrays, batches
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

    def _round(self, link: Link, aims: Tensor, metric: Metric) -> None:
        arrays = self._arrays[link.name]
        quantize = partial(rounding.quantize, self._ggml, self._draft.type_of(link.name), metric=metric)
        if "pulls" in arrays:
            data = Relay(arrays["order"], arrays["pulls"]).quantize(aims, quantize)
        else:
            data = np.concatenate([quantize(piece)[0] for piece in aims.split(ROWS_AT_ONCE)])
        self._draft.write(link.name, data)

    def _adopt(self, site: Site) -> None:
        for link in site.links:
            link.assign(
                torch.from_numpy(self._ggml.dequantize(self._draft.type_of(link.name), self._draft.read(link.name)))
            )

    def _is_done(self, site: Site) -> bool:
        return all(link.name in self._draft.done for link in site.links)

    def _fit(self, site: Site, inputs: list[Tensor], exact: list[Tensor], drift: list[Tensor] | None) -> None:
        """Least squares first moves the weights towards where, on the rounded stream, they best give the exact outputs.

        They go only as far as held-out text bears out.
        """
        shares, fast = list(self._arrays[site.links[0].name]["shares"]), self._network.fastest
        metric = calibration.metric(self._network, inputs, shares)
        if len(metric.order) > TRIMMED_WIDTH:
            trim_memory()
        lost = [(theirs - ours).to(fast) for theirs, ours in zip(exact, inputs, strict=True)]
        (inputs, unseen), (shares, unseen_shares) = calibration.split(inputs), calibration.split(shares)
        held_out, roots = torch.cat(unseen).to(fast), torch.cat(unseen_shares).sqrt()[..., None]
        if not drift:
            owed, wanted = calibration.split(lost)
            across, unseen_lost = calibration.product(inputs, owed, shares, fast).to(fast), torch.cat(wanted)
        for link in site.links:
            aims = self._network.weights(link.name)
            for values, rows in zip(aims.split(ROWS_AT_ONCE), link.rows.split(ROWS_AT_ONCE), strict=True):
                columns, judged = values.T.to(fast), slice(None, None, -(-len(rows) // JUDGED_ROWS))
                if drift:
                    missed = [a @ columns + b[..., rows] for a, b in zip(lost, drift, strict=True)]
                    owed, wanted = calibration.split(missed)
                    pull, want = calibration.product(inputs, owed, shares, fast), torch.cat(wanted)[..., judged]
                else:
                    pull, want = (across @ columns).float(), unseen_lost @ columns[:, judged]
                move = metric.solve(pull)
                gain = held_out @ move[:, judged].to(fast) * roots
                borne_out = (gain * want * roots).sum() / gain.square().sum().clamp(min=1e-30)
                values.add_(move.T, alpha=TRUST * float(borne_out.clamp(0, 2)))
            self._round(link, aims, metric)

    def _embedding(self) -> None:
        network = self._network
        self._exact = [network.begin(tokens) for tokens in self._batches]
        if not self._is_done(network.entrance):
            moments, mean, samples = (self._arrays[EMBEDDING][key] for key in ("moments", "mean", "samples"))
            self._round(network.entrance.links[0], network.weights(EMBEDDING), Metric(moments, mean, int(samples)))
        self._adopt(network.entrance)
        self._rounded = [network.begin(tokens) for tokens in self._batches]

    def _layer(self, layer: Layer) -> None:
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

    def _head(self) -> None:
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
