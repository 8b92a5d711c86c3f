"""The checks in their order. Those on text need only a file's metadata, so they can run before it has weights."""

from collections.abc import Callable, Iterator
from pathlib import Path

from ggufmake.llama.build import Build
from ggufmake.llama.retrieval import Retriever
from ggufmake.llama.runtime import Model
from ggufmake.manifest import Check
from ggufmake.stages.convert.checks import chat_template, decoding, logits, positions, scores, special_tokens, token_ids
from ggufmake.stages.convert.checks.expectations import Expectations

Checks = Iterator[tuple[str, Callable[[], Check]]]


def on_text(build: Build, model: Model, expected: Expectations, results: dict[str, Check]) -> Checks:
    """The caller puts each result in `results` before it takes the next check."""
    yield "token_ids", lambda: token_ids.check(expected.comparison, model, expected.known_pre_tokenizer)
    with_ids = results["token_ids"]["result"] == "passed"
    yield "chat_template", lambda: chat_template.check(build, model, expected, with_ids)
    yield (
        "special_tokens",
        lambda: special_tokens.check(model, expected.vocabulary, expected.stops, expected.ending_tokens),
    )
    if not model.embeds:
        yield "decoding", lambda: decoding.check(model, expected.vocabulary, expected.control_tokens)


def on_weights(build: Build, file: Path, model: Model, expected: Expectations) -> Checks:
    lost = expected.lost_rope.setting if expected.lost_rope else None
    yield "logits", lambda: logits.check(model, expected.reference, expected.vocabulary, lost)
    if not model.embeds and positions.applies_to(expected):
        yield "positions", lambda: positions.check(build, file, model, expected)
    if expected.is_reranker:
        with Retriever(build, file) as reranker:
            yield "scores", lambda: scores.check(reranker, expected.reference, expected.vocabulary)
