"""Finds encodings in a model's other quantized files, so that sharing them costs no scratch space at all."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from ggufmake import files, paths
from ggufmake.errors import UserError
from ggufmake.gguf_file import GgufFile
from ggufmake.llama.build import Build


def _entry(file: GgufFile, name: str) -> str:
    return f"{file.tensors[name].type} {xxhash.xxh3_64_hexdigest(file.data(name).data)}"


def describe(file: GgufFile) -> dict[str, str]:
    """Each tensor's type and checksum, for the manifest."""
    return {name: _entry(file, name) for name in file.tensors}


class Siblings:
    def __init__(self, base: Path, inputs: dict[str, Any], build: Build) -> None:
        self._files: list[tuple[GgufFile, dict[str, str]]] = []
        for folder in (Path(paths.checked(base.name)).parent, base.parent):
            for path in sorted(folder.glob("*.gguf")):
                # One that is damaged, or is just now being renamed, merely has nothing to offer.
                with suppress(OSError, UserError, KeyError, TypeError):
                    if path.name.startswith(f"{base.stem}-"):
                        content = self._manifest(path, base.parent)
                        if content["inputs"] == inputs:
                            self._files.append((GgufFile(path, build.ggml_library()), content["tensors"]))

    @staticmethod
    def _manifest(path: Path, final: Path) -> Any:
        """A file takes its final name a moment before its manifest does, so the waiting one comes first."""
        try:
            return files.read_json(Path(paths.checked(paths.manifest_of(path).name)))
        except FileNotFoundError:
            return files.read_json(paths.manifest_of(final / path.name))

    def offers(self, name: str, kind: str) -> bool:
        return any(entries.get(name, "").startswith(f"{kind} ") for _, entries in self._files)

    def find(self, name: str, kind: str) -> NDArray[np.uint8] | None:
        """The tensor at that type, if a sibling holds it and its checksum is still right."""
        for file, entries in self._files:
            if name in file.tensors and file.tensors[name].type == kind and _entry(file, name) == entries.get(name):
                return file.data(name)
        return None
