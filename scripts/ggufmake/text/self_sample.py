"""Text that a model writes itself. It needs no download, and is in the languages and formats that the model knows."""

import itertools
from pathlib import Path

from ggufmake.llama import memory, template
from ggufmake.llama.activations import CollectingModel
from ggufmake.llama.batches import BatchedModel, Passage
from ggufmake.llama.build import Build
from ggufmake.llama.jinja_engine import TemplateError
from ggufmake.text.openings import Openings, UserMessage

LONGEST = 192
FEWEST_PASSAGES = 16
MOST_AT_ONCE = 32
# With this much attention cache, a 7B model at 16 bits runs in 16 GB.
CACHE_BYTES = 1 << 30
MOST_IN_STEP, IN_STEP_CACHE_BYTES = 48, 1200 << 20
SEQUENCE_CELLS = 256  # llama.cpp rounds each sequence's cache up to this


def _tokens(build: Build, model: BatchedModel, opening: str) -> list[int]:
    if isinstance(opening, UserMessage):
        try:
            has_template = model.metadata("tokenizer.chat_template")
            opening = template.render(build, model, [{"role": "user", "content": opening}]) if has_template else opening
        except TemplateError as error:
            print(f"The chat template failed, so this opening goes in as plain text: {error}")
    return model.prompt_tokens(opening)


def _starts(build: Build, model: BatchedModel, openings: Openings, tokens: int) -> tuple[list[list[int]], int, int]:
    """The openings' tokens, how many at most to write after each, and the model's limit on both together."""
    each, limit = min(LONGEST, max(16, tokens // FEWEST_PASSAGES)), model.context_length or 1 << 20
    return [_tokens(build, model, opening)[-(limit // 2) :] for opening in openings.texts], each, limit


def write(build: Build, gguf: Path, model: BatchedModel, openings: Openings, tokens: int, label: str) -> list[Passage]:
    """Passages with about so many tokens after their openings."""
    starts, each, limit = _starts(build, model, openings, tokens)
    room = min(limit, max(map(len, starts)) + each)
    cache = memory.overhead(build, gguf, room).cache
    sequences = max(1, min(MOST_AT_ONCE, CACHE_BYTES // max(1, cache), -(-tokens // each)))
    return model.write(itertools.cycle(starts), tokens, each, room, sequences, openings.seed, label)


def write_in_step(
    build: Build, gguf: Path, model: CollectingModel, openings: Openings, tokens: int, label: str
) -> list[Passage]:
    """The same, sooner, for a text whose last passages may be cut short."""
    starts, each, limit = _starts(build, model, openings, tokens)
    room = min(limit, max(SEQUENCE_CELLS, 2 * max(map(len, starts))))
    fitting = IN_STEP_CACHE_BYTES // max(1, memory.overhead(build, gguf, room).cache)
    sequences = max(1, min(MOST_IN_STEP, fitting, -(-tokens // each)))
    sequences -= sequences % 8 if sequences > 16 else 0  # ggml multiplies in tiles
    return model.write_in_step(itertools.cycle(starts), tokens, each, room, sequences, openings.seed, label)


def spell(model: BatchedModel, passage: Passage) -> str:
    """With its special tokens, and without a character that its end cuts in two."""
    return b"".join(map(model.piece, passage.tokens)).decode(errors="ignore")
