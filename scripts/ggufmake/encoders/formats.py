"""The sizes of the formats that the encoders read and write."""

from typing import NamedTuple

SOURCE_BYTES = {"bf16": 2, "f16": 2, "f32": 4}
SOURCES = tuple(SOURCE_BYTES)
ERROR_LANES = 16


class Format(NamedTuple):
    block_size: int
    block_bytes: int
    uses_importance: bool = True
    uses_row_variance: bool = False  # along with an importance matrix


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
}
