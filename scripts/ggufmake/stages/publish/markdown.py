"""Writes Markdown in which text from a model, its source or the config cannot act as markup."""

import re
from collections.abc import Iterable, Sequence

from ggufmake import console


def _one_line(value: object) -> str:
    return " ".join(console.inert(str(value)).split())


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def plain(value: object) -> str:
    """An underscore inside a word, as in q4_k_m, is no markup."""
    return re.sub(r"[\\`*\[\]<>&~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", _one_line(value))


def code(value: object) -> str:
    text = _one_line(value)
    fence = _fence(text, 1)
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def block(text: str, language: str = "text") -> str:
    return f"{_fence(text, 3)}{language}\n{console.inert(text)}\n{_fence(text, 3)}"


def bullets(sentences: Iterable[str]) -> str:
    return "\n".join(f"- {plain(sentence)}" for sentence in sentences)


def table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Not padded, as one cell of links can be hundreds of characters long."""
    lines = (" | ".join(cell.replace("|", r"\|") for cell in row) for row in (headers, ["---"] * len(headers), *rows))
    return "\n".join(f"| {line} |" for line in lines)


def folded(title: str, parts: Iterable[str]) -> list[str]:
    """Nothing, if there are no parts."""
    inside = list(parts)
    return [f"<details>\n<summary>{title}</summary>", *inside, "</details>"] if inside else []
