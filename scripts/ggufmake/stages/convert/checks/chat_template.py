"""Puts the chat template into the GGUF, and proves that llama.cpp renders it as transformers does."""

import json
import os
import re
from pathlib import Path
from typing import Any

from ggufmake import files
from ggufmake.errors import UserError
from ggufmake.llama import template as llama_template
from ggufmake.llama.build import Build
from ggufmake.llama.converter import Conversion
from ggufmake.llama.runtime import Model
from ggufmake.source import jinja
from ggufmake.source.snapshot import Snapshot
from ggufmake.source.tokenizer import named_tokens
from ggufmake.source.vocabulary import Vocabulary
from ggufmake.stages.convert.checks.outcome import Failure

KEY = "tokenizer.chat_template"
REPLACE = "Give the model's entry a `chat_template` that works."
SYSTEM = {"role": "system", "content": "Be brief."}
QUESTION = {"role": "user", "content": 'こんにちは。 What is "1 < 2"?\n'}
ANSWER = {"role": "assistant", "content": " It's true."}
CONVERSATIONS = [
    ([QUESTION], True),
    ([QUESTION, ANSWER], False),
    ([QUESTION, ANSWER, QUESTION], True),
    ([SYSTEM, QUESTION, ANSWER, QUESTION], True),
]


def templates(snapshot: Snapshot, configured: str | None) -> dict[str, str]:
    """The source's templates by name, from whichever file transformers would read."""
    stored = snapshot.json("tokenizer_config.json").get("chat_template")
    stored = stored or snapshot.json("chat_template.json").get("chat_template")
    found = {entry["name"]: entry["template"] for entry in stored} if isinstance(stored, list) else {"default": stored}
    if snapshot.has("chat_template.jinja"):
        names = {Path(name).stem: name for name in snapshot.sha256 if name.startswith("additional_chat_templates/")}
        names["default"] = "chat_template.jinja"
        found = {name: files.read_text(snapshot.path(file)) for name, file in names.items()}
    if configured:
        found = {"default": configured}
    return {name: text for name, text in sorted(found.items()) if text}


def _slots(conversion: Conversion, vocabulary: Vocabulary) -> dict[str, str]:
    ids = {role: conversion.get(f"tokenizer.ggml.{role}_token_id") for role in ("bos", "eos")}
    return {role: vocabulary.tokens[number] for role, number in ids.items() if number is not None}


def variables(conversion: Conversion, snapshot: Snapshot, vocabulary: Vocabulary) -> dict[str, str]:
    """The special tokens that a template can name. Where the files name none, a tokenizer class has its default."""
    slots = _slots(conversion, vocabulary)
    if not conversion.get("tokenizer.ggml.add_bos_token"):
        slots.pop("bos", None)
    return {f"{role}_token": text for role, text in (slots | named_tokens(snapshot)).items()}


def settle(conversion: Conversion, vocabulary: Vocabulary, found: dict[str, str], named: dict[str, str]) -> None:
    """Run once the special tokens are settled: a template may name them."""
    given = {f"{role}_token": text for role, text in _slots(conversion, vocabulary).items()}
    for name, text in found.items():
        used = {key: named.get(key, "") for key in sorted(named | given) if re.search(rf"\b{key}\b", text)}
        for token, number in vocabulary.rowless.items():
            if token in text or token in used.values():
                raise UserError(
                    f"The chat template uses {vocabulary.describe(number)}, which has no embedding row.", REPLACE
                )
        # llama.cpp gives a template only its own BOS and EOS, so the template must carry any other value.
        preamble = "".join(
            f"{{% set {key} = {json.dumps(value, ensure_ascii=False)} %}}\n"
            for key, value in used.items()
            if value != given.get(key, "")
        )
        conversion.set(KEY if name == "default" else f"{KEY}.{_key_name(name)}", preamble + text)
    if found:
        others = sorted({*(conversion.get(KEY + "s") or []), *(_key_name(n) for n in found if n != "default")})
        conversion.set(KEY + "s", others or None)  # the converter lists them in the order of a set


def _key_name(name: str) -> str:
    return re.sub("[^A-Za-z0-9]", "_", name)


def check(build: Build, model: Model, template: str | None, named: dict[str, str]) -> dict[str, Any]:
    if not template:
        return {"result": "none"}
    compared, refusal, limits = 0, "", []
    for (messages, prompt), expected in zip(CONVERSATIONS, jinja.render(template, CONVERSATIONS, named), strict=True):
        if isinstance(expected, jinja.Rejection):
            refusal = expected.reason
            continue
        try:
            actual = llama_template.render(build, model, messages, prompt)
        except llama_template.TemplateError as error:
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
