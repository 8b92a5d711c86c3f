"""Bit packing. A block is laid out as a list of 16-bit fields, each with one value per lane."""

import operator
from collections.abc import Iterable, Sequence
from functools import reduce

from .lanes import INT, Array, Value, loop

Fields = list[Value]


def stack(values: Iterable[Value], bits: int) -> Value:
    """Values side by side, `bits` apart, the first one lowest."""
    return reduce(operator.or_, (value << place * bits for place, value in enumerate(values)))


def pack(values: Sequence[Value], bits: int) -> Fields:
    """The low `bits` of each value, in order."""
    count = 16 // bits
    masked = [value & (2**bits - 1) for value in values]
    return [stack(masked[start : start + count], bits) for start in range(0, len(masked), count)]


def to_words(levels: Array, bias: int = 0) -> Array:
    """The low bytes of levels + bias, four to a word, so that later steps move four at once."""
    words = Array(levels.size // 4, INT)
    for i in words.indices():
        four = [levels[4 * i + k] for k in range(4)]
        words[i] = stack((((q.to(INT) if q.is_float else q) + bias) & 255 for q in four), 8)
    return words


def plane(words: Array, bits: int, stride: int, shift: int = 0) -> Fields:
    """`bits` bits of each level, from bit `shift` up. Levels that share a byte lie `stride` apart."""
    sharing, run, mask = 8 // bits, stride // 4, (2**bits - 1) * 0x01010101
    packed = Array(words.size // sharing, INT)
    for i in loop(packed.size):
        first = i // run * (run * sharing) + i % run
        packed[i] = stack((words[first + k * run] >> shift & mask for k in range(sharing)), bits)
    return [half for word in map(packed.__getitem__, range(packed.size)) for half in (word & 0xFFFF, word >> 16)]
