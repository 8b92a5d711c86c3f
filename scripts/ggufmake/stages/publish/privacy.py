"""Keeps the names of this machine's folders out of what is published."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ggufmake import paths
from ggufmake.errors import UserError

FOLDERS = re.compile(r"(?<![\w/<.:~])~?/(?:[^\s/'\";:,]+/)+(?=[^\s/])")
# What these hold decides the bytes, and is the model's text rather than a path.
VERBATIM = ("chat_template", "stop_tokens", "also_stops_at")


def public(value: Any) -> Any:
    """A manifest in which each folder or file of this machine is only its base name."""
    if isinstance(value, str):
        return FOLDERS.sub("", value)
    if isinstance(value, list):
        return [public(item) for item in value]
    if not isinstance(value, dict):
        return value
    if "cmake_options" in value and (tree := value["source"]).startswith(("/", "file:")):
        value = value | {"source": Path(tree).name}
    elif value.get("commit", "") is None:
        value = value | {"source": Path(os.path.abspath(value["source"])).name}
    return {
        key: item if key in VERBATIM and not isinstance(item, dict) else public(item) for key, item in value.items()
    }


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
                    "Remove it from the model's entry or `card_text`, or from the source's README.md or chat template.",
                )
