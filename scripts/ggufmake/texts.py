"""Reads a text that the user names: a file or a Hub dataset's file, as plain text, JSON lines or Parquet."""

import codecs
import gzip
import io
import json
import re
import tempfile
import zlib
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from ggufmake import files, paths
from ggufmake.errors import UserError

HUB_FILES = (
    re.compile(r"hf://datasets/(?P<dataset>[^/]+/[^/@]+)(?:@(?P<revision>refs/convert/\w+|[^/]+))?/(?P<name>.+)"),
    re.compile(
        r"https://(?:huggingface\.co|hf\.co)/datasets/(?P<dataset>[^/]+/[^/]+)"
        r"/(?:blob|resolve)/(?P<revision>[^/]+)/(?P<name>[^?]+)(?:\?.*)?"
    ),
)
SAMPLED_ROWS = 256
FORMS = "Name a file, or a dataset's file as hf://datasets/OWNER/NAME/PATH."


def _on_hub(location: str) -> re.Match[str] | None:
    return next(filter(None, (pattern.fullmatch(location) for pattern in HUB_FILES)), None)


def is_on_hub(location: str) -> bool:
    return bool(_on_hub(location))


def path_of(location: str) -> Path:
    """For a file on the Hub, where `download` puts it."""
    if _on_hub(location):
        return Path(paths.TEXT.format(digest=files.digest(location)))
    if not Path(location).is_file():
        raise UserError(f"The text {location} is not a file.", FORMS)
    return Path(location)


def download(location: str, output: Path) -> None:
    """Fetch a dataset's file, in a step of its own because a cluster's compute nodes may be offline."""
    from ggufmake import hub

    match = _on_hub(location)
    assert match
    cached = hub.dataset_file(match["dataset"], unquote(match["revision"] or "main"), unquote(match["name"]))
    with tempfile.TemporaryDirectory() as scratch:
        files.link(cached, copy := Path(scratch, output.name))
        copy.replace(output)


def public_name(location: str) -> str:
    """What a report may say of it: a private folder's name stays out."""
    return location.partition("?")[0] if _on_hub(location) else Path(location).name


def read(location: str, limit: int) -> str:
    """At most `limit` characters from its start, with plain line ends."""
    parts, length = [], 0
    try:
        for part in _parts(path_of(location), public_name(location).lower()):
            parts.append(part)
            if (length := length + len(part)) >= limit:
                break
        text = re.sub(r"\r\n?", "\n", "".join(parts))[:limit]
        if "\0" in text:
            raise ValueError("it holds binary data")
    except (ValueError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        remedy = "Use UTF-8 text, or a .jsonl or .parquet file with a `text` column."
        raise UserError(f"{location} cannot be read as text: {error}.", remedy) from None
    return text.encode(errors="replace").decode()  # JSON can spell half of a surrogate pair


def _parts(path: Path, name: str) -> Iterator[str]:
    if name.endswith(".parquet"):
        from pyarrow import parquet

        with parquet.ParquetFile(path) as table:
            yield from _documents(row for batch in table.iter_batches(SAMPLED_ROWS) for row in batch.to_pylist())
        return
    with gzip.open(path) if name.endswith(".gz") else path.open("rb") as stream:
        wide = stream.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        stream.seek(0)
        lines = io.TextIOWrapper(stream, "utf-16" if wide else "utf-8-sig")
        if name.endswith((".jsonl", ".ndjson", ".jsonl.gz", ".json.gz")):
            yield from _documents(json.loads(line) for line in lines if line.strip())
        else:
            yield from iter(lambda: lines.read(1 << 16), "")


def _documents(rows: Iterator[Any]) -> Iterator[str]:
    """The `text` column or, without one, the column that holds the most text in the first rows."""
    records = (row if isinstance(row, dict) else {"text": row} for row in rows)
    first, lengths = list(islice(records, SAMPLED_ROWS)), Counter[str]()
    for record in first:
        lengths.update({key: len(value) for key, value in record.items() if isinstance(value, str)})
    column = "text" if "text" in lengths else max(lengths, key=lengths.__getitem__, default="text")
    for record in chain(first, records):
        if column not in record or not isinstance(text := record[column] or "", str):
            raise ValueError(f"a row has no text in its columns ({', '.join(record)})")
        # WikiText's rows are lines, with their own ends. Other datasets' rows are whole documents.
        yield text if not text or text.endswith("\n") else f"{text}\n\n"
