"""Finds encodings in a model's other quantized files, so that sharing them costs no scratch space at all."""

import glob
import json
from contextlib import suppress
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from ggufmake import files, paths
from ggufmake.errors import UserError
from ggufmake.llama.build import Build
from ggufmake.llama.gguf_file import GgufFile
from ggufmake.manifest import Inputs

STAGED = "staged.gguf"
IN_SCRATCH = f"{paths.SCRATCH}/*/*"


def _entry(file: GgufFile, name: str) -> str:
    return f"{file.tensors[name].type} {xxhash.xxh3_64_hexdigest(file.data(name).data)}"


def entries(file: GgufFile) -> dict[str, str]:
    """Each tensor's type and checksum."""
    tensors = {name: _entry(file, name) for name in file.tensors}
    file.release()
    return tensors


def offer(file: GgufFile, inputs: Inputs) -> dict[str, str]:
    """Lets other jobs reuse a file that is still in scratch space. Returns its entries."""
    tensors = entries(file)
    # Not flushed, which would wait for the large file's turn at the disk. A reader skips one that is half written.
    paths.manifest_of(file.path).write_text(json.dumps({"inputs": inputs, "tensors": tensors}))
    return tensors


class Siblings:
    def __init__(self, base: Path, inputs: Inputs, build: Build) -> None:
        self._files: list[tuple[GgufFile, dict[str, str]]] = []
        # In the order that a file moves, so that none slips past. Once open, it may move or go.
        siblings = f"{glob.escape(base.stem)}-*.gguf"
        for pattern in (f"{IN_SCRATCH}/{STAGED}", f"{IN_SCRATCH}/{siblings}", f"{paths.CHECKED}/*/{siblings}"):
            for path in glob.glob(pattern):
                self._consider(Path(path), inputs, build)
        for file in base.parent.glob(siblings):
            self._consider(file, inputs, build)

    def _consider(self, path: Path, inputs: Inputs, build: Build) -> None:
        """A file moves a moment before its manifest does. One that is damaged merely has nothing to offer."""
        name = glob.escape(paths.manifest_of(path).name)
        places = () if path.name == STAGED else (IN_SCRATCH, f"{paths.CHECKED}/*")
        offered = [Path(found) for place in places for found in glob.glob(f"{place}/{name}")]
        for record in (*offered, paths.manifest_of(path)):
            with suppress(OSError, UserError, KeyError, TypeError):
                if (content := files.read_json(record))["inputs"] == inputs:
                    self._files.append((GgufFile(path, build), content["tensors"]))
                    return

    def offers(self, name: str, kind: str) -> bool:
        return any(held.get(name, "").startswith(f"{kind} ") for _, held in self._files)

    def find(self, name: str, kind: str) -> NDArray[np.uint8] | None:
        """The tensor at that type, if a sibling holds it and its checksum is still right."""
        for file, held in self._files:
            if name in file.tensors and file.tensors[name].type == kind and _entry(file, name) == held.get(name):
                return file.data(name)
        return None
