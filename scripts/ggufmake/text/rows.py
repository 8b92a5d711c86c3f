"""Finds the text or the chat in each row of a dataset."""

from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

Chat = list[dict[str, Any]]

SAMPLED_ROWS = 256
# A column with this many times the text of the next, such as a body beside its title, is the text.
DOMINANCE = 10
SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


class ColumnError(ValueError):
    pass


def _is_chat(value: Any) -> bool:
    turns = value if isinstance(value, list) else []
    return bool(turns) and all(isinstance(turn, dict) and ("role" in turn or "from" in turn) for turn in turns)


def _message(turn: dict[str, Any]) -> dict[str, Any]:
    """From OpenAI's form or ShareGPT's."""
    role, content = turn.get("role") or turn["from"], turn.get("content") or turn.get("value") or ""
    if isinstance(content, list):
        content = "".join(part.get("text") or "" if isinstance(part, dict) else str(part) for part in content)
    others = {key: value for key, value in turn.items() if value is not None and key not in ("from", "value")}
    return others | {"role": SHAREGPT_ROLES.get(role, role), "content": str(content)}


def _is_prose(value: Any) -> bool:
    """Ids, hashes and addresses are single ASCII words."""
    return isinstance(value, str) and (not value.isascii() or len(value.split(maxsplit=1)) > 1)


def _column(rows: list[dict[str, Any]]) -> str:
    if any(isinstance(row.get("text"), str) for row in rows) or not rows:
        return "text"
    chats = list(dict.fromkeys(key for row in rows for key, value in row.items() if _is_chat(value)))
    if "messages" in chats or len(chats) == 1:
        return "messages" if "messages" in chats else chats[0]
    lengths = Counter[str]()
    for row in rows:
        lengths.update({key: len(value) for key, value in row.items() if _is_prose(value)})
    longest = max(lengths.values(), default=0)
    rivals = chats or [key for key, length in lengths.most_common() if length * DOMINANCE > longest]
    if len(rivals) == 1:
        return rivals[0]
    if rivals:
        raise ColumnError(f"its text could be in any of the columns {', '.join(rivals)}")
    raise ColumnError(f"none of its columns ({', '.join(rows[0])}) holds text or chats")


def documents(rows: Iterator[Any], column: str | None) -> Iterator[str | Chat]:
    named = (row if isinstance(row, dict) else {"messages" if _is_chat(row) else "text": row} for row in rows)
    first = list(islice(named, SAMPLED_ROWS))
    column = column or _column(first)
    for row in chain(first, named):
        value: Any = row.get(column) or ""
        if _is_chat(value):
            yield [_message(turn) for turn in value]
        elif column in row and isinstance(value, str):
            # WikiText's rows are lines, with their own ends. Other datasets' rows are whole documents.
            yield value if not value or value.endswith("\n") else f"{value}\n\n"
        else:
            raise ColumnError(f"a row with the columns {', '.join(row)} has no text or chat in {column}")
