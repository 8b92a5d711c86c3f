"""A GGUF's tensors, read through ggml's own parser, which takes milliseconds where gguf-py takes seconds."""

import ctypes
import math
import mmap
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ggufmake.errors import UserError
from ggufmake.llama.build import Build
from ggufmake.llama.ggml import Ggml
from ggufmake.llama.gguf_metadata import REPLACE

SLAB_WEIGHTS = 1 << 20
EMBEDDING, OUTPUT = "token_embd.weight", "output.weight"
ROPE_FACTORS, LONG_ROPE, SHORT_ROPE = "rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight"
FLOAT_TYPES = ("f32", "f16", "bf16")


@dataclass(frozen=True)
class TensorEntry:
    name: str
    type: str
    shape: tuple[int, ...]  # in ggml's order: the width first
    offset: int
    size: int

    @property
    def weights(self) -> int:
        return math.prod(self.shape)

    @property
    def rows(self) -> int:
        return self.weights // self.shape[0]

    def slabs(self, weights: int = SLAB_WEIGHTS) -> Iterator[slice]:
        """Runs of rows that suit one thread, and that never cross from one expert into the next."""
        step, per_expert = max(1, weights // self.shape[0]), self.shape[1] if len(self.shape) > 1 else 1
        for first in range(0, self.rows, per_expert):
            for start in range(first, first + per_expert, step):
                yield slice(start, min(start + step, first + per_expert))


class GgufFile:
    def __init__(self, path: Path, build: Build) -> None:
        self.path, self._parser, self._ggml = path, build.ggml(), Ggml(build)
        with self._parsed() as context, path.open("rb") as file:
            self.tensors = self._tensors(context, self._parser.gguf_get_data_offset(context))
            self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._bytes = np.frombuffer(self._map, np.uint8)
        if any(tensor.offset + tensor.size > len(self._bytes) for tensor in self.tensors.values()):
            raise UserError(f"{path} is cut short.", REPLACE)

    @contextmanager
    def _parsed(self) -> Iterator[int]:
        context = self._parser.gguf_init_from_file(os.fsencode(self.path), self._parser.gguf_init_params(no_alloc=True))
        if not context:
            raise UserError(f"{self.path} is not a GGUF file, or is damaged.", REPLACE)
        try:
            yield context
        finally:
            self._parser.gguf_free(context)

    def _tensors(self, context: int, start: int) -> dict[str, TensorEntry]:
        parser, tensors = self._parser, {}
        for index in range(parser.gguf_get_n_tensors(context)):
            name = parser.gguf_get_tensor_name(context, index).decode(errors="replace")
            shape = parser.gguf_get_tensor_ne(context, index)[:4]
            while len(shape) > 1 and shape[-1] == 1:
                shape.pop()
            kind = self._ggml.type_name(parser.gguf_get_tensor_type(context, index))
            offset = start + parser.gguf_get_tensor_offset(context, index)
            tensors[name] = TensorEntry(name, kind, tuple(shape), offset, parser.gguf_get_tensor_size(context, index))
        return tensors

    def release(self, name: str | None = None) -> None:
        """Unmaps the pages of one tensor or of all, which schedulers would count as our memory. They stay readable."""
        start, size = (self.tensors[name].offset, self.tensors[name].size) if name else (0, len(self._bytes))
        self._map.madvise(mmap.MADV_DONTNEED, start - start % mmap.PAGESIZE, size)

    def data(self, name: str) -> NDArray[np.uint8]:
        """A tensor's bytes, one row of weights to a row, mapped from the file."""
        tensor = self.tensors[name]
        return self._bytes[tensor.offset : tensor.offset + tensor.size].reshape(tensor.rows, -1)

    def retyped(self, types: Mapping[str, str]) -> tuple[bytes, dict[str, TensorEntry]]:
        """The header and layout of this same file with some tensors at other types."""
        with self._parsed() as context:
            for name, kind in types.items():
                self._parser.gguf_set_tensor_type(context, name.encode(), self._ggml.type_id(kind))
            header = ctypes.create_string_buffer(self._parser.gguf_get_meta_size(context))
            self._parser.gguf_get_meta_data(context, header)
            return header.raw, self._tensors(context, len(header))

    def lay_out(self, path: Path, types: Mapping[str, str]) -> dict[str, TensorEntry]:
        """Gives a file that header, and room for its tensors. Any that it already holds are kept."""
        header, layout = self.retyped(types)
        path.touch()
        with path.open("r+b") as file:
            file.write(header)
            file.truncate(max(tensor.offset + tensor.size for tensor in layout.values()) + 64)
        return layout
