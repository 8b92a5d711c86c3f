"""Fingerprints for rule params. Snakemake sees no change in an imported module, or inside a source folder."""

import hashlib
import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from ggufmake import paths

# These decide no result, so an edit to them makes nothing stale.
PLUMBING = {"console", "errors", "files", "paths"}
IMPORT = re.compile(r"^ *from (ggufmake[\w.]*|\.[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)


def fingerprint(influences: dict[str, str]) -> str:
    return "".join(f"[{name}: {digest[:10]}]" for name, digest in influences.items())


def changed(old: Iterable[str], new: Iterable[str]) -> list[str]:
    """The influences that differ between two sets of a job's params."""
    before, now = (dict(re.findall(r"\[([\w .'\\]+): ([0-9a-f]{10})\]", "".join(params))) for params in (old, new))
    return [name for name, digest in now.items() if before.get(name, digest) != digest]


def _file(module: Path) -> Path | None:
    return next((path for path in (module.with_suffix(".py"), module / "__init__.py") if path.is_file()), None)


@cache
def _imports(file: Path) -> list[Path]:
    found = []
    for origin, names in IMPORT.findall(file.read_text(encoding="utf-8")):
        dots = len(origin) - len(origin.lstrip("."))
        root = file.parents[dots - 1] if dots else paths.PACKAGE.parent
        package = root.joinpath(*origin.lstrip(".").split("."))
        found += [_file(package / name) or _file(package) for name in re.findall(r"\w+", names)]
    return [path for path in found if path and path.stem not in PLUMBING]


@cache
def code(stage: str) -> str:
    """A digest of the contents of a stage's module and of all that it imports from this package."""
    start = _file(paths.PACKAGE.joinpath(*stage.split(".")))
    assert start, stage
    seen, queue = {start}, [start]
    while queue:
        new = set(_imports(queue.pop())) - seen
        seen |= new
        queue += new
    if paths.PACKAGE / "llama" / "build.py" in seen:
        seen.add(paths.PACKAGE / "llama" / "lean.cmake")
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(seen))).hexdigest()[:16]
