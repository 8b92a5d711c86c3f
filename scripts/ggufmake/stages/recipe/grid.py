"""Turns levels, steps and offsets into the bytes of a ggml type.

No layout is written down here. Flipping each bit of a block, and asking ggml what changed, finds it.
"""

from collections import defaultdict
from functools import cache

import numpy as np
from numpy.typing import NDArray

from ggufmake import encoders
from ggufmake.encoders import Floats
from ggufmake.encoders.formats import LATTICES
from ggufmake.llama.ggml import Ggml

Bytes = NDArray[np.uint8]
CANDIDATES = ("q2_K", "q3_K", "q4_K", "q5_K", "q6_K", "iq4_xs", "iq4_nl", "q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "f16")


def candidates(ggml: Ggml, width: int) -> list[str]:
    return [kind for kind in CANDIDATES if width % ggml.block_size(kind) == 0]


def encode(ggml: Ggml, kind: str, rows: Floats, importance: Floats) -> Bytes:
    """Each weight rounded on its own, as llama-quantize would with this imatrix."""
    out = np.empty((len(rows), ggml.row_bytes(kind, rows.shape[1])), np.uint8)
    rows, importance = np.ascontiguousarray(rows), importance / importance.mean()
    if kind in encoders.TYPES and encoders.encode(kind, "f32", rows.view(np.uint8), importance, out, ggml.grid(kind)):
        return out
    return ggml.quantize(kind, rows, importance)


class _Field:
    """A small integer that each weight or group of a block has. One that fills a byte is signed."""

    def __init__(self, places: NDArray[np.intp], owners: NDArray[np.intp], effects: Floats, count: int) -> None:
        """The bit at each place belongs to one of `count` owners, and its effect is in proportion to its value."""
        self.places = places[np.lexsort((effects, owners))].reshape(count, -1)
        moves = defaultdict(list)
        for (owner, bit), place in np.ndenumerate(self.places):
            moves[bit, int(place % 8)].append((owner, place // 8))
        self._moves = {shifts: np.array(pairs).T for shifts, pairs in moves.items()}

    def write(self, out: Bytes, numbers: NDArray[np.generic], lowest: int) -> None:
        """`numbers` count from the lowest value. `out` is indexed by block, byte and row."""
        stored = numbers.astype(np.uint8, copy=False).reshape(len(out), len(self.places), -1)
        if self.places.shape[1] == 8:
            stored = stored + np.uint8(lowest % 256)
        for (bit, shift), (owners, places) in self._moves.items():
            out[:, places] |= (stored[:, owners] >> bit & 1) << shift


class Grid:
    def __init__(self, ggml: Ggml, kind: str) -> None:
        self.lattice, self.block_size = LATTICES[kind], ggml.block_size(kind)
        self.groups = self.block_size // self.lattice.group_size
        block = ggml.quantize(kind, np.random.default_rng(0).standard_normal((1, self.block_size), np.float32))
        flips = np.packbits(np.eye(8 * block.size, dtype=np.uint8), axis=1, bitorder="little")
        with np.errstate(invalid="ignore"):
            changes = np.abs(ggml.dequantize(kind, block ^ flips) - ggml.dequantize(kind, block))
            grouped = changes.reshape(len(flips), self.groups, -1)
            is_level = (changes != 0).sum(axis=1) == 1
            is_code = ~is_level & ((grouped != 0).any(axis=2).sum(axis=1) == 1) & (self.groups > 1)
            is_shift = np.isclose(grouped.min(axis=2).max(axis=1), changes.max(axis=1), rtol=1e-2)

        def field(chosen: NDArray[np.bool_], effects: Floats) -> _Field:
            own = effects[chosen]
            return _Field(np.flatnonzero(chosen), own.argmax(axis=1), own.max(axis=1), effects.shape[1])

        self._block_bytes, self._levels = block.size, field(is_level, changes)
        self._codes = [
            field(bits, grouped.max(axis=2)) for bits in (is_code & ~is_shift, is_code & is_shift) if bits.any()
        ]
        self._halves = np.flatnonzero(~(is_level | is_code)[::8]).reshape(-1, 2)

    def units(self, columns: Floats) -> Floats:
        """For each group and row, its block's two float16 numbers, which put every step and offset in reach."""
        (first, last), values = self.lattice.levels, columns.reshape(-1, self.lattice.group_size, columns.shape[1])
        low, high = np.minimum(values.min(axis=1), 0), values.max(axis=1)
        needs = [(high - low) / last, -low] if self.lattice.has_offset else [np.maximum(high, -low) / -first, 0 * low]
        peaks = np.stack(needs, axis=1).reshape(-1, self.groups, 2, columns.shape[1]).max(axis=1)
        # A longer grid may fit better, and costs less the more levels it has.
        headroom = 1 + self.lattice.level_count / 640
        units = (peaks * (headroom / (self.lattice.codes or (1, 1))[1])).astype(np.float16)
        return (units * np.array([[1], [-1]], np.float32)).repeat(self.groups, axis=0)

    def pack(self, levels: Bytes, scales: Floats, units: Floats) -> Bytes:
        """The last axis of each argument is the matrix's rows."""
        rows = levels.shape[1]
        out = np.zeros((len(levels) // self.block_size, self._block_bytes, rows), np.uint8)
        self._levels.write(out, levels, self.lattice.levels[0])
        if self.lattice.codes:
            lowest, codes = self.lattice.codes[0], np.rint(scales / np.where(units, units, 1))
            for place, field in enumerate(self._codes):
                field.write(out, codes[:, place] - lowest, lowest)
            scales = np.abs(units[:: self.groups])
        bits = scales[:, : len(self._halves)].astype(np.float16).view(np.uint16)
        out[:, self._halves[:, 0]], out[:, self._halves[:, 1]] = bits & 255, bits >> 8
        return out.transpose(2, 0, 1).reshape(rows, -1)


@cache
def of(ggml: Ggml, kind: str) -> Grid | None:
    """None for a type whose weights are not chosen one by one."""
    return Grid(ggml, kind) if kind in LATTICES else None
