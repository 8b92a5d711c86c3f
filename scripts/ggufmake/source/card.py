"""The YAML header of a source's README.md."""

import re
from pathlib import Path
from typing import Any

import yaml

from ggufmake import bounded_yaml
from ggufmake.errors import UserError

# Trainers write the folders of the base model and the data set here. A Hub id has one slash, and starts with a word.
LOCAL_PATH = re.compile(r"(?:~|\.{0,2}/|[A-Za-z]:[\\/]).*|(?!https?://)[^\s/]+/[^\s/]+/\S*")


def _is_path(value: Any) -> bool:
    return isinstance(value, str) and bool(LOCAL_PATH.fullmatch(value))


def _without_paths(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_paths(item) for key, item in value.items() if not _is_path(item)}
    return [_without_paths(item) for item in value if not _is_path(item)] if isinstance(value, list) else value


def header(readme: Path) -> dict[str, Any]:
    """Without local paths, since it enters files that get published. A broken header is no reason to stop."""
    found = re.match(r"---\n(.*?)\n---", readme.read_text(encoding="utf-8-sig", errors="replace"), re.DOTALL)
    try:
        content = yaml.load(found[1], bounded_yaml.Loader) if found else None
    except bounded_yaml.TooLargeError as error:
        raise UserError(
            f"The header of {readme} is too large: {error.problem}.", "Shorten it, in a copy of the source."
        ) from None
    except yaml.YAMLError, ValueError, RecursionError:
        content = None
    return _without_paths(content) if isinstance(content, dict) else {}
