"""Q2_K to Q6_K: blocks of 256 weights, in groups whose scales are themselves quantized."""

import numpy as np
from numpy.typing import NDArray

from .floats import from_half, level, nearest, signed_byte, to_half
from .lanes import FLOAT, INT, Array, Value, Variable, clamp, larger, smaller, where
from .packing import Fields, pack, plane, to_words
from .searches import (
    NEGLIGIBLE,
    WEIGHTED_SWEEP,
    emphasis,
    extreme,
    fit_affine,
    fit_by_descent,
    fit_symmetric,
    fit_unsigned,
    square,
    sweep,
)
from .tiles import Blocks


def _integers(codes: Array) -> list[Value]:
    return [codes[g].to(INT) for g in range(codes.size)]


def _round_again(x: Array, levels: Array, low: int, high: int, steps: Array, offsets: Array | None = None) -> None:
    """Round onto the grid as stored. A group whose step became zero keeps the levels of its search."""
    size = x.size // steps.size
    for g in steps.indices():
        values, kept, step = x.group(g, size), levels.group(g, size), steps[g]
        for i in values.indices():
            value = values[i] if offsets is None else values[i] + offsets[g]
            kept[i] = where(step.differs(0), level(value / step, low, high), kept[i])


def _scaled(codes: list[Value], half: Value) -> Array:
    unit, steps = from_half(half), Array(len(codes))
    for g, code in enumerate(codes):
        steps[g] = unit * code.to(FLOAT)
    return steps


def _by_peak(values: Array, top: int) -> tuple[Value, Array]:
    """A unit that puts the largest value at `top`, and each value in such units, as a byte."""
    peak = Variable(0.0)
    for value in values.values():
        peak.set(larger(value, peak))
    density = top / peak
    return peak / top, values.map(lambda value: where(peak > 0, nearest(density * value) & 255, 0).to(FLOAT))


def _magnitude_plus_rms(group: Array) -> Array:
    rms = (group.sum(square) / group.size).math("sqrt")
    return group.map(lambda value: rms + abs(value))


def _affine_groups(
    blocks: Blocks, levels: Array, size: int, top: int, stretches: NDArray[np.float32]
) -> tuple[Value, Value, list[Value], list[Value]]:
    """The float16 units of the scales and of the offsets, then each group's scale and offset in those units.

    `stretches` are the trials without an importance matrix; with one, every type tries the same.
    """
    x, importance, two_bit = blocks.x, blocks.importance, top == 3
    scales, offsets, masses = (Array(x.size // size) for _ in range(3))
    if importance:
        variance = x.sum(square) * (1 if two_bit else 2) / x.size
    for g in scales.indices():
        group = x.group(g, size)
        if importance:
            weights, stretches = emphasis(group, importance.group(g, size), variance), WEIGHTED_SWEEP
            masses[g] = weights.sum()
        elif two_bit:
            weights = group.map(abs)
        else:
            weights = _magnitude_plus_rms(group)
        scales[g], base = fit_affine(
            group,
            weights,
            levels.group(g, size),
            top,
            stretches,
            saturate=bool(importance),
            absolute=two_bit and not importance,
        )
        offsets[g] = -base

    def coded(values: Array) -> tuple[Value, Array]:
        top_code = 15 if two_bit else 63
        if not importance:
            return _by_peak(values, top_code)
        codes = Array(values.size)
        return fit_unsigned(values, masses, codes, top_code), codes

    (scale_unit, scale_codes), (offset_unit, offset_codes) = coded(scales), coded(offsets)
    return to_half(scale_unit), to_half(offset_unit), _integers(scale_codes), _integers(offset_codes)


def q2_k(blocks: Blocks) -> Fields:
    levels = Array(256)
    scale_unit, offset_unit, scales, offsets = _affine_groups(blocks, levels, 16, 3, sweep(-0.5, 0.1, 16))
    # A scale that overflows its four bits spills into the offset.
    both = [(scale | offset << 4) & 255 for scale, offset in zip(scales, offsets, strict=True)]
    steps = _scaled([byte & 15 for byte in both], scale_unit)
    _round_again(blocks.x, levels, 0, 3, steps, _scaled([byte >> 4 for byte in both], offset_unit))
    return [*pack(both, 8), *plane(to_words(levels), 2, 32), scale_unit, offset_unit]


def _six_bit_affine(blocks: Blocks, top: int, stretches: NDArray[np.float32], capped: bool) -> tuple[Fields, Array]:
    """The header that Q4_K and Q5_K share, and their levels."""
    levels = Array(256)
    scale_unit, offset_unit, scales, offsets = _affine_groups(blocks, levels, 32, top, stretches)
    if capped:
        scales, offsets = ([smaller(code, 63) for code in codes] for codes in (scales, offsets))
    # The last four codes lend their top bits to the bytes of the first four, where an uncapped code spills into them.
    fronts = [[(codes[g] | codes[g + 4] >> 4 << 6) & 255 for g in range(4)] for codes in (scales, offsets)]
    backs = [scales[g] & 15 | offsets[g] << 4 for g in range(4, 8)]
    stored = [
        _scaled([byte & 63 for byte in front] + [codes[g + 4] & 15 | front[g] >> 6 << 4 for g in range(4)], unit)
        for front, codes, unit in zip(fronts, (scales, offsets), (scale_unit, offset_unit), strict=True)
    ]
    _round_again(blocks.x, levels, 0, top, *stored)
    return [scale_unit, offset_unit, *pack(fronts[0] + fronts[1] + backs, 8)], to_words(levels)


def q4_k(blocks: Blocks) -> Fields:
    header, words = _six_bit_affine(blocks, 15, sweep(-1, 0.1, 21), capped=not blocks.importance)
    return header + plane(words, 4, 32)


def q5_k(blocks: Blocks) -> Fields:
    header, words = _six_bit_affine(blocks, 31, sweep(-0.5, 0.1, 16), capped=True)
    return header + plane(words, 1, 32, shift=4) + plane(words, 4, 32)


def q3_k(blocks: Blocks) -> Fields:
    x, importance = blocks.x, blocks.importance
    levels, scales, codes = Array(256), Array(16), Array(16)
    if importance:
        variance, masses = 2 * x.sum(square) / 256, Array(16)
        for g in scales.indices():
            weights = emphasis(x.group(g, 16), importance.group(g, 16), variance)
            masses[g] = weights.sum()
            scales[g] = fit_symmetric(x.group(g, 16), weights, levels.group(g, 16), 4)
        unit = to_half(fit_symmetric(scales, masses, codes, 32, finite=False))
    else:
        for g in scales.indices():
            scales[g] = fit_by_descent(x.group(g, 16), levels.group(g, 16), 4)
        peak = extreme(scales)
        density, used = -32 / peak, peak.differs(0)
        scales.map(lambda s: where(used, clamp(signed_byte(nearest(density * s)), -32, 31), -32).to(FLOAT), out=codes)
        unit = to_half(where(used, 1 / density, 0))
    _round_again(x, levels, -4, 3, _scaled(_integers(codes), unit))
    words, code_words = to_words(levels, 4), to_words(codes, 32)
    packed_codes = plane(code_words, 4, 8) + plane(code_words, 2, 4, shift=4)
    return [*plane(words, 1, 32, shift=2), *plane(words, 2, 32), *packed_codes, unit]


def q6_k(blocks: Blocks) -> Fields:
    x, importance = blocks.x, blocks.importance
    levels, scales = Array(256), Array(16)
    for g in scales.indices():
        group = x.group(g, 16)
        weights = importance.group(g, 16) if importance else group.map(square)
        scales[g] = fit_symmetric(group, weights, levels.group(g, 16), 32)
    peak = extreme(scales)
    density = -128 / peak
    unit = to_half(1 / density)
    codes = _integers(scales.map(lambda scale: signed_byte(smaller(nearest(density * scale), 127)).to(FLOAT)))
    _round_again(x, levels, -32, 31, _scaled(codes, unit))
    words, empty = to_words(levels, 32), abs(peak) < NEGLIGIBLE
    words.map(lambda word: where(empty, 0, word), out=words)
    trailer = [where(empty, 0, field) for field in (*pack(codes, 8), unit)]
    return plane(words, 4, 64) + plane(words, 2, 32, shift=4) + trailer
