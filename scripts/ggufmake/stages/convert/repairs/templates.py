"""Puts the chat templates into the GGUF, so that they see the special tokens that transformers gives them."""

import json
import re

from ggufmake.errors import UserError
from ggufmake.llama import jinja_engine
from ggufmake.llama.build import Build
from ggufmake.llama.converter import Conversion
from ggufmake.llama.tokens import CHAT_TEMPLATE, template_key, template_name
from ggufmake.source.chat_templates import REPLACE
from ggufmake.source.snapshot import Snapshot
from ggufmake.source.tokenizer import named_tokens
from ggufmake.source.vocabulary import Vocabulary
from ggufmake.stages.convert.checks.conversations import NULLABLE

STRING = r"""(?:"[^"]*"|'[^']*')"""
MEMBERSHIP_TEST = re.compile(
    rf"(?P<before>\b(?:if|elif|and|or|not) )(?P<item>\w+(?:\.\w+|\[{STRING}\])*) in "
    rf"(?P<strings>[(\[]{STRING}(?:,\s*{STRING})+[)\]])"
)


def _slots(conversion: Conversion, vocabulary: Vocabulary) -> dict[str, str]:
    ids = {role: conversion.get(f"tokenizer.ggml.{role}_token_id") for role in ("bos", "eos")}
    return {role: vocabulary.tokens[number] for role, number in ids.items() if number is not None}


def variables(conversion: Conversion, snapshot: Snapshot, vocabulary: Vocabulary) -> dict[str, str]:
    """The special tokens that a template can name. Where the files name none, a tokenizer class has its default."""
    slots = _slots(conversion, vocabulary)
    if not conversion.get("tokenizer.ggml.add_bos_token"):
        slots.pop("bos", None)
    return {f"{role}_token": text for role, text in (slots | named_tokens(snapshot)).items()}


def settle(
    build: Build, conversion: Conversion, vocabulary: Vocabulary, found: dict[str, str], named: dict[str, str]
) -> None:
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
        conversion.set(template_key(name), preamble + runnable(build, text))
    if found:
        others = sorted(
            {*(conversion.get(CHAT_TEMPLATE + "s") or []), *(template_name(n) for n in found if n != "default")}
        )
        conversion.set(CHAT_TEMPLATE + "s", others or None)  # the converter lists them in the order of a set


def runnable(build: Build, template: str) -> str:
    """llama.cpp's `in` fails on a list, and a nullable parameter's type is one. Other templates stay as they are."""
    guarded = MEMBERSHIP_TEST.sub(r"\g<before>(\g<item> is string and \g<item> in \g<strings>)", template)
    if guarded != template:
        try:
            jinja_engine.render(build.bin("template"), template, NULLABLE.variables)
        except jinja_engine.TemplateError as error:
            return guarded if 'operator "in"' in str(error) else template
    return template
