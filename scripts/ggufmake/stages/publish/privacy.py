"""Keeps the names of this machine's folders out of what is published."""

import os
import re
import struct
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ggufmake import paths
from ggufmake.errors import UserError

FOLDERS = re.compile(r"(?<![\w/<.:~])~?/(?:[^\s/'\";:,]+/)+(?=[^\s/])")
# What these hold decides the bytes, and is the model's text rather than a path.
VERBATIM = ("chat_template", "stop_tokens", "also_stops_at")
DATASETS_KEY = b"imatrix.datasets"


def public(value: Any) -> Any:
    """A manifest in which each folder or file of this machine is only its base name."""
    if isinstance(value, str):
        return FOLDERS.sub("", value)
    if isinstance(value, list):
        return [public(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value.get("commit", "") is None:
        value = value | {"source": Path(os.path.abspath(value["source"])).name}
    return {
        key: item if key in VERBATIM and not isinstance(item, dict) else public(item) for key, item in value.items()
    }


def _dataset_names(imatrix: bytes) -> Iterable[slice]:
    if imatrix[:4] != b"GGUF":  # the older format ends with one name, after its length
        lengths = range(1, min(4096, len(imatrix) - 4))
        return [slice(-n, None) for n in lengths if imatrix[-n - 4 : -n] == struct.pack("<i", n)][:1]
    names, place = [], imatrix.index(DATASETS_KEY) + len(DATASETS_KEY) + 16
    for _ in range(struct.unpack_from("<Q", imatrix, place - 8)[0]):
        start = place + 8
        place = start + struct.unpack_from("<Q", imatrix, place)[0]
        names.append(slice(start, place))
    return names


def public_imatrix(imatrix: bytes) -> bytes:
    """llama-imatrix stores the path of its text, and llama-quantize uses only the base name.

    Slashes take the place of the folders, so no offset moves and the quantized bytes stay the same.
    """
    result = bytearray(imatrix)
    for name in _dataset_names(imatrix):
        result[name] = imatrix[name].rpartition(b"/")[2].rjust(len(imatrix[name]), b"/")
    return bytes(result)


def refuse_leaks(contents: dict[str, bytes], sources: Iterable[str]) -> None:
    """The last guard. A folder at the top level, such as /data, is too like ordinary text to look for."""
    places = [Path.cwd(), Path.home(), paths.cache(), paths.ROOT, *map(Path, sources)]
    spellings = {path for place in places for path in (Path(os.path.abspath(place)), place.resolve())}
    for folder in sorted(path for path in spellings if len(path.parts) > 2):
        pattern = re.compile(re.escape(os.fsencode(folder)) + rb"(?![\w-])", re.IGNORECASE)
        for name, content in contents.items():
            if pattern.search(content):
                raise UserError(
                    f"{name} would publish the private path {folder}.",
                    "Remove it from the model's config entry, or from the source's README.md or chat template.",
                )
