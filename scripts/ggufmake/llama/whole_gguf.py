"""Anyone's GGUF as one thing, whether or not it is split, and the writing of a copy."""

import struct
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from ggufmake import console, paths
from ggufmake.errors import UserError
from ggufmake.llama import gguf_metadata
from ggufmake.llama.build import Build
from ggufmake.llama.ggml import Ggml
from ggufmake.llama.gguf_file import GgufFile, TensorEntry
from ggufmake.llama.gguf_metadata import REPLACE, Field

ALIGNMENT = 32
OF_THE_CONTAINER = ("split.", "general.alignment")
PADDING_KEY = "ggufmake.padding"


class WholeGguf:
    """`path` may be any one of the parts. `self.path` is the first, which is what llama.cpp takes."""

    def __init__(self, path: Path, build: Build) -> None:
        stored = gguf_metadata.read(path)
        self.parts = paths.parts_of(path) if "split.count" in stored else [path]
        for part in self.parts:
            if not part.exists():
                raise UserError(f"{path} is one part of a split file, and {part.name} is missing.", "Fetch every part.")
        stored, *_ = (stored if part == path else gguf_metadata.read(part) for part in self.parts)
        if (count := stored.get("split.count")) and count.value not in (0, len(self.parts)):
            remedy = "Give the parts their own names, such as NAME-00001-of-00003.gguf, in one folder."
            raise UserError(f"{path} is one of {str(count.value)[:20]} parts, which its name does not say.", remedy)
        self.path, self.size = self.parts[0], sum(part.stat().st_size for part in self.parts)
        self.fields = {key: field for key, field in stored.items() if not key.startswith(OF_THE_CONTAINER)}
        self._ggml, files = Ggml(build), [GgufFile(part, build) for part in self.parts]
        self._file_of = {name: file for file in files for name in file.tensors}
        self.tensors = {name: file.tensors[name] for name, file in self._file_of.items()}
        if len(self.tensors) != sum(len(file.tensors) for file in files):
            raise UserError(f"Two parts of {self.path} hold the same tensor.", REPLACE)
        if empty := [name for name, tensor in self.tensors.items() if not tensor.size]:
            raise UserError(f"{self.path} is damaged: its tensor {empty[0]} is empty.", REPLACE)

    def value(self, key: str) -> Any:
        return self.fields[key].value if key in self.fields else None

    def data(self, name: str) -> NDArray[np.uint8]:
        return self._file_of[name].data(name)

    def release(self, name: str) -> None:
        self._file_of[name].release(name)

    @property
    def main_type(self) -> str:
        """The type that most of the weights have."""
        weights: Counter[str] = Counter()
        for tensor in self.tensors.values():
            weights[tensor.type] += tensor.weights
        return max(weights, key=weights.__getitem__, default="none")

    @property
    def is_quantized(self) -> bool:
        return any(self._ggml.block_size(tensor.type) > 1 for tensor in self.tensors.values())

    @property
    def bits_per_weight(self) -> float:
        tensors = self.tensors.values()
        return 8 * sum(tensor.size for tensor in tensors) / max(1, sum(tensor.weights for tensor in tensors))

    def require_model(self) -> None:
        kind = self.value("general.type") or "model"
        if kind != "model" or not self.tensors or not isinstance(self.value("general.architecture"), str):
            found = "no model's weights" if kind == "model" else f"a file of the type {str(kind)[:40]}"
            raise UserError(f"{self.path} holds {found}.", "Name the GGUF of a whole model.")

    def copy(self, target: Path, fields: Mapping[str, Field], vectors: Mapping[str, bytes | None] = {}) -> None:
        """One file with this metadata. `vectors` are float32 tensors to add, to replace or, with None, to leave out."""
        kept = [tensor for name, tensor in self.tensors.items() if name not in vectors]
        added = {name: data for name, data in vectors.items() if data}
        progress = console.Progress(f"Copying {self.path.name}", self.size)
        with target.open("wb") as file:
            file.write(header(self._ggml, fields, [*kept, *(vector_entry(*each) for each in added.items())]))
            for tensor in kept:
                append(file, self.data(tensor.name))
                self.release(tensor.name)
                progress.add(tensor.size)
            for data in added.values():
                append(file, data)


def vector_entry(name: str, data: bytes) -> TensorEntry:
    return TensorEntry(name, "f32", (len(data) // 4,), 0, len(data))


def append(file: IO[bytes], data: Any) -> None:
    file.write(data)
    file.write(bytes(-file.tell() % ALIGNMENT))


def header(ggml: Ggml, fields: Mapping[str, Field], tensors: Iterable[TensorEntry], size: int | None = None) -> bytes:
    """For tensors that are appended in this order. A further key pads it to `size`, if that is given."""
    table, offset = [], 0
    for tensor in tensors:
        numbers = (len(tensor.shape), *tensor.shape, ggml.type_id(tensor.type), offset)
        table.append(gguf_metadata.encode_string(tensor.name) + struct.pack(f"<I{len(tensor.shape)}QIQ", *numbers))
        offset += tensor.size + -tensor.size % ALIGNMENT

    def encoded(further: Mapping[str, Field]) -> bytes:
        return gguf_metadata.encode({**fields, **further}, len(table)) + b"".join(table)

    if size:
        return encoded({PADDING_KEY: Field.of(" " * (size - len(encoded({PADDING_KEY: Field.of("")}))))})
    return (whole := encoded({})) + bytes(-len(whole) % ALIGNMENT)
