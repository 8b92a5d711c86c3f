"""The values that a block of a ggml type can hold once its scales are fixed, and the bits that choose among them.

No layout is written down here. Flipping each bit of a block, and asking ggml what changed, finds it.
"""

from collections import defaultdict
from functools import cache

import numpy as np
from numpy.typing import NDArray

from ggufmake import encoders
from ggufmake.ggml import Ggml

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]
EVEN = 1e-3


def encode(ggml: Ggml, kind: str, rows: Floats, importance: Floats) -> Bytes:
    """Each weight rounded on its own, as llama-quantize would with this imatrix."""
    out = np.empty((len(rows), ggml.row_bytes(kind, rows.shape[1])), np.uint8)
    rows, importance = np.ascontiguousarray(rows), importance / importance.mean()
    if kind in encoders.TYPES and encoders.encode(kind, "f32", rows.view(np.uint8), importance, out):
        return out
    return ggml.quantize(kind, rows, importance)


class Grid:
    """`marks` are the places of the levels, from 0 to 1, between a weight's first level and its last."""

    def __init__(self, ggml: Ggml, kind: str) -> None:
        self._ggml, self._kind, self.block_size = ggml, kind, ggml.block_size(kind)
        block = ggml.quantize(kind, np.random.default_rng(0).standard_normal((1, self.block_size), np.float32))
        self._block_bytes = block.size
        flips = np.packbits(np.eye(8 * block.size, dtype=np.uint8), axis=1, bitorder="little")
        with np.errstate(invalid="ignore"):
            changes = np.abs(ggml.dequantize(kind, block ^ flips) - ggml.dequantize(kind, block))
        own = np.flatnonzero((changes != 0).sum(axis=1) == 1)  # a scale's bit changes many weights
        owners, sizes = changes[own].argmax(axis=1), changes[own].max(axis=1)
        places = own[np.lexsort((sizes, owners))].reshape(self.block_size, -1)

        moves = defaultdict(list)
        for (weight, bit), place in np.ndenumerate(places):
            moves[bit, int(place % 8)].append((weight, place // 8))
        self._moves = {shifts: np.array(pairs).T for shifts, pairs in moves.items()}
        self._mask = np.bitwise_or.reduce(flips[own])
        count = 1 << places.shape[1]
        self._codes = np.arange(count).astype(np.uint8)
        every = self.pack(block.repeat(count, axis=0), self._codes[None].repeat(self.block_size, axis=0))
        values = ggml.dequantize(kind, every)[:, 0]
        # ggml's own q8_0 never holds -128, and its x86 kernels would get the sign of a product wrong.
        self._codes = self._codes[np.argsort(values * np.sign(values[1] - values[0]))][kind == "q8_0" :]
        values = values[self._codes]
        self.marks: Floats = (values - values[0]) / (values[-1] - values[0])
        self.is_even = bool(np.allclose(self.marks, np.linspace(0, 1, len(values)), atol=EVEN))
        ends = np.array([[0, len(values) - 1]], np.uint8).repeat(self.block_size, axis=0)
        self._ends = self.pack(np.zeros((2, block.size), np.uint8), ends)

    def bounds(self, data: Bytes) -> tuple[Floats, Floats]:
        """Each weight's first and last level. A negative scale makes the first the higher."""
        scales = data.reshape(-1, self._block_bytes) & ~self._mask
        first, last = (self._ggml.dequantize(self._kind, (scales | end).reshape(data.shape)) for end in self._ends)
        return first, last

    def pack(self, data: Bytes, levels: Bytes) -> Bytes:
        """The same scales with other levels. `levels` has one row for each column of weights."""
        rows, blocks = len(data), len(levels) // self.block_size
        codes = self._codes[levels].reshape(blocks, self.block_size, rows)
        out = np.zeros((blocks, self._block_bytes, rows), np.uint8)
        for (bit, shift), (weights, places) in self._moves.items():
            out[:, places] |= (codes[:, weights] >> bit & 1) << shift
        return (data.reshape(rows, blocks, -1) & ~self._mask | out.transpose(2, 0, 1)).reshape(rows, -1)


@cache
def of(ggml: Ggml, kind: str) -> Grid | None:
    """None for a type whose weights are not chosen one by one."""
    return Grid(ggml, kind) if kind in encoders.TYPES else None
