"""Proves that llama.cpp renders each chat template as transformers does, into the same token ids."""

import os

from ggufmake.llama import jinja_engine
from ggufmake.llama import template as llama_template
from ggufmake.llama.build import Build
from ggufmake.llama.runtime import Model
from ggufmake.llama.tokens import template_key
from ggufmake.manifest import Check
from ggufmake.source import jinja
from ggufmake.source.chat_templates import REPLACE
from ggufmake.stages.convert.checks import conversations
from ggufmake.stages.convert.checks.expectations import Expectations
from ggufmake.stages.convert.checks.outcome import Failure
from ggufmake.stages.convert.checks.token_ids import Comparison


def compare(
    build: Build, what: str, source: str, named: dict[str, str], written: str, given: dict[str, str]
) -> list[str]:
    """The texts on which the `source`'s template, with its `named` tokens, agrees with the `written` one."""
    chats, texts, refusal = conversations.for_template(source), [], ""
    for (has, chat), expected in zip(chats.items(), jinja.render(source, [*chats.values()], named), strict=True):
        if isinstance(expected, jinja.Rejection):
            refusal = expected.reason
            continue
        try:
            actual = jinja_engine.render(build.bin("template"), written, chat.variables | given)
        except jinja_engine.TemplateError as error:
            raise Failure(f"llama.cpp cannot render the {what}, on a chat with {has}: {error}", REPLACE) from None
        if actual != expected:
            start = max(0, len(os.path.commonprefix([actual, expected])) - 20)  # noqa: RUF071
            raise Failure(
                f"On a chat with {has}, the {what} gives {expected[start:][:80]!r} in transformers "
                f"and {actual[start:][:80]!r} in llama.cpp.",
                REPLACE,
            )
        texts.append(actual)
    # A template with a name, such as one for documents, may take none of our chats.
    if not texts and what == "chat template":
        raise Failure(f"transformers cannot render the chat template ({refusal}).", REPLACE)
    return texts


def _check_ids(model: Model, comparison: Comparison, texts: list[str]) -> list[str]:
    """transformers adds no token to a chat. Returns how llama-server's ids differ, where no file could avoid it."""
    limits = []
    for text in texts:
        actual, own = llama_template.chat_tokens(model, text), model.tokenize(text)
        if gains_bos := actual == [model.bos, *own] and own[:1] != [model.bos]:
            limits.append("llama.cpp puts BOS before a chat, as before any text, although the template has none")
        if (actual != own and not gains_bos) or comparison.differs(model, text):
            expected = comparison.vocabulary.encode(text)
            raise Failure(
                f"The chat {text[:60]!r} is {expected[:40]} in the source and {actual[:40]} in llama-server.",
                "The model would get ids that it was not trained on.",
            )
        if own != comparison.vocabulary.encode(text):
            limits.append("the limits of llama.cpp's tokenizer change the token ids of a chat too")
    return list(dict.fromkeys(limits))


def check(build: Build, model: Model, expected: Expectations, with_ids: bool) -> Check:
    if not expected.templates:
        return {"result": "none"}
    texts, given = [], llama_template.special_tokens(model)
    for name, source in expected.templates.items():
        what = "chat template" if name == "default" else f"chat template {name}"
        if not (written := model.metadata(template_key(name))):
            raise Failure(f"The file lacks the source's {what}.", REPLACE)
        texts += compare(build, what, source, expected.named_tokens, written, given)
    return {"conversations": len(texts), "limits": _check_ids(model, expected.comparison, texts) if with_ids else []}
