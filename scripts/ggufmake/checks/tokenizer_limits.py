"""What llama.cpp's tokenizers cannot do whatever the file says, each as an edit to a tokenizer.json."""

from collections.abc import Callable
from typing import Any

from ggufmake.vocabulary import Vocabulary

Definition = dict[str, Any]


def _steps(stage: Definition | None, key: str) -> list[Definition]:
    if not stage:
        return []
    return [step for inner in stage[key] for step in _steps(inner, key)] if stage["type"] == "Sequence" else [stage]


def _without_nfc(definition: Definition) -> Definition:
    steps = _steps(definition["normalizer"], "normalizers")
    kept = [step for step in steps if step["type"] != "NFC"]
    return definition if kept == steps else definition | {"normalizer": {"type": "Sequence", "normalizers": kept}}


def _with_literal_added_tokens(definition: Definition) -> Definition:
    literal = dict.fromkeys(("lstrip", "rstrip", "single_word", "normalized"), False)
    return definition | {"added_tokens": [token | literal for token in definition["added_tokens"]]}


def _with_space_before_every_run(definition: Definition) -> Definition:
    splitters = _steps(definition["pre_tokenizer"], "pretokenizers")
    if not any(step["type"] == "Metaspace" and step["prepend_scheme"] != "never" for step in splitters):
        return definition
    spaces = [{"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
    others = [step for step in splitters if step["type"] != "Metaspace"]
    return definition | {
        "normalizer": {"type": "Sequence", "normalizers": _steps(definition["normalizer"], "normalizers") + spaces},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": others} if others else None,
    }


def _without_any_mark(definition: Definition) -> Definition:
    steps = _steps(definition["normalizer"], "normalizers")
    bert = next((step for step in steps if step["type"] == "BertNormalizer"), None)
    if not bert or not (bert["lowercase"] if bert["strip_accents"] is None else bert["strip_accents"]):
        return definition
    marks = {"type": "Replace", "pattern": {"Regex": r"\p{M}"}, "content": ""}
    return definition | {"normalizer": {"type": "Sequence", "normalizers": [*steps, marks]}}


def applying_to(vocabulary: Vocabulary) -> dict[str, Callable[[Definition], Definition]]:
    limits = {
        "llama.cpp does not apply the tokenizer's NFC normalisation: normalise text first": _without_nfc,
        "llama.cpp matches added tokens literally, and keeps the spaces around them": _with_literal_added_tokens,
        "llama.cpp's WordPiece strips vowel signs along with accents": _without_any_mark,
    }
    if vocabulary.is_sentencepiece:
        space = "llama.cpp's SentencePiece adds a space at the start of every text and after every special token"
        limits[space] = _with_space_before_every_run
    return {limit: edit for limit, edit in limits.items() if edit(vocabulary.definition) != vocabulary.definition}
