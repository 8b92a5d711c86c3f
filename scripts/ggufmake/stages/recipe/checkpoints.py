"""Work in progress, which a killed job takes up again."""

import io
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ggufmake import files
from ggufmake.llama.gguf_file import GgufFile
from ggufmake.stages.recipe.grid import Bytes


class Checkpoints:
    """A folder of named values."""

    def __init__(self, root: Path, key: str) -> None:
        """What `root` holds is kept only if it was made under the same `key`."""
        self._root, self.folder = root, root / key
        if not self.folder.exists():
            self.clear()
            self.folder.mkdir(parents=True)

    def has(self, name: str) -> bool:
        return (self.folder / name).exists()

    def save(self, name: str, value: object) -> None:
        torch.save(value, content := io.BytesIO())
        files.write_bytes(self.folder / name, content.getvalue())

    def load(self, name: str) -> Any:
        return torch.load(self.folder / name, weights_only=True)

    def clear(self) -> None:
        shutil.rmtree(self._root, ignore_errors=True)


class Draft:
    """A GGUF that is filled in one tensor at a time."""

    def __init__(self, checkpoints: Checkpoints, base: GgufFile, types: dict[str, str]) -> None:
        self._checkpoints, self.path = checkpoints, checkpoints.folder / "draft.gguf"
        if not self.path.exists():  # or a new file's zeros would pass for rounded tensors
            (checkpoints.folder / "done").unlink(missing_ok=True)
        self.done: list[str] = checkpoints.load("done") if checkpoints.has("done") else []
        self._layout = base.lay_out(self.path, types)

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
        self._checkpoints.save("done", self.done)
