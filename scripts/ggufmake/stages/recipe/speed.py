"""Estimates how long a matrix takes in generation. The picoseconds here come from llama-bench on an x86 CPU."""

WEIGHT_TIMES = {
    "q2_K": 12, "q3_K": 19, "q4_K": 13, "q5_K": 20, "q6_K": 19, "iq4_xs": 18, "iq4_nl": 15,
    "q4_0": 15, "q4_1": 18, "q5_0": 20, "q5_1": 23, "q8_0": 24, "f16": 45,
}  # fmt: skip
# llama.cpp takes these eight rows at a time, unless an odd vocabulary rules that out.
INTERLEAVED, INTERLEAVED_ROWS = ("q2_K", "q4_K", "iq4_nl", "q4_0"), 8
# Any other row has a cost of its own, which is nearly half of all in a narrow matrix.
ROW_TIME, LEAST_PLAIN_TIME = 12000, 16


def picoseconds(kind: str, rows: int, width: int) -> int:
    if kind in INTERLEAVED and rows % INTERLEAVED_ROWS == 0:
        return rows * width * WEIGHT_TIMES[kind]
    return rows * (ROW_TIME + width * max(LEAST_PLAIN_TIME, WEIGHT_TIMES.get(kind, WEIGHT_TIMES["f16"])))
