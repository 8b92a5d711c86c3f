"""Rounds a panel of columns in turn, one row in each lane, and passes each error on to the columns after it.

A group's scale is searched when its turn comes, among those that the format can store. Much of a search's gain is a
lucky fit, which is lost if the weights move afterwards, or if the scale is rounded afterwards as ggml's are.
"""

from collections.abc import Iterator

import numpy as np
from llvmlite import ir

from .codebook_quants import CODEBOOK, nearest_entry
from .floats import from_half, inverse, to_half, whole
from .formats import LATTICES, PANEL, Lattice
from .lanes import (
    BYTE,
    FLOAT,
    INT,
    Array,
    Value,
    Variable,
    clamp,
    each,
    finish,
    kernel,
    load,
    lookup,
    loop,
    only_if,
    smaller,
    splat,
    store,
    vector,
)
from .searches import bounds, extreme, ratio

# Trials range from grids that fall so many levels short of a group's values, to grids that are longer by this share.
CLIPPED_LEVELS, SLACK = 2.0, 0.25
SYMMETRIC_TRIALS, AFFINE_TRIALS = 20, 10


def _nearest(lattice: Lattice, value: Value, density: Value) -> tuple[Value, Value]:
    """A level's number from 0, and its value in steps."""
    if lattice.is_even:
        mark = whole(clamp(value * density, *lattice.levels))
        return (mark - lattice.levels[0]).to(INT), mark
    index = nearest_entry(value * density)
    return index, lookup(CODEBOOK, index)


def _storable(lattice: Lattice, value: Value, unit: Value) -> Value:
    if lattice.codes:
        return whole(clamp(value * inverse(unit), *lattice.codes)) * unit
    return from_half(to_half(value))


def _trials(lattice: Lattice, x: Array, step_unit: Value, offset_unit: Value) -> Iterator[tuple[Value, Value]]:
    first, last = lattice.levels
    clipped = min(0.5, 2 * CLIPPED_LEVELS / (lattice.level_count - 1))
    if not lattice.has_offset:
        peak, factors = extreme(x), np.linspace(1 - clipped, 1 + SLACK, SYMMETRIC_TRIALS)
        for factor in each([*factors / first, *factors / last]):
            yield _storable(lattice, peak * factor, step_unit), splat(0.0)
        return
    lowest, highest = bounds(x)
    low = smaller(lowest, 0) if lattice.codes else lowest
    reach = highest - low
    for shift in each(np.linspace(-SLACK / 4, clipped / 4, AFFINE_TRIALS)):
        offset = _storable(lattice, low + shift * reach, offset_unit)
        for cut in each(np.linspace(-SLACK / 2, clipped / 4, AFFINE_TRIALS)):
            yield _storable(lattice, (highest - cut * reach - offset) / last, step_unit), offset


def _search(lattice: Lattice, x: Array, importance: Array, step_unit: Value, offset_unit: Value) -> tuple[Value, Value]:
    """Each trial is judged as it is, and again with the step and offset that best fit its levels."""
    least, best_step, best_offset, mass = Variable(np.inf), Variable(0.0), Variable(0.0), importance.sum()

    def consider(error: Value, step: Value, offset: Value) -> None:
        wins = error < least
        for best, candidate in (least, error), (best_step, step), (best_offset, offset):
            best.set(candidate, when=wins)

    for step, offset in _trials(lattice, x, step_unit, offset_unit):
        density, (error, cross, power, total, bias) = inverse(step), (Variable(0.0) for _ in range(5))
        for i in x.indices():
            value = x[i] - offset if lattice.has_offset else x[i]
            mark = _nearest(lattice, value, density)[1]
            miss, weighted = value - mark * step, importance[i] * mark
            error.add(importance[i] * miss * miss)
            cross.add(weighted * miss)
            power.add(weighted * mark)
            if lattice.has_offset:
                total.add(weighted)
                bias.add(importance[i] * miss)
        consider(error, step, offset)
        fitted = _storable(lattice, step + ratio(cross - total * bias / mass, power - total * total / mass), step_unit)
        growth = fitted - step
        moved = _storable(lattice, offset + (bias - growth * total) / mass, offset_unit)
        shift = moved - offset
        change = growth * (growth * power - 2 * cross) + shift * (shift * mass + 2 * (growth * total - bias))
        consider(error + change, fitted, moved)
    return best_step, best_offset


def _round_group(lattice: Lattice, row: Value, group: Value, errors: Array, arguments: list[Value]) -> None:
    targets, weights, feedback, pivots, scales, levels, columns, rows = arguments
    size = lattice.group_size
    start, corrected, x, importance = group * size, Array(size), Array(size), Array(size)

    def cell(line: Value) -> Value:
        return line * rows + row

    def read(array: Value, line: Value) -> Value:
        return load(array + 4 * cell(line), vector(FLOAT))

    def with_feedback(target: Value, column: Value, first: Value | int, count: Value) -> Value:
        total = Variable(target)
        with only_if(count > 0):
            for i in loop(count):
                total.add(errors[i + first] * load(feedback + 4 * (column * columns + i + first), FLOAT))
        return total

    for i in loop(size):  # where each weight would go, were those before it in the group not rounded
        corrected[i] = with_feedback(read(targets, start + i), start + i, 0, start)
        x[i] = with_feedback(corrected[i], start + i, start, i)
        errors[start + i] = read(weights, start + i) - x[i]
        importance[i] = splat(load(pivots + 4 * (start + i), FLOAT))
    step, offset = _search(lattice, x, importance, read(scales, 2 * group), read(scales, 2 * group + 1))
    store(scales + 4 * cell(2 * group), step)
    store(scales + 4 * cell(2 * group + 1), offset)
    for i in loop(size):
        number, mark = _nearest(lattice, with_feedback(corrected[i], start + i, start, i) - offset, inverse(step))
        errors[start + i] = read(weights, start + i) - (mark * step + offset)
        store(weights + 4 * cell(start + i), errors[start + i])
        store(levels + cell(start + i), number.to(BYTE))


def panel(module: ir.Module, register: int, name: str) -> None:
    """Its arguments are the arrays of `encoders.round_panel`, then the numbers of columns and of rows."""
    lattice, lanes = LATTICES[name], 2 * register
    with kernel(module, 8, lanes, register) as arguments:
        errors, (columns, rows) = Array(PANEL), arguments[-2:]
        for tile in loop(rows // lanes):
            for group in loop(columns // lattice.group_size):
                _round_group(lattice, tile * lanes, group, errors, arguments)
        finish(rows)
