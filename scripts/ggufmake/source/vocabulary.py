"""The padded vocabulary and its reference tokenizer, as the conversion and its checks use them."""

import json
import re
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from ggufmake import files
from ggufmake.llama.tokens import BYTE, CONTROL, NORMAL, UNKNOWN, UNUSED, USER_DEFINED


def steps(stage: dict[str, Any] | None) -> list[dict[str, Any]]:
    """A normalizer or pre-tokenizer of tokenizer.json as a flat list."""
    if stage and stage["type"] == "Sequence":
        return [step for inner in stage.get("normalizers") or stage.get("pretokenizers") or [] for step in steps(inner)]
    return [stage] if stage else []


class Vocabulary:
    def __init__(self, vocab: Path, tokenizer: Path) -> None:
        self.tokenizer_file = tokenizer
        self.ids: dict[str, int] = files.read_json(vocab)
        self.tokens = sorted(self.ids, key=self.ids.__getitem__)
        self.definition: dict[str, Any] = files.read_json(tokenizer)
        added = self.definition["added_tokens"]
        # No GGUF can hold a token without a row, so the reference must not give one either.
        self.rowless = {token["content"]: token["id"] for token in added if token["id"] >= len(self.tokens)}
        self.added = {token["id"]: token for token in added if token["id"] < len(self.tokens)}
        self.definition["added_tokens"] = list(self.added.values())
        self.tokenizer = Tokenizer.from_str(json.dumps(self.definition))

        model = self.definition["model"]
        self.is_byte_level = model["type"] == "BPE" and "ByteLevel" in json.dumps(self.definition["pre_tokenizer"])
        self.is_unigram = model["type"] == "Unigram"
        self.is_sentencepiece = model["type"] == "BPE" and not self.is_byte_level and "▁" in self.ids

    @cached_property
    def known(self) -> dict[str, int]:
        """The tokens without the fillers."""
        return self.tokenizer.get_vocab()

    @cached_property
    def types(self) -> list[int]:
        model = self.definition["model"]
        unknown = self.tokens[model["unk_id"]] if model.get("unk_id") is not None else model.get("unk_token")
        pieces = self.is_sentencepiece or self.is_unigram

        def type_of(number: int, token: str) -> int:
            if token not in self.known:
                return UNUSED
            if pieces and token == unknown:
                return UNKNOWN
            if pieces and re.fullmatch("<0x[0-9A-F]{2}>", token):
                return BYTE
            if number in self.added and self.added[number]["special"]:
                return CONTROL
            # llama.cpp prints a user-defined token as it is spelt, and Gemma spells its runs of spaces with ▁.
            return USER_DEFINED if number in self.added and not (pieces and set(token) == {"▁"}) else NORMAL

        return [type_of(number, token) for number, token in enumerate(self.tokens)]

    def scores(self) -> list[float]:
        """llama.cpp's SentencePiece joins the pair whose result scores highest, so an earlier merge scores higher."""
        if self.is_unigram:
            given = dict(self.definition["model"]["vocab"])
            return [float(given.get(token, 0)) for token in self.tokens]
        merges = self.definition["model"]["merges"]
        ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(merges)))}
        return [-float(ranks.get(token, len(merges))) for token in self.tokens]

    def encode(self, text: str, add_special: bool = False) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=add_special).ids

    def added_around(self) -> tuple[list[int], list[int]]:
        """The ids that the tokenizer puts before every text, and after it."""
        encoding = self.tokenizer.encode("a")
        text = [place for place, sequence in enumerate(encoding.sequence_ids) if sequence is not None] or [0]
        return encoding.ids[: text[0]], encoding.ids[text[-1] + 1 :]

    def describe(self, number: int) -> str:
        rowless = {number: text for text, number in self.rowless.items()}
        return f"{self.tokens[number] if number < len(self.tokens) else rowless[number]!r} (id {number})"
