"""Stage: makes the text on which an importance matrix is measured."""

import math
import re
from itertools import pairwise
from pathlib import Path

from ggufmake import files, manifest
from ggufmake.errors import UserError
from ggufmake.llama.activations import CollectingModel
from ggufmake.llama.build import Build
from ggufmake.llama.imatrix_file import Importances
from ggufmake.llama.runtime import Model
from ggufmake.stages.imatrix import gathered
from ggufmake.text import openings, self_sample, texts
from ggufmake.text.chats import ChatRenderer

EXCERPT_TOKENS = 512
FEWEST_TOKENS = 128
# No tokenizer has more characters to a token than this, over an excerpt.
CHARACTERS_PER_TOKEN = 16


def excerpts(model: Model, location: str, tokens: int, render: texts.RenderChat) -> str:
    """About so many tokens from all through a text, whose start might miss a language. A short one stays whole."""
    length = texts.length(location)
    if length <= CHARACTERS_PER_TOKEN * tokens:
        (whole,) = texts.read(location, [range(length)], render)
        if len(model.tokenize(whole)) <= tokens:
            return whole
    count = math.ceil(tokens / EXCERPT_TOKENS)
    share, ends = tokens // count, [length * number // count for number in range(count + 1)]
    spans = [range(start, end)[: CHARACTERS_PER_TOKEN * share] for start, end in pairwise(ends)]
    parts = texts.read(location, spans, render)
    return "\n\n".join(part[: len(part) * share // max(1, len(model.tokenize(part)))] for part in parts)


def is_self_written(corpus: str) -> bool:
    """For one that has no record."""
    return all(opening in corpus for opening in openings.CALIBRATION.texts[:2])


def _as_read(text: str) -> str:
    """In the form that reading gives, so that a rebuild can take this file as its text and get it back unchanged."""
    return re.sub(r"\r\n?", "\n", text).replace("\0", "").lstrip("\ufeff")


def compose(build: Build, base: Path, location: str, tokens: int) -> str:
    """From the user's text."""
    with Model(build, base, simulated=True) as model:
        text = excerpts(model, location, tokens, chats := ChatRenderer(build, model))
        chats.require_most(location)
        if (found := len(model.tokenize(text))) < FEWEST_TOKENS:
            raise UserError(
                f"The calibration text {location} has only {found} tokens.",
                f"It needs {FEWEST_TOKENS} at the least, and should have thousands.",
            )
    return _as_read(text)


def _self_written(build: Build, base: Path, name: str, tokens: int) -> tuple[str, Importances]:
    with CollectingModel(build, base) as model:
        model.require_plain_decoder("measure")
        if model.embeds:
            raise UserError(
                f"{name} is an embedding model, so it cannot write its own calibration text.",
                "Give it a `calibration_text` like those that it will embed, or use a type that needs no imatrix.",
            )
        label = f"Writing the calibration text of {name}"
        passages = self_sample.write_in_step(build, base, model, openings.CALIBRATION, tokens, label)
        text = "\n\n".join(self_sample.spell(model, passage) for passage in passages)
        return _as_read(text), model.collector.tensors()


def run(base: Path, location: str, tokens: int, build: Build, output: Path) -> None:
    """Write the corpus. With no location the model writes it, and what it computed meanwhile is kept beside it."""
    origin = manifest.read(base)
    if location:
        files.write_text(output, compose(build, base, location, tokens))
        return
    text, tensors = _self_written(build, base, origin["model"], tokens)
    files.write_text(output, text)
    gathered.save(output, origin["sha256"], tensors)
