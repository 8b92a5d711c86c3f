"""Proves that llama.cpp renders the chat template as transformers does."""

import os

from ggufmake.llama import template as llama_template
from ggufmake.llama.build import Build
from ggufmake.llama.jinja_engine import TemplateError
from ggufmake.llama.runtime import Model
from ggufmake.manifest import Check
from ggufmake.source import jinja
from ggufmake.source.chat_templates import REPLACE
from ggufmake.stages.convert.checks.outcome import Failure

SYSTEM = {"role": "system", "content": "Be brief."}
QUESTION = {"role": "user", "content": 'こんにちは。 What is "1 < 2"?\n'}
ANSWER = {"role": "assistant", "content": " It's true."}
CONVERSATIONS = [
    ([QUESTION], True),
    ([QUESTION, ANSWER], False),
    ([QUESTION, ANSWER, QUESTION], True),
    ([SYSTEM, QUESTION, ANSWER, QUESTION], True),
]


def check(build: Build, model: Model, template: str | None, named: dict[str, str]) -> Check:
    if not template:
        return {"result": "none"}
    compared, refusal, limits = 0, "", []
    for (messages, prompt), expected in zip(CONVERSATIONS, jinja.render(template, CONVERSATIONS, named), strict=True):
        if isinstance(expected, jinja.Rejection):
            refusal = expected.reason
            continue
        try:
            actual = llama_template.render(build, model, messages, prompt)
        except TemplateError as error:
            raise Failure(f"llama.cpp cannot render the chat template: {error}", REPLACE) from None
        if actual != expected:
            start = max(0, len(os.path.commonprefix([actual, expected])) - 20)  # noqa: RUF071
            raise Failure(
                f"The chat template gives {expected[start:][:80]!r} in transformers "
                f"and {actual[start:][:80]!r} in llama.cpp.",
                REPLACE,
            )
        compared += 1
        if model.adds_bos and not actual.startswith(model.token_text(model.bos)):
            limits = ["llama.cpp puts BOS before a chat, as before any text, although the template has none"]
    if not compared:
        raise Failure(f"transformers cannot render the chat template ({refusal}).", REPLACE)
    return {"conversations": compared, "limits": limits}
