"""Proves that the GGUF computes what the source does."""

import numpy as np
from numpy.typing import NDArray

from ggufmake.errors import UserError
from ggufmake.llama.runtime import Model, finite
from ggufmake.manifest import Check
from ggufmake.source.torch_model import TorchModel
from ggufmake.source.vocabulary import Vocabulary
from ggufmake.stages.convert.checks.outcome import Failure
from ggufmake.stages.convert.checks.probes import LOGITS_TEXT
from ggufmake.stages.convert.checks.reference import Reference

TOKENS = 48
# docs/checks.md has the measurements on trained models, right and broken, that this lies between.
TOLERANCE = 0.04


def difference(actual: NDArray[np.float32], expected: NDArray[np.float32]) -> float:
    """The error as a share of each position's spread, at the upper quartile of positions.

    The worst few are left out because rounding can rightly tip a mixture of experts into another choice there.
    """
    actual, expected = (values - values.mean(axis=1, keepdims=True) for values in (actual, expected))
    shares = np.linalg.norm(actual - expected, axis=1) / np.maximum(np.linalg.norm(expected, axis=1), 1e-20)
    return float(np.quantile(shares, 0.75))


def prompt(model: Model, vocabulary: Vocabulary) -> list[int]:
    return vocabulary.encode(LOGITS_TEXT, add_special=True)[: min(TOKENS, model.context_length or TOKENS)]


def check(model: Model, source: TorchModel, vocabulary: Vocabulary) -> Check:
    tokens = prompt(model, vocabulary)
    actual, compared = model.outputs(tokens), "hidden states" if model.embeds else "logits"
    if not finite(actual):
        raise UserError(f"llama.cpp's {compared} are not finite.", "The weights overflow. Use another checkpoint.")
    reference = Reference(source)
    expected = reference.outputs(tokens, model.embeds)
    measured = difference(actual, expected) if actual.shape == expected.shape else float("inf")
    if not measured <= TOLERANCE:
        ignored = f" transformers ignores {', '.join(source.ignored[:3])}." if source.ignored else ""
        raise Failure(
            f"llama.cpp's {compared} differ from transformers' by {measured:.1%}, and {TOLERANCE:.0%} is the limit.",
            "config.json asks for something that the converter or llama.cpp does not apply to this architecture: "
            f"look at its activation (hidden_act), rope and bias settings.{ignored}",
        )
    return {
        "compared": compared,
        "tokens": len(tokens),
        "difference": round(measured, 5),
        "tolerance": TOLERANCE,
        "limits": _limits(model, reference),
    }


def _limits(model: Model, reference: Reference) -> list[str]:
    """What differs only further into a text than the check can afford to go."""
    window, architecture = reference.sliding_window(), model.metadata("general.architecture")
    # llama.cpp reads Phi-3's window, and then turns it off.
    applied = model.metadata(f"{architecture}.attention.sliding_window") and architecture != "phi3"
    if window and window < model.context_length and not applied:
        return [f"llama.cpp applies no sliding window to this architecture, so it differs after {window} tokens"]
    return []
