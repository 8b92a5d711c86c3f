"""IQ4_NL and IQ4_XS: groups of 32 weights on 16 unevenly spaced levels."""

from itertools import pairwise

from .floats import inverse, level, to_half
from .lanes import INT, Array, Value, Variable, each, larger, lookup, smaller, where
from .packing import Fields, pack, plane, to_words
from .searches import NEGLIGIBLE, BestScale, emphasis, extreme, ratio, square
from .tiles import Blocks

CODEBOOK = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
BORDERS = (*((a + b) / 2 for a, b in pairwise(CODEBOOK)), 0)


def nearest_entry(value: Value) -> Value:
    """The nearest entry. This line cuts the axis into 15 cells with one border each, so one comparison decides."""
    cell = larger(smaller(value * 0.07 + 7.88, 14), 0).to(INT)
    return where(value < lookup(BORDERS, cell), cell, cell + 1)


def _fit(x: Array, weights: Array) -> Value:
    def sums(density: Value) -> tuple[Value, Value]:
        cross, power = Variable(0.0), Variable(0.0)
        for i in x.indices():
            q = lookup(CODEBOOK, nearest_entry(density * x[i]))
            cross.add(weights[i] * q * x[i])
            power.add(weights[i] * q * q)
        return cross, power

    peak = extreme(x)
    cross, power = sums(1 / (peak / -CODEBOOK[0]))
    best = BestScale(ratio(cross, power), cross)
    for span in each(range(CODEBOOK[0] - 7, CODEBOOK[0] + 8)):
        best.consider(*sums(span / peak))
    return where(abs(peak) < NEGLIGIBLE, 0, best.scale)


def _group_scales(blocks: Blocks) -> Array:
    x, importance = blocks.x, blocks.importance
    scales = Array(x.size // 32)
    if importance:
        variance = x.sum(square) * (2 / x.size)
    for g in scales.indices():
        group = x.group(g, 32)
        scales[g] = _fit(group, emphasis(group, importance.group(g, 32), variance) if importance else group.map(square))
    return scales


def _packed(x: Array, steps: Array) -> Fields:
    levels = Array(x.size, INT)
    for g in steps.indices():
        density, values, found = inverse(steps[g]), x.group(g, 32), levels.group(g, 32)
        for i in values.indices():
            found[i] = nearest_entry(density * values[i])
    return plane(to_words(levels), 4, 16)


def iq4_nl(blocks: Blocks) -> Fields:
    scales = _group_scales(blocks)
    return [to_half(scales[0]), *_packed(blocks.x, scales)]


def iq4_xs(blocks: Blocks) -> Fields:
    scales = _group_scales(blocks)
    unit = -extreme(scales) / 32
    density = inverse(unit)
    codes = scales.map(lambda scale: level(density * scale, -32, 31))
    stored = [codes[g].to(INT) + 32 for g in range(codes.size)]
    header = [to_half(unit), *pack([code >> 4 for code in stored], 2), *pack(stored, 4)]
    return header + _packed(blocks.x, codes.map(lambda code: unit * code))
