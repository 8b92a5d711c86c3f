"""How a GGUF describes its tokenizer."""

import re
from typing import Protocol

from tokenizers import Tokenizer

PREFIX = "tokenizer.ggml."
CHAT_TEMPLATE = "tokenizer.chat_template"
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)


def template_name(name: str) -> str:
    return re.sub("[^A-Za-z0-9]", "_", name)


def template_key(name: str) -> str:
    return CHAT_TEMPLATE if name == "default" else f"{CHAT_TEMPLATE}.{template_name(name)}"


class TokenList(Protocol):
    """What the converter is told of a vocabulary: one token for each row of the embedding."""

    tokens: list[str]
    tokenizer: Tokenizer
    is_byte_level: bool
    is_sentencepiece: bool
    is_unigram: bool

    @property
    def types(self) -> list[int]: ...
