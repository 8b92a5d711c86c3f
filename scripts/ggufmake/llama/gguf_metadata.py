"""A GGUF's keys and values. The file may be anyone's, so no length in it is believed before it is checked."""

import mmap
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ggufmake.errors import UserError

MAGIC, VERSION = b"GGUF", 3
STRING, ARRAY, UINT32 = 8, 9, 4
NUMBER_FORMATS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
LENGTH, ARRAY_HEAD = struct.Struct("<Q"), struct.Struct("<IQ")
# Real files have under 100 keys, 5,000 tensors, a million tokens and merges, and 30 MB of metadata.
MOST_KEYS, MOST_TENSORS, MOST_ITEMS, MOST_BYTES = 10**4, 10**5, 10**7, 5 * 10**8
REPLACE = "Fetch it again or, if ggufmake made it, delete it and run the command again."


class _DamageError(Exception):
    pass


def encode_string(text: str) -> bytes:
    return LENGTH.pack(len(data := text.encode())) + data


@dataclass(frozen=True)
class Field:
    """A value as the file spells it, so that it can be written again unchanged."""

    kind: int
    raw: bytes

    @classmethod
    def of(cls, value: str | int) -> Field:
        return cls(STRING, encode_string(value)) if isinstance(value, str) else cls(UINT32, struct.pack("<I", value))

    @property
    def value(self) -> Any:
        if self.kind != ARRAY:
            return _Cursor(self.raw).items(self.kind, 1)[0]
        return _Cursor(self.raw, ARRAY_HEAD.size).items(*ARRAY_HEAD.unpack_from(self.raw))

    def shortened(self, count: int) -> Field:
        """The first items of an array."""
        kind, cursor = ARRAY_HEAD.unpack_from(self.raw)[0], _Cursor(self.raw, ARRAY_HEAD.size)
        cursor.items(kind, count)
        return Field(ARRAY, ARRAY_HEAD.pack(kind, count) + self.raw[ARRAY_HEAD.size : cursor.place])


class _Cursor:
    def __init__(self, data: bytes | mmap.mmap, place: int = 0) -> None:
        self._data, self.place, self._items = data, place, 0

    def take(self, size: int) -> bytes:
        start, self.place = self.place, self.place + size
        if self.place > len(self._data):
            raise _DamageError("it ends inside its metadata")
        if self.place > MOST_BYTES:
            raise _DamageError(f"it claims over {MOST_BYTES // 10**6} MB of metadata")
        return self._data[start : self.place]

    def _string(self) -> bytes:
        return self.take(*LENGTH.unpack(self.take(LENGTH.size)))

    def items(self, kind: int, count: int) -> list[Any]:
        self._items += count
        if self._items > MOST_ITEMS:
            raise _DamageError(f"it claims over {MOST_ITEMS:,} values")
        if kind == STRING:
            return [self._string().decode(errors="backslashreplace") for _ in range(count)]
        if kind not in NUMBER_FORMATS:
            raise _DamageError(f"a value has the type number {kind}, which llama.cpp cannot read there")
        layout = f"<{count}{NUMBER_FORMATS[kind]}"
        return list(struct.unpack(layout, self.take(struct.calcsize(layout))))

    def field(self) -> Field:
        (kind,), start = self.items(UINT32, 1), self.place
        self.items(*(ARRAY_HEAD.unpack(self.take(ARRAY_HEAD.size)) if kind == ARRAY else (kind, 1)))
        return Field(kind, self._data[start : self.place])


def _fields(cursor: _Cursor) -> dict[str, Field]:
    version, tensors, count = struct.unpack("<4xIQQ", cursor.take(24))
    if version not in (2, VERSION):
        raise _DamageError(f"it has version {version}, and llama.cpp reads little-endian files of versions 2 and 3")
    if count > MOST_KEYS or tensors > MOST_TENSORS:
        raise _DamageError(
            f"it claims {count} keys and {tensors} tensors, over the {MOST_KEYS} and {MOST_TENSORS} allowed"
        )
    fields: dict[str, Field] = {}
    for _ in range(count):
        (key,) = cursor.items(STRING, 1)
        if key in fields or not key:
            raise _DamageError(f"it has the key {key[:80]!r} twice" if key else "it has a key with no name")
        fields[key] = cursor.field()
    if "general.alignment" in fields and fields["general.alignment"].kind != UINT32:  # ggml would abort
        raise _DamageError("its general.alignment is not a 32-bit number")
    return fields


def read(path: Path) -> dict[str, Field]:
    if not path.is_file():
        raise UserError(f"{path} {'is not a file' if path.exists() else 'does not exist'}.", "Name a .gguf file.")
    with path.open("rb") as file:
        if (start := file.read(32))[:4] != MAGIC:
            is_pointer = start.startswith(b"version https://git-lfs")
            remedy = (
                "It is a Git LFS pointer: run `git lfs pull`."
                if is_pointer
                else "Name a .gguf file, or fetch it again."
            )
            raise UserError(f"{path} is not a GGUF file.", remedy)
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            try:
                return _fields(_Cursor(data))
            except _DamageError as damage:
                raise UserError(f"{path} is damaged: {damage}.", REPLACE) from None


def encode(fields: Mapping[str, Field], tensors: int) -> bytes:
    """A file's start, up to its table of so many tensors."""
    pairs = (encode_string(key) + struct.pack("<I", field.kind) + field.raw for key, field in fields.items())
    return MAGIC + struct.pack("<IQQ", VERSION, tensors, len(fields)) + b"".join(pairs)


def shown(value: Any, limit: int = 60) -> str:
    """A value on one line, with a mark where it is cut."""
    if isinstance(value, float):
        return f"{value:.7g}"
    if isinstance(value, list):
        items = ", ".join(shown(item, 20) for item in value[:limit])
        return f"[{items}]" if len(items) <= limit else f"[{items[:limit]}…] ({len(value)} items)"
    text = repr(value)
    return text if len(text) <= limit else f"{text[:limit]}… ({len(str(value))} characters)"
