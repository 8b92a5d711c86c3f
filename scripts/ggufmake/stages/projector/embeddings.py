"""Proves that a projector makes of a picture or a sound what the source does."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggufmake import console
from ggufmake.llama.multimodal import MultimodalModel
from ggufmake.llama.runtime import finite
from ggufmake.manifest import Check
from ggufmake.stages.convert.checks.logits import LEAST_TOLERANCE, NOISE_FACTOR, Agreement, Values
from ggufmake.stages.convert.checks.outcome import Failure
from ggufmake.stages.projector import samples
from ggufmake.stages.projector.reference import TowerReference

MOST_TOLERANCE = 0.15


def difference(actual: Values, expected: Values) -> float:
    """The error as a share of each token's length, at the upper quartile of tokens."""
    if not finite(actual):
        return float("inf")
    shares = np.linalg.norm(actual - expected, axis=1) / np.maximum(np.linalg.norm(expected, axis=1), 1e-20)
    return float(np.quantile(shares, 0.75))


def some_tiles(count: int) -> list[int]:
    """Each can take seconds. The last is often an overview of the whole picture."""
    return sorted({count // 3, count - 1})


def _rounded_otherwise(medium: NDArray[Any]) -> NDArray[Any]:
    """Two ways to resize a picture differ by one level in some of its pixels."""
    if medium.ndim == 1:
        return medium.astype(np.float16).astype(np.float32)
    return medium ^ (np.random.default_rng(0).random(medium.shape) < 0.25)


def _without_separators(rows: Values) -> Values:
    """Some projectors put a token's embedding between a picture's rows, where transformers puts the token itself."""
    _, kinds, counts = np.unique(rows, axis=0, return_inverse=True, return_counts=True)
    return rows[counts[kinds] == 1]


def _compare(model: MultimodalModel, source: TowerReference, medium: NDArray[Any]) -> tuple[Agreement | str, int]:
    """How well the two agree, or why they cannot be compared, and the width of an embedding."""
    count = model.count_tiles(medium)
    tiles: Sequence[int] | None = some_tiles(count) if source.has_separate_tiles(medium, count) else None
    expected = source.embed(medium, tiles)
    actual = model.embed(medium, width := expected.shape[1], tiles or range(count))
    if medium.ndim == 1:  # either may go on with silence, to the end of a fixed stretch
        actual, expected = actual[: len(expected)], expected[: len(actual)]
    if len(actual) > len(expected):
        actual = _without_separators(actual)
    if len(actual) != len(expected):
        return f"{len(actual)} tokens, where transformers makes {len(expected)}", width
    measured, tolerance = difference(actual, expected), LEAST_TOLERANCE
    # Each noise takes another run of the source, so it is measured only if it could matter.
    if measured > tolerance:
        tolerance = max(tolerance, NOISE_FACTOR * difference(source.embed(medium, tiles, rounded=True), expected))
    if measured > tolerance:
        tolerance = max(tolerance, difference(source.embed(_rounded_otherwise(medium), tiles), expected))
    return Agreement(measured, min(MOST_TOLERANCE, tolerance)), width


def check(model: MultimodalModel, source: TowerReference, sense: str) -> Check:
    """A fault in the file spoils every sample. If only some differ, llama.cpp resizes or cuts those otherwise."""
    media, agreed, differing = samples.for_checking(sense, model.sample_rate), list[Agreement](), []
    progress = console.Progress(f"Checking the {sense} part", len(media))
    for description, medium in (media | samples.in_reserve(sense)).items():
        if agreed and description not in media:
            break
        found, width = _compare(model, source, medium)
        print(f"{description}: {found}")
        if isinstance(found, str):
            differing.append(f"{description} becomes {found}")
        elif found.holds:
            agreed.append(found)
        else:
            differing.append(f"{description} differs {found}")
        progress.add()
    if not agreed:
        raise Failure(
            f"The projector's embeddings are not those of transformers: {'; '.join(differing)}.",
            "The converter or llama.cpp does not apply some setting of this part or of its preprocessor: "
            "look at its activation, mean, and patch and image sizes. Or set `text_only: true`.",
        )
    limits = [f"llama.cpp prepares some input otherwise than transformers: {each}" for each in differing]
    worst = max(agreed, key=lambda found: found.difference)
    return Check(compared="embeddings", samples=len(agreed), dimensions=width, limits=limits) | worst.figures
