"""Stage: fixes the tokens on which every file of a model is judged."""

import math
from dataclasses import asdict
from pathlib import Path

from ggufmake import files
from ggufmake.errors import UserError
from ggufmake.llama.batches import BatchedModel, Passage
from ggufmake.llama.build import Build
from ggufmake.llama.runtime import Model
from ggufmake.measurements import EvaluationText
from ggufmake.stages.evaluate import retrieval
from ggufmake.text import openings, self_sample, texts
from ggufmake.text.chats import ChatRenderer

TOKENS_AT_EFFORT_1 = 2048
CHUNK = 512
FEWEST_TOKENS = 128


def chunks(build: Build, model: Model, location: str, wanted: int) -> list[Passage]:
    """Cuts the start of a text as llama-perplexity does, which scores the second half of each chunk."""
    length = min(CHUNK, model.context_length or CHUNK)
    count = math.ceil(wanted / (length // 2))
    (text,) = texts.read(location, [range(32 * count * length)], chats := ChatRenderer(build, model))
    chats.require_most(location)
    # A template's special tokens are meant, and any in a plain text are only words.
    tokens = (
        model.prompt_tokens(text) if chats.rendered else model.tokenize(text, add_special=True, parse_special=False)
    )
    if len(tokens) < FEWEST_TOKENS:
        raise UserError(
            f"The evaluation text {location} has only {len(tokens)} tokens.",
            f"It needs {FEWEST_TOKENS} at the least, and should have thousands.",
        )
    length = min(length, len(tokens))
    cut = [tokens[start : start + length] for start in range(0, len(tokens) - length + 1, length)[:count]]
    return [Passage([model.bos, *chunk[1:]] if model.adds_bos else chunk, length // 2 + 1) for chunk in cut]


def load(path: Path) -> tuple[EvaluationText, list[Passage]]:
    """What the text is, and its passages."""
    content = files.read_json(path)
    return content["about"], [Passage(entry["tokens"], entry["first"]) for entry in content["passages"]]


def compose(build: Build, base: Path, location: str, effort: float) -> dict[str, object]:
    """From the user's text or, with no location, as the model writes them."""
    with Model(build, base, vocab_only=True) as vocabulary:
        vocabulary.require_plain_decoder("measure")
        if vocabulary.embeds:
            return retrieval.compose(build, base, location, effort)
    wanted = round(TOKENS_AT_EFFORT_1 * effort)
    with BatchedModel(build, base, simulated=bool(location)) as model:
        if location:
            passages = chunks(build, model, location, wanted)
        else:
            label = f"Writing the evaluation text of {base.stem}"
            passages = self_sample.write(build, base, model, openings.EVALUATION, wanted, label)
        entries = [{"text": self_sample.spell(model, passage), **asdict(passage)} for passage in passages]
    about: EvaluationText = {
        "source": texts.public_name(location) if location else None,
        "passages": len(passages),
        "tokens": sum(len(passage.targets) for passage in passages),
        "digest": files.digest([asdict(passage) for passage in passages]),
    }
    return {"about": about, "passages": entries}


def run(base: Path, location: str, effort: float, build: Build, output: Path) -> None:
    """Write the passages."""
    files.write_json(output, compose(build, base, location, effort))
