"""Finds encodings in a model's other quantized files, so that sharing them costs no scratch space at all."""

import glob
import json
from contextlib import suppress
from pathlib import Path
from typing import TypedDict

import numpy as np
import xxhash
from numpy.typing import NDArray

from ggufmake import files, paths
from ggufmake.errors import UserError
from ggufmake.llama.build import Build
from ggufmake.llama.gguf_file import GgufFile
from ggufmake.manifest import Inputs
from ggufmake.stages.quantize.orders import Order

# Where a file may lie before it has its final name, in the order that it moves, so that none slips past.
ON_THE_WAY = (str(paths.SCRATCH), f"{paths.SCRATCH}/*/*", f"{paths.CHECKED}/*")


class Written(TypedDict):
    """The note beside a file that is written, and not yet checked. Its manifest will have the same two first keys."""

    inputs: Inputs
    tensors: dict[str, str]
    order: str
    sha256: str
    types: dict[str, str]
    fallbacks: dict[str, str]
    work: dict[str, int]


def entry(kind: str, checksum: str) -> str:
    return f"{kind} {checksum}"


def _entry(file: GgufFile, name: str) -> str:
    return entry(file.tensors[name].type, xxhash.xxh3_64_hexdigest(file.data(name).data))


def entries(file: GgufFile) -> dict[str, str]:
    """Each tensor's type and checksum."""
    tensors = {name: _entry(file, name) for name in file.tensors}
    file.release()
    return tensors


def offer(path: Path, written: Written) -> None:
    """Lets other jobs use a file that is still in scratch space."""
    # Not flushed, which would wait for the large file's turn at the disk. A reader skips one that is half written.
    paths.manifest_of(path).write_text(json.dumps(written))


def collect(order: Order, inputs: Inputs, path: Path) -> Written | None:
    """Moves the file to `path`, if another job has already made it."""
    order.withdraw()
    note = paths.manifest_of(order.ready)
    try:
        written: Written = files.read_json(note)
        if (written["order"], written["inputs"]) != (order.digest, inputs):
            return None
        order.ready.replace(path)
        return written
    except FileNotFoundError, UserError:
        return None
    finally:
        order.ready.unlink(missing_ok=True)
        note.unlink(missing_ok=True)


class Siblings:
    def __init__(self, base: Path, inputs: Inputs, build: Build) -> None:
        self._files: list[tuple[GgufFile, dict[str, str]]] = []
        for place in (*ON_THE_WAY, glob.escape(str(base.parent))):
            for path in glob.glob(f"{place}/{glob.escape(base.stem)}-*.gguf"):
                self._consider(Path(path), inputs, build)  # once open, it may move or go

    def _consider(self, path: Path, inputs: Inputs, build: Build) -> None:
        """A file moves a moment before its manifest does. One that is damaged merely has nothing to offer."""
        name = glob.escape(paths.manifest_of(path).name)
        offered = [Path(found) for place in ON_THE_WAY for found in glob.glob(f"{place}/{name}")]
        for record in (*offered, paths.manifest_of(path)):
            with suppress(OSError, UserError, KeyError, TypeError):
                if (content := files.read_json(record))["inputs"] == inputs:
                    self._files.append((GgufFile(path, build), content["tensors"]))
                    return

    def release(self, name: str) -> None:
        for file, _ in self._files:
            if name in file.tensors:
                file.release(name)

    def offers(self, name: str, kind: str) -> bool:
        return any(held.get(name, "").startswith(f"{kind} ") for _, held in self._files)

    def find(self, name: str, kind: str) -> NDArray[np.uint8] | None:
        """The tensor at that type, if a sibling holds it and its checksum is still right."""
        for file, held in self._files:
            if name in file.tensors and file.tensors[name].type == kind and _entry(file, name) == held.get(name):
                return file.data(name)
        return None
