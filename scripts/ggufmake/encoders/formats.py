"""The sizes of the formats that the encoders read and write."""

from typing import NamedTuple

SOURCE_BYTES = {"bf16": 2, "f16": 2, "f32": 4}
SOURCES = tuple(SOURCE_BYTES)
ERROR_LANES = 16
PANEL, PANEL_ROWS = 128, 32


class GridShape(NamedTuple):
    """In IQ1 to IQ3, the levels of a cell of `width` weights must be one of the points of a fixed grid."""

    width: int
    levels: int
    shells: int  # levels that are off the grid look for a point at this many of the nearest distances
    longest_list: int  # of such points; it sizes the search's scratch space

    @property
    def patterns(self) -> int:
        return int(self.levels**self.width)


class Format(NamedTuple):
    block_size: int
    block_bytes: int
    uses_importance: bool = True
    uses_row_variance: bool = False  # along with an importance matrix
    needs_importance: bool = False
    grid: GridShape | None = None


FORMATS = {
    "q2_K": Format(256, 84),
    "q3_K": Format(256, 110),
    "q4_K": Format(256, 144),
    "q5_K": Format(256, 176),
    "q6_K": Format(256, 210),
    "iq4_xs": Format(256, 136),
    "iq4_nl": Format(32, 18),
    "q4_0": Format(32, 18, uses_row_variance=True),
    "q4_1": Format(32, 20, uses_row_variance=True),
    "q5_0": Format(32, 22, uses_row_variance=True),
    "q5_1": Format(32, 24, uses_row_variance=True),
    "q8_0": Format(32, 34, uses_importance=False),
    "iq1_s": Format(256, 50, needs_importance=True, grid=GridShape(8, 3, 3, 768)),
    "iq1_m": Format(256, 56, grid=GridShape(8, 3, 3, 768)),
    "iq2_xxs": Format(256, 66, needs_importance=True, grid=GridShape(8, 3, 2, 512)),
    "iq2_xs": Format(256, 74, needs_importance=True, grid=GridShape(8, 3, 2, 512)),
    "iq2_s": Format(256, 82, grid=GridShape(8, 3, 1, 128)),
    "iq3_xxs": Format(256, 98, grid=GridShape(4, 8, 2, 64)),
    "iq3_s": Format(256, 110, grid=GridShape(4, 8, 3, 64)),
}


class Lattice(NamedTuple):
    """A weight is step * level + offset, and a group of weights shares one step and one offset."""

    group_size: int
    levels: tuple[int, int]
    codes: tuple[int, int] | None = None  # steps and offsets are such multiples of a block's units, or else float16
    is_even: bool = True

    @property
    def has_offset(self) -> bool:
        return self.levels[0] == 0

    @property
    def level_count(self) -> int:
        return self.levels[1] - self.levels[0] + 1 if self.is_even else 16


LATTICES = {
    "q2_K": Lattice(16, (0, 3), (0, 15)),
    "q3_K": Lattice(16, (-4, 3), (-32, 31)),
    "q4_K": Lattice(32, (0, 15), (0, 63)),
    "q5_K": Lattice(32, (0, 31), (0, 63)),
    "q6_K": Lattice(16, (-32, 31), (-128, 127)),
    "iq4_xs": Lattice(32, (-127, 113), (-32, 31), is_even=False),
    "iq4_nl": Lattice(32, (-127, 113), is_even=False),
    "q4_0": Lattice(32, (-8, 7)),
    "q4_1": Lattice(32, (0, 15)),
    "q5_0": Lattice(32, (-16, 15)),
    "q5_1": Lattice(32, (0, 31)),
    "q8_0": Lattice(32, (-127, 127)),  # ggml's x86 kernels would get the sign of a product with -128 wrong
}
