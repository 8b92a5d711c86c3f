"""A GGUF that is filled in one tensor at a time, and that a killed job takes up again."""

import shutil
from pathlib import Path

import numpy as np

from ggufmake import files
from ggufmake.gguf_file import GgufFile
from ggufmake.recipe.grid import Bytes


class Draft:
    def __init__(self, folder: Path, key: str, base: GgufFile, types: dict[str, str]) -> None:
        """What the folder holds is kept only if it was made under the same `key`."""
        self._folder, self._key, self.path = folder, key, folder / "draft.gguf"
        header, self._layout = base.retyped(types)
        state = files.read_json(folder / "state.json") if (folder / "state.json").exists() else {}
        self.done: list[str] = state["done"] if state.get("key") == key and self.path.exists() else []
        if not self.done:
            self.discard()
            folder.mkdir(parents=True)
            with self.path.open("wb") as file:
                file.write(header)
                file.truncate(max(tensor.offset + tensor.size for tensor in self._layout.values()) + 64)

    def type_of(self, name: str) -> str:
        return self._layout[name].type

    def write(self, name: str, data: Bytes) -> None:
        assert data.size == self._layout[name].size
        with self.path.open("r+b") as file:
            file.seek(self._layout[name].offset)
            file.write(np.ascontiguousarray(data).data)
        self.done.append(name)

    def read(self, name: str) -> Bytes:
        tensor = self._layout[name]
        return np.fromfile(self.path, np.uint8, tensor.size, offset=tensor.offset).reshape(tensor.rows, -1)

    def checkpoint(self) -> None:
        files.flush(self.path)
        files.write_json(self._folder / "state.json", {"key": self._key, "done": self.done})

    def discard(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
