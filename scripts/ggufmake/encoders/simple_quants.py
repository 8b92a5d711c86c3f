"""Q4_0, Q4_1, Q5_0, Q5_1 and Q8_0: blocks of 32 weights with one scale."""

from .floats import inverse, magnitude_bits, to_half
from .lanes import FLOAT, INT, Array, Variable, current, larger, loop, smaller, where
from .packing import Fields, pack, plane, to_words
from .searches import WEIGHTED_SWEEP, bounds, emphasis, extreme, fit_affine, fit_symmetric
from .tiles import Blocks

JUST_UNDER_HALF = 0x3EFFFFFF  # adding a full half would round 0.49999997 up


def _packed(words: Array, bits: int) -> Fields:
    fifth_bits = []
    if bits == 5:
        # The product gathers one bit from each byte into four adjacent bits.
        fifth_bits = pack([(words[i] >> 4 & 0x01010101) * 0x01020408 >> 24 for i in range(words.size)], 4)
    return fifth_bits + plane(words, 4, 16)


def _as_on_arm(levels: Array, bits: int) -> Array:
    """A subnormal scale makes levels infinite. x86 casts those to 0. Arm casts them to -1, which fills both nibbles."""
    if bits == 4 and current().register == 4:
        for low in loop(16):
            levels[low + 16] = where(levels[low].equals(2**31 - 1), 15, levels[low + 16])
    return levels


def symmetric(blocks: Blocks, bits: int) -> Fields:
    x, half = blocks.x, 2 ** (bits - 1)
    if blocks.importance:
        levels = Array(32)
        scale = fit_symmetric(x, emphasis(x, blocks.importance, blocks.row_variance()), levels, half)
        return [to_half(scale), *_packed(to_words(levels, half), bits)]
    scale = extreme(x) / -half
    density = inverse(scale)
    levels = _as_on_arm(x.map(lambda value: (value * density + (half + 0.5)).to(INT), out=Array(32, INT)), bits)
    levels.map(lambda level: smaller(level, 2 * half - 1), out=levels)
    return [to_half(scale), *_packed(to_words(levels), bits)]


def affine(blocks: Blocks, bits: int) -> Fields:
    x, top = blocks.x, 2**bits - 1
    if blocks.importance:
        levels, weights = Array(32), emphasis(x, blocks.importance, blocks.row_variance())
        scale, base = fit_affine(x, weights, levels, top, WEIGHTED_SWEEP, saturate=True)
    else:
        base, high = bounds(x)
        scale = (high - base) / top
        density = inverse(scale)
        levels = _as_on_arm(x.map(lambda value: ((value - base) * density + 0.5).to(INT), out=Array(32, INT)), bits)
    return [to_half(scale), to_half(base), *_packed(to_words(levels), bits)]


def q8_0(blocks: Blocks) -> Fields:
    reach = Variable(0)
    for value in blocks.x.values():
        reach.set(larger(magnitude_bits(value), reach))
    scale = reach.view(FLOAT) / 127
    density, levels = inverse(scale), Array(32, INT)
    for i in levels.indices():
        value = blocks.x[i] * density
        levels[i] = (value + (value.view(INT) & -(2**31) | JUST_UNDER_HALF).view(FLOAT)).to(INT)
    return [to_half(scale), *plane(to_words(levels), 8, 32)]
