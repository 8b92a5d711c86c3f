"""Splits a file that is too large to ship whole, and proves the parts."""

import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np

from ggufmake import console, digests, files, paths
from ggufmake.errors import UserError
from ggufmake.llama import splitter
from ggufmake.llama.build import Build
from ggufmake.llama.gguf_file import GgufFile
from ggufmake.llama.runtime import Model
from ggufmake.manifest import Part


def _unchanged(manifest: Path, sha256: str, limit: int) -> list[Part]:
    """The last publish folder's parts, if they are still right: a new model card is no reason to split again."""
    with suppress(OSError, KeyError, UserError):
        old = files.read_json(manifest)
        if (old["sha256"], old["split_size"]) == (sha256, limit) and all(
            digests.of(manifest.with_name(part["file"])) == part["sha256"] for part in old["parts"]
        ):
            return list(old["parts"])
    return []


def check(build: Build, whole: GgufFile, parts: list[Path], limit: int) -> None:
    remedy = "Run the command again. If it fails the same way, set another `split_size` and report the fault."
    holders: dict[str, GgufFile] = {}
    for path in parts:
        if path.stat().st_size > limit:
            raise UserError(f"{path.name} is larger than {console.size(limit)}.", remedy)
        part = GgufFile(path, build)
        holders |= dict.fromkeys(part.tensors, part)
    for name, tensor in whole.tensors.items():
        if name not in holders or not all(
            np.array_equal(whole.data(name)[rows], holders[name].data(name)[rows]) for rows in tensor.slabs()
        ):
            raise UserError(f"The parts of {whole.path.name} do not hold its {name}.", remedy)
    with Model(build, parts[0]):
        print(f"llama.cpp loads the {len(parts)} parts of {whole.path.name}.")


def place(build: Build, gguf: Path, sha256: str, limit: int, previous: Path, folder: Path) -> list[Part]:
    """Puts the parts in the folder, and returns their entries for the manifest.

    `previous` is where the whole file would lie in the last publish folder. The parts are named after it.
    """
    if entries := _unchanged(paths.manifest_of(previous), sha256, limit):
        for entry in entries:
            digests.link(previous.with_name(entry["file"]), folder / entry["file"])
        return entries
    whole = GgufFile(gguf, build)
    with tempfile.TemporaryDirectory() as scratch:
        parts = splitter.split(build, whole, limit, Path(scratch))
        check(build, whole, parts, limit)
        parts = [part.replace(folder / (previous.stem + part.name.removeprefix(gguf.stem))) for part in parts]
    return [{"file": part.name, "size": part.stat().st_size, "sha256": digests.of(part)} for part in parts]
