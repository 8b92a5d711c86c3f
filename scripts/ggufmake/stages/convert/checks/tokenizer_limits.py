"""What llama.cpp's tokenizers cannot do whatever the file says, each as an edit to a tokenizer.json."""

from collections.abc import Callable
from typing import Any

from ggufmake.source.vocabulary import Vocabulary, steps

Definition = dict[str, Any]
PHI_3_KEEPS_SPACES = ("<unk>", "<s>", "<|endoftext|>")


def _normalized_by(definition: Definition, normalizers: list[Definition]) -> Definition:
    return definition | {"normalizer": {"type": "Sequence", "normalizers": normalizers}}


def _without_nfc(definition: Definition) -> Definition:
    normalizers = steps(definition["normalizer"])
    kept = [step for step in normalizers if step["type"] != "NFC"]
    return definition if kept == normalizers else _normalized_by(definition, kept)


def strips_like_phi_3(definition: Definition) -> bool:
    """Whether llama.cpp's one rule for spaces after added tokens comes nearer to the source than having none."""
    added = definition["added_tokens"]
    needed = {*PHI_3_KEEPS_SPACES, "</s>"} <= {token["content"] for token in added}
    return needed and sum(token["rstrip"] for token in added) > len(added) / 2


def _with_literal_added_tokens(definition: Definition) -> Definition:
    literal, strips = dict.fromkeys(("lstrip", "single_word", "normalized"), False), strips_like_phi_3(definition)
    added = [
        token | literal | {"rstrip": strips and token["content"] not in PHI_3_KEEPS_SPACES}
        for token in definition["added_tokens"]
    ]
    return definition | {"added_tokens": added}


def _with_space_before_every_run(definition: Definition) -> Definition:
    splitters = steps(definition["pre_tokenizer"])
    if not any(step["type"] == "Metaspace" and step["prepend_scheme"] != "never" for step in splitters):
        return definition
    spaces: list[Definition] = [
        {"type": "Prepend", "prepend": "▁"},
        {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
    ]
    others = [step for step in splitters if step["type"] != "Metaspace"]
    splitter = {"type": "Sequence", "pretokenizers": others} if others else None
    return _normalized_by(definition, steps(definition["normalizer"]) + spaces) | {"pre_tokenizer": splitter}


def _without_marks_or_jamo(definition: Definition) -> Definition:
    """To strip accents, llama.cpp keeps only the first code point of a decomposition, and drops every kind of mark."""
    normalizers = steps(definition["normalizer"])
    bert = next((step for step in normalizers if step["type"] == "BertNormalizer"), None)
    if not bert or not (bert["lowercase"] if bert["strip_accents"] is None else bert["strip_accents"]):
        return definition
    lost = {
        "type": "Replace",
        "pattern": {"Regex": "\\p{M}|(?<=[\u1100-\u1112])[\u1161-\u1175][\u11a8-\u11c2]?"},
        "content": "",
    }
    return _normalized_by(definition, [*normalizers, lost])


def _with_marks_composed(definition: Definition) -> Definition:
    """tokenizers applies a SentencePiece character map to one letter at a time if the letter and its mark are long."""
    normalizers = steps(definition["normalizer"])
    places = [place + 1 for place, step in enumerate(normalizers) if step["type"] == "Precompiled"]
    if not places:
        return definition
    return _normalized_by(definition, [*normalizers[: places[0]], {"type": "NFC"}, *normalizers[places[0] :]])


def _with_ends_stripped(definition: Definition) -> Definition:
    """llama.cpp has one switch for joining runs of spaces and for dropping those at the ends."""
    normalizers = steps(definition["normalizer"])
    if definition["model"]["type"] != "Unigram" or not any(
        step.get("pattern") == {"Regex": " {2,}"} for step in normalizers
    ):
        return definition
    return _normalized_by(
        definition, [*normalizers, {"type": "Replace", "pattern": {"Regex": r"\A +| +\z"}, "content": ""}]
    )


def applying_to(vocabulary: Vocabulary) -> dict[str, Callable[[Definition], Definition]]:
    limits = {
        "llama.cpp does not apply the tokenizer's NFC normalisation: normalise text first": _without_nfc,
        "llama.cpp matches added tokens literally, with its own rule for the spaces nearby": _with_literal_added_tokens,
        "llama.cpp's WordPiece strips Indic vowel signs and Korean vowels along with accents": _without_marks_or_jamo,
        "llama.cpp joins kana and jamo to their marks, as SentencePiece does and tokenizers does not": (
            _with_marks_composed
        ),
        "llama.cpp drops the spaces at a text's ends, as SentencePiece does": _with_ends_stripped,
    }
    if vocabulary.is_sentencepiece or vocabulary.is_unigram:
        space = "llama.cpp's SentencePiece adds a space at the start of every text and after every special token"
        limits[space] = _with_space_before_every_run
    return {limit: edit for limit, edit in limits.items() if edit(vocabulary.definition) != vocabulary.definition}
