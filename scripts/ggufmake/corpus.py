"""Stage: makes the text on which an importance matrix is measured."""

import math
import re
from pathlib import Path
from typing import Any

from ggufmake import files, manifest, openings, self_sample, texts
from ggufmake.errors import UserError
from ggufmake.llama.batches import BatchedModel
from ggufmake.llama.build import Build
from ggufmake.llama.runtime import Model

EXCERPT_TOKENS = 512
FEWEST_TOKENS = 128
MOST_CHARACTERS = 1 << 26


def excerpts(model: Model, text: str, tokens: int) -> str:
    """About so many tokens from all through a text, whose start might miss a language. A short one stays whole."""
    if len(text) <= 16 * tokens and len(model.tokenize(text)) <= tokens:
        return text
    count, kept = math.ceil(tokens / EXCERPT_TOKENS), []
    share = tokens // count
    for number in range(count):
        part = text[len(text) * number // count : len(text) * (number + 1) // count][: 16 * share]
        kept.append(part[: len(part) * share // max(1, len(model.tokenize(part)))])
    return "\n\n".join(kept)


def run(base: Path, location: str, tokens: int, llama_cpp: dict[str, Any], threads: int, output: Path) -> None:
    """Take the corpus from the user's text or, with no location, have the model write it."""
    build, name = Build(**llama_cpp, threads=threads), manifest.read(base)["model"]
    with BatchedModel(build, base, simulated=bool(location)) as model:
        if location:
            text = excerpts(model, texts.read(location, MOST_CHARACTERS), tokens)
            if (found := len(model.tokenize(text))) < FEWEST_TOKENS:
                raise UserError(
                    f"The calibration text {location} has only {found} tokens.",
                    f"It needs {FEWEST_TOKENS} at the least, and should have thousands.",
                )
        elif model.embeds:
            raise UserError(
                f"{name} is an embedding model, so it cannot write its own calibration text.",
                "Give it a `calibration_text` like those that it will embed, or use a type that needs no imatrix.",
            )
        else:
            label = f"Writing the calibration text of {name}"
            passages = self_sample.write(build, base, model, openings.CALIBRATION, tokens, label)
            text = "\n\n".join(self_sample.spell(model, passage) for passage in passages)
    # In the form that reading gives, so that a rebuild can take this file as its text and get it back unchanged.
    files.write_text(output, re.sub(r"\r\n?", "\n", text).replace("\0", "").lstrip("\ufeff"))
