"""The ways to write the padded vocabulary as GGUF metadata. tokenizer_choice.py chooses among them."""

import base64
from collections.abc import Iterator
from typing import Any

from ggufmake.errors import UserError
from ggufmake.llama.converter import Conversion
from ggufmake.llama.tokens import BYTE, PREFIX, UNUSED
from ggufmake.source.vocabulary import Vocabulary, steps

TokenTable = dict[str, Any]


def candidates(conversion: Conversion, vocabulary: Vocabulary) -> list[TokenTable]:
    """Every table that llama.cpp could run, the converter's own first."""
    tables = [*_converters(conversion, vocabulary), *_ours(vocabulary)]
    # At a character outside the vocabulary, llama.cpp's SentencePiece looks for a byte token, and aborts without one.
    tables = [table for table in tables if table["model"] != "llama" or table["token_type"].count(BYTE) == 256]
    if not tables:
        kind = vocabulary.definition["model"]["type"]
        kind = "SentencePiece BPE that has no byte fallback" if vocabulary.is_sentencepiece else f"{kind} like this one"
        raise UserError(f"llama.cpp has no tokenizer for a {kind}.", "Check that the tokenizer files are this model's.")
    return tables


def _converters(conversion: Conversion, vocabulary: Vocabulary) -> Iterator[TokenTable]:
    kind, tokens, types = (conversion.get(PREFIX + key) for key in ("model", "tokens", "token_type"))
    if len(tokens or []) != len(vocabulary.tokens):
        return
    if kind == "gpt2" and (vocabulary.is_sentencepiece or not conversion.get(PREFIX + "merges")):
        return
    if kind == "bert" and vocabulary.definition["model"]["type"] != "WordPiece":
        return
    tokens, types = [token.decode() if isinstance(token, bytes) else token for token in tokens], list(map(int, types))
    for row, (ours, our_type) in enumerate(zip(vocabulary.tokens, vocabulary.types, strict=True)):
        if UNUSED in (our_type, types[row]):
            tokens[row], types[row] = ours, our_type
        elif kind != "bert" and tokens[row] != ours and tokens[row] != ours.replace("▁", " "):
            return  # it has read a leftover file
    yield {"model": kind, "tokens": tokens, "token_type": types}


def _ours(vocabulary: Vocabulary) -> Iterator[TokenTable]:
    model = vocabulary.definition["model"]
    table = {"pre": "default", "merges": None, "tokens": vocabulary.tokens, "token_type": vocabulary.types}
    if vocabulary.is_sentencepiece:
        yield table | {"model": "llama", "scores": vocabulary.scores()}
    elif model["type"] == "Unigram" and model["unk_id"] is not None:
        maps = [step.get("precompiled_charsmap") for step in steps(vocabulary.definition["normalizer"])]
        characters = next((base64.b64decode(text) for text in maps if text), None)
        extras = {"precompiled_charsmap": characters, "unknown_token_id": model["unk_id"]}
        yield table | extras | {"model": "t5", "scores": vocabulary.scores()}
