"""Gets a tensor's bytes at its planned type: from our encoders, from a sibling file, or as they already are."""

import zlib
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ggufmake import console, encoders
from ggufmake.encoders.formats import SOURCES
from ggufmake.llama.build import Build
from ggufmake.llama.ggml import Ggml
from ggufmake.llama.gguf_file import EMBEDDING, OUTPUT, GgufFile, TensorEntry
from ggufmake.llama.imatrix_file import Importances
from ggufmake.llama.quantizer import MAY_NEED_IMATRIX
from ggufmake.stages.quantize import certification
from ggufmake.stages.quantize.sharing import Siblings

ENCODED, REUSED, COPIED = "encoded", "reused", "copied"
SAMPLED_ROWS = 2

Bytes = NDArray[np.uint8]
# Given some rows and room for their bytes, it returns them, or None if they cannot be trusted. Any thread may call it.
Rows = Callable[[slice, Bytes], Bytes | None]


class Supply:
    def __init__(self, source: GgufFile, build: Build, library: Path, imatrix: Importances, siblings: Siblings) -> None:
        self.source, self.ggml, self._imatrix, self._siblings = source, Ggml(build, library), imatrix, siblings
        self._is_certified = cache(partial(certification.is_certified, build, library))
        self._distrusted: set[str] = set()
        self._is_damaged = False

    def _fits_imatrix(self, tensor: TensorEntry, kind: str) -> bool:
        """False wherever llama-quantize might refuse the imatrix, so that it still gets the chance to."""
        entry = self._imatrix.get(tensor.name)
        if entry is None:
            return not (self._imatrix and kind in MAY_NEED_IMATRIX) or tensor.name in (EMBEDDING, OUTPUT)
        return entry.size == tensor.weights // tensor.shape[1]

    def _can_encode(self, tensor: TensorEntry, kind: str) -> bool:
        return tensor.type in SOURCES and kind in encoders.TYPES and self._is_certified(kind)

    def offered(self, types: dict[str, str]) -> dict[str, str]:
        """Those of the tensors that change their type which we can supply."""
        changed = ((self.source.tensors[name], kind) for name, kind in types.items())
        return {
            tensor.name: kind
            for tensor, kind in changed
            if kind != tensor.type and kind not in self._distrusted and not self._is_damaged
            if self._fits_imatrix(tensor, kind)
            if self._siblings.offers(tensor.name, kind) or self._can_encode(tensor, kind)
        }

    def open(self, tensor: TensorEntry, kind: str) -> tuple[str, Rows]:
        """How this tensor is got, and the means to get its rows."""
        if kind == tensor.type:
            return COPIED, partial(self._copy, tensor)
        if (data := self._siblings.find(tensor.name, kind)) is not None:
            return REUSED, lambda rows, _: data[rows]
        if self._can_encode(tensor, kind):
            return ENCODED, partial(self._encode, tensor, kind, self.ggml.grid(kind))
        self._distrusted.add(kind)  # the sibling that offered it is damaged
        return REUSED, lambda *_: None

    def release(self, tensor: TensorEntry) -> None:
        self.source.release(tensor.name)
        self._siblings.release(tensor.name)

    def _copy(self, tensor: TensorEntry, rows: slice, _: Bytes) -> Bytes | None:
        if self.ggml.is_valid(tensor.type, data := self.source.data(tensor.name)[rows]):
            return data
        self._is_damaged = True  # llama-quantize will say how
        return None

    def _encode(self, tensor: TensorEntry, kind: str, grid: Bytes | None, rows: slice, room: Bytes) -> Bytes | None:
        (width, per_expert), data = tensor.shape[:2], self.source.data(tensor.name)
        entry, row_bytes = self._imatrix.get(tensor.name), self.ggml.row_bytes(kind, width)
        out = room[: (rows.stop - rows.start) * row_bytes].reshape(-1, row_bytes)
        seed = zlib.crc32(tensor.name.encode())
        sampled = {(seed + number * tensor.rows // SAMPLED_ROWS) % tensor.rows for number in range(SAMPLED_ROWS)}
        for expert in range(rows.start // per_expert, -(-rows.stop // per_expert)):
            start, stop = max(rows.start, expert * per_expert), min(rows.stop, (expert + 1) * per_expert)
            importance = None if entry is None else entry.reshape(-1, width)[expert]
            own = out[start - rows.start : stop - rows.start]
            if not encoders.encode(kind, tensor.type, data[start:stop], importance, own, grid):
                return self._distrust(kind, f"cannot take the numbers of {tensor.name}")
            for row in (row for row in sampled if start <= row < stop):
                original = self.ggml.dequantize(tensor.type, data[row : row + 1])
                if not np.array_equal(self.ggml.quantize(kind, original, importance)[0], own[row - start]):
                    return self._distrust(kind, f"differs from ggml on {tensor.name}")
        return out if self.ggml.is_valid(kind, out) else self._distrust(kind, f"overflows on {tensor.name}")

    def _distrust(self, kind: str, reason: str) -> Bytes | None:
        """Once is enough for the whole type."""
        if kind not in self._distrusted:
            self._distrusted.add(kind)
            console.say(f"The fast {kind} encoder {reason}, so ggml encodes that type.")
        return None
