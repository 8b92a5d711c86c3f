"""Reads a text that the user names: a file or a Hub dataset's file, as plain text, JSON lines or Parquet."""

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

lazy from pyarrow import parquet

from ggufmake import files, paths
from ggufmake.errors import UserError
from ggufmake.text import rows
from ggufmake.text.rows import Chat

# The location of the text that the model writes itself.
SELF = "self"
HUB_FILES = (
    re.compile(r"hf://datasets/(?P<dataset>[^/]+/[^/@]+)(?:@(?P<revision>refs/convert/\w+|[^/]+))?/(?P<name>.+)"),
    re.compile(
        r"https://(?:huggingface\.co|hf\.co)/datasets/(?P<dataset>[^/]+/[^/]+)"
        r"/(?:blob|resolve)/(?P<revision>[^/]+)/(?P<name>[^?]+)(?:\?.*)?"
    ),
)
WITH_COLUMN = re.compile(r"(?P<file>.+\.(?:(?:jsonl?|ndjson)(?:\.gz)?|parquet))#(?P<column>[^/]+)", re.IGNORECASE)
FORMAT = re.compile(r"(\.(?:jsonl?|ndjson|parquet))?(\.gz)?$")
FORMS = "Name a file, or a dataset's file as hf://datasets/OWNER/NAME/PATH."
# A JSON array cannot be streamed.
LONGEST_ARRAY = 1 << 29

RenderChat = Callable[[Chat], str]


class DatasetFile(NamedTuple):
    dataset: str
    revision: str
    name: str


def _split(location: str) -> tuple[str, str | None]:
    """The file, and the column that FILE#COLUMN names."""
    match = WITH_COLUMN.fullmatch(location)
    return (match["file"], match["column"]) if match else (location, None)


def file_of(location: str) -> str:
    return _split(location)[0]


def on_hub(location: str) -> DatasetFile | None:
    match = next(filter(None, (pattern.fullmatch(file_of(location)) for pattern in HUB_FILES)), None)
    return (
        DatasetFile(match["dataset"], unquote(match["revision"] or "main"), unquote(match["name"])) if match else None
    )


def path_of(location: str) -> Path:
    """For a file on the Hub, where the download puts it."""
    return Path(paths.TEXT.format(digest=files.digest(file_of(location))) if on_hub(location) else file_of(location))


def public_name(location: str) -> str:
    """What a report may say of it: a private folder's name stays out."""
    return location.partition("?")[0] if on_hub(location) else Path(location).name


def _format(location: str) -> str:
    return FORMAT.search(public_name(file_of(location)).lower())[0]  # type: ignore[index]


def form_of(location: str) -> str:
    """All in a location that decides how the file is read."""
    return f"file{_format(location)}#{_split(location)[1] or ''}"


def _documents(location: str) -> Iterator[str | Chat]:
    path, kind, column = path_of(location), _format(location), _split(location)[1]
    if kind == ".parquet":
        with parquet.ParquetFile(path) as table:
            batches = table.iter_batches(rows.SAMPLED_ROWS)
            yield from rows.documents((row for batch in batches for row in batch.to_pylist()), column)
        return
    with gzip.open(path) if kind.endswith(".gz") else path.open("rb") as stream:
        wide = stream.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        stream.seek(0)
        lines = io.TextIOWrapper(stream, "utf-16" if wide else "utf-8-sig")
        if "json" not in kind:
            yield from iter(lambda: lines.read(1 << 16), "")
            return
        is_array = kind in (".json", ".json.gz") and lines.read(1 << 10).lstrip().startswith("[")
        lines.seek(0)
        if is_array and len(array := lines.read(LONGEST_ARRAY)) == LONGEST_ARRAY:
            raise ValueError(f"it is one JSON array of more than {LONGEST_ARRAY:,} characters")
        found = iter(json.loads(array)) if is_array else (json.loads(line) for line in lines if line.strip())
        yield from rows.documents(found, column)


def _plain(text: str) -> str:
    if "\0" in text:
        raise ValueError("it holds binary data")
    return re.sub(r"\r\n?", "\n", text) if "\r" in text else text


def _pieces(location: str) -> Iterator[tuple[str | Chat, int]]:
    """Each with its length, which for a chat is that of its messages: to render them all would take hours."""
    try:
        for piece in _documents(location):
            if isinstance(piece, str):
                yield (text := _plain(piece)), len(text)
            else:
                chat = [message | {"content": _plain(message["content"])} for message in piece]
                yield chat, sum(len(message["content"]) + 1 for message in chat)
    except (ValueError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        remedy = "Use UTF-8 text, or a .jsonl or .parquet file with a `text` or a `messages` column."
        if isinstance(error, rows.ColumnError):
            remedy = f"Name the column to read, as in {public_name(file_of(location))}#COLUMN."
        raise UserError(f"{location} cannot be read as text: {error}.", remedy) from None


def length(location: str) -> int:
    return sum(size for _, size in _pieces(location))


def read(location: str, spans: Sequence[range], render: RenderChat) -> list[str]:
    """The text in each of some spans of characters, which are in order and do not overlap. Line ends are plain."""
    found: list[list[str]] = [[] for _ in spans]
    place = start = 0
    for piece, size in _pieces(location):
        text = piece if isinstance(piece, str) else None
        while size and place < len(spans) and (span := spans[place]).start < start + size:
            text = render(piece) if text is None and not isinstance(piece, str) else text or ""
            first, last = (max(0, end - start) * len(text) // size for end in (span.start, span.stop))
            found[place].append(text[first:last])
            if span.stop > start + size:
                break
            place += 1
        if place == len(spans):
            break
        start += size
    return ["".join(parts).encode(errors="replace").decode() for parts in found]  # JSON can spell half a surrogate pair
