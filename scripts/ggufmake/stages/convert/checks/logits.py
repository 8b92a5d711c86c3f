"""Proves that the GGUF computes what the source does."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from ggufmake.errors import UserError
from ggufmake.llama.runtime import Model, finite
from ggufmake.manifest import Check
from ggufmake.source.vocabulary import Vocabulary
from ggufmake.stages.convert.checks.outcome import Failure
from ggufmake.stages.convert.checks.probes import LOGITS_TEXT
from ggufmake.stages.convert.checks.reference import Reference

TOKENS = 48
# docs/checks.md has the measurements on trained models, right and broken, that these lie between.
NOISE_FACTOR, TOKEN_FACTOR = 3, 10
FAR_BELOW = 15  # times the distance from the median to the lower quartile
LEAST_TOLERANCE, MOST_TOLERANCE = 0.005, 0.08
# Where llama.cpp cannot apply the rope, short texts are a little off too. The positions check says by how much.
LOST_ROPE_TOLERANCE = 0.04

Values = NDArray[np.float32]


def _within_reach(logits: Values) -> NDArray[np.bool_]:
    """Pythia puts its untrained tokens hundreds below the others. Their spread would dwarf any error."""
    quartile, median = np.quantile(logits.mean(axis=0), [0.25, 0.5])
    return logits.mean(axis=0) >= median - FAR_BELOW * (median - quartile)


def difference(actual: Values, expected: Values) -> float:
    """The error as a share of each position's spread, at the upper quartile of positions.

    The worst few are left out because rounding can rightly tip a mixture of experts into another choice there.
    """
    kept = _within_reach(expected)
    actual, expected = (values[:, kept] - values[:, kept].mean(axis=1, keepdims=True) for values in (actual, expected))
    shares = np.linalg.norm(actual - expected, axis=1) / np.maximum(np.linalg.norm(expected, axis=1), 1e-20)
    return float(np.quantile(shares, 0.75))


def worst_token(actual: Values, expected: Values) -> tuple[int, float]:
    """The token whose own logit is furthest off at a typical position. A few wrong rows hardly move `difference`."""
    errors = actual - expected
    usual = expected[:, (kept := _within_reach(expected))]
    errors -= errors[:, kept].mean(axis=1, keepdims=True)
    spread = np.maximum(np.abs(expected - usual.mean(axis=1, keepdims=True)), usual.std(axis=1, keepdims=True))
    shares = np.median(np.abs(errors) / np.maximum(spread, 1e-20), axis=0)
    return int(shares.argmax()), float(shares.max())


def prompt(model: Model, vocabulary: Vocabulary) -> list[int]:
    return vocabulary.encode(LOGITS_TEXT, add_special=True)[: min(TOKENS, model.context_length or TOKENS)]


@dataclass(frozen=True)
class Agreement:
    difference: float
    tolerance: float

    @property
    def holds(self) -> bool:
        return self.difference <= self.tolerance

    @property
    def figures(self) -> Check:
        return {"difference": round(self.difference, 5), "tolerance": round(self.tolerance, 5)}

    def __str__(self) -> str:
        return f"by {self.difference:.1%}, and rounding explains at most {self.tolerance:.1%}"


def agreement(actual: Values, expected: Values, rounded: Callable[[], Values], known: float = 0) -> Agreement:
    """`rounded` is what the source gives with llama.cpp's rounding. It is computed only past a `known` tolerance."""
    if actual.shape != expected.shape or not finite(actual):
        return Agreement(float("inf"), LEAST_TOLERANCE)
    if (measured := difference(actual, expected)) <= max(known, LEAST_TOLERANCE):
        return Agreement(measured, max(known, LEAST_TOLERANCE))
    return Agreement(
        measured, max(LEAST_TOLERANCE, min(MOST_TOLERANCE, NOISE_FACTOR * difference(rounded(), expected)))
    )


def without_spare_rows(expected: Values, model: Model, vocabulary: Vocabulary) -> Values:
    """Other people's files may leave out the rows that no token uses."""
    is_spare = not model.embeds and model.vocab_size > max(vocabulary.known.values())
    return expected[:, : model.vocab_size] if is_spare else expected


def _check_rows(
    actual: Values, expected: Values, rounded: Callable[[], Values], found: Agreement, vocabulary: Vocabulary
) -> Check:
    token, share = worst_token(actual, expected) if actual.shape == expected.shape else (0, 0)
    stands_out = share > TOKEN_FACTOR * max(found.tolerance, found.difference)
    if stands_out and share > NOISE_FACTOR * worst_token(rounded(), expected)[1]:
        raise Failure(
            f"llama.cpp's logit for {vocabulary.describe(token)} differs from transformers' by {share:.0%}.",
            "Its row of lm_head is not the one that transformers uses. Check tie_word_embeddings in config.json.",
        )
    return {"worst_token": round(share, 5)}


def check(model: Model, reference: Reference, vocabulary: Vocabulary, lost_rope_setting: str | None = None) -> Check:
    tokens = prompt(model, vocabulary)
    actual, compared = model.outputs(tokens), "hidden states" if model.embeds else "logits"
    if not finite(actual):
        raise UserError(f"llama.cpp's {compared} are not finite.", "The weights overflow. Use another checkpoint.")

    def of_source(rounded: bool) -> Values:
        return without_spare_rows(reference.outputs(tokens, model.embeds, rounded), model, vocabulary)

    found = agreement(actual, expected := of_source(False), lambda: of_source(True))
    reference.tolerance = found.tolerance
    if lost_rope_setting and not (found := replace(found, tolerance=max(found.tolerance, LOST_ROPE_TOLERANCE))).holds:
        raise Failure(
            f"llama.cpp's {compared} differ from transformers' by {found.difference:.1%} within {len(tokens)} tokens.",
            f"llama.cpp cannot apply {lost_rope_setting} to this architecture, whatever the file says.",
        )
    rows = {} if model.embeds else _check_rows(actual, expected, lambda: of_source(True), found, vocabulary)
    if not found.holds:
        ignored = f" transformers ignores {', '.join(names)}." if (names := reference.source.ignored[:3]) else ""
        raise Failure(
            f"llama.cpp's {compared} differ from transformers' {found}.",
            "config.json asks for something that the converter or llama.cpp does not apply to this architecture: "
            f"look at its activation (hidden_act), rope and bias settings.{ignored}",
        )
    return Check(compared=compared, tokens=len(tokens)) | found.figures | rows
