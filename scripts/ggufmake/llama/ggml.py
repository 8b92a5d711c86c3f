"""ggml's own quantizers, called through libggml-base. Every call is thread-safe and releases the GIL."""

import ctypes
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ggufmake.llama import ggml_tables
from ggufmake.llama.build import GGML_LIBRARY, Build


class _GridField(NamedTuple):
    """The number of a block's first grid point has its low byte after the float16 scale, and the rest at `high`."""

    points: int
    width: int
    high: int = 3


GRID_FIELDS = {
    "iq1_s": _GridField(2048, 8, 34),
    "iq2_xxs": _GridField(256, 8),
    "iq2_xs": _GridField(512, 8),
    "iq2_s": _GridField(1024, 8, 66),
    "iq3_xxs": _GridField(256, 4),
    "iq3_s": _GridField(512, 4, 66),
}
GRID_OF = {name: name for name in GRID_FIELDS} | {"iq1_m": "iq1_s"}


def _floats(values: NDArray[np.float32]) -> object:
    return values.ctypes.data_as(ctypes.POINTER(ctypes.c_float))


class Ggml:
    """Types go by ggml's names, such as "q4_K" and "bf16"."""

    def __init__(self, build: Build, encoding_library: Path | None = None) -> None:
        """Another libggml-base may do the quantizing. It gets only arrays and type numbers, which GGUF fixes."""
        self._api = api = build.ggml()
        self._library, self._tables = encoding_library or build.bin("library") / GGML_LIBRARY, build.folder / "tables"
        self._encoder = build.ggml(self._library)
        table = {type_id: api.ggml_get_type_traits(type_id).contents for type_id in range(api.GGML_TYPE_COUNT)}
        self._traits = {type_id: traits for type_id, traits in table.items() if traits.blck_size}  # not retired
        self._names = {type_id: traits.type_name.decode() for type_id, traits in self._traits.items()}
        self._ids = {name: type_id for type_id, name in self._names.items()}
        self._grids: dict[str, NDArray[np.uint8]] = {}

    def type_name(self, type_id: int) -> str:
        if type_id not in self._names:
            raise ValueError(f"ggml has no type number {type_id}")
        return self._names[type_id]

    def type_id(self, name: str) -> int:
        if name not in self._ids:
            raise ValueError(f"ggml has no type named {name!r}")
        return self._ids[name]

    def block_size(self, name: str) -> int:
        return int(self._traits[self.type_id(name)].blck_size)

    def row_bytes(self, name: str, width: int) -> int:
        blocks, spare = divmod(width, self.block_size(name))
        if spare:
            raise ValueError(f"{name} needs a width that divides by {self.block_size(name)}, not {width}")
        return blocks * int(self._traits[self.type_id(name)].type_size)

    def grid(self, name: str) -> NDArray[np.uint8] | None:
        """For IQ1 to IQ3, the levels of each grid point, counted from 0. Decoding a block for each point finds them."""
        name = GRID_OF.get(name, name)
        if name in GRID_FIELDS and name not in self._grids:
            field = GRID_FIELDS[name]
            blocks = np.zeros((field.points, self.row_bytes(name, self.block_size(name))), np.uint8)
            blocks[:, :2] = np.ones(1, np.float16).view(np.uint8)
            blocks[:, field.high], blocks[:, 2] = np.divmod(np.arange(field.points), 256)
            values = self.dequantize(name, blocks)[:, : field.width]
            self._grids[name] = np.searchsorted(sorted({*values.ravel().tolist()}), values).astype(np.uint8)
        return self._grids.get(name)

    def quantize(
        self, name: str, rows: NDArray[np.float32], importance: NDArray[np.float32] | None = None
    ) -> NDArray[np.uint8]:
        """The bytes that llama-quantize would write for `rows`, given one importance per column or none."""
        rows = np.ascontiguousarray(rows, np.float32)
        count, width = rows.shape
        type_id = self.type_id(name)
        if importance is not None:
            importance = np.ascontiguousarray(importance, np.float32)
            if importance.shape != (width,):
                raise ValueError(f"rows of width {width} do not fit importances of shape {importance.shape}")
        elif self._api.ggml_quantize_requires_imatrix(type_id):
            raise ValueError(f"{name} needs an importance matrix")  # ggml would abort the process
        out = np.zeros((count, self.row_bytes(name, width)), np.uint8)
        if name in GRID_OF:
            build_tables = partial(self._encoder.ggml_quantize_init, type_id)
            ggml_tables.prepare(self._library, GRID_OF[name], build_tables, self._tables)
        if out.size:
            weights = None if importance is None else _floats(importance)
            self._encoder.ggml_quantize_chunk(type_id, _floats(rows), out.ctypes.data, 0, count, width, weights)
        return out

    def is_valid(self, name: str, data: NDArray[np.uint8]) -> bool:
        """llama-quantize's own check of all that it reads and writes: no number or scale is NaN or infinite."""
        data = np.ascontiguousarray(data)
        return bool(self._encoder.ggml_validate_row_data(self.type_id(name), data.ctypes.data, data.nbytes))

    def dequantize(
        self, name: str, data: NDArray[np.uint8], out: NDArray[np.float32] | None = None
    ) -> NDArray[np.float32]:
        traits = self._traits[self.type_id(name)]
        data = np.ascontiguousarray(data)
        blocks, spare = divmod(data.shape[1] * data.itemsize, traits.type_size)
        if spare:
            raise ValueError(f"{data.shape[1]} bytes are not a whole number of {name} blocks")
        shape = (len(data), blocks * traits.blck_size)
        if out is None:
            out = np.empty(shape, np.float32)
        elif out.shape != shape or out.dtype != np.float32 or not (out.flags.c_contiguous and out.flags.writeable):
            raise ValueError(f"the output must be a writable, contiguous float32 array of shape {shape}")
        if name == "f32":
            np.copyto(out, data.view(np.float32))
        elif traits.to_float:
            traits.to_float(data.ctypes.data, _floats(out), out.size)
        else:
            raise ValueError(f"ggml cannot turn {name} into floats")
        return out
