"""IQ1_S and IQ1_M: for each eight weights a grid point of -1, 0 and 1, all shifted up or down by an eighth.

ggml sorts a group, tries every way to split it in three, and moves each cell of the best split onto the grid.
"""

import operator
from collections.abc import Callable, Iterator
from functools import reduce
from itertools import product
from typing import NamedTuple

from .floats import to_half
from .grid_quants import any_positive, listed, scale_codes
from .grid_search import LARGEST, NO_POINT, ORIGIN, GridSearch
from .lanes import FLOAT, INT, Array, Value, Variable, larger, loop, splat, where
from .packing import Fields, pack, stack
from .searches import BestScale, emphasis, square
from .tiles import Blocks

SHIFTS = (0.125, -0.125)
CELL = 8
# Yields each trial's two splits, a bit for each cell that is shifted down, and its sums of w*x*level and w*level*level.
Trials = Iterator[tuple[Value, Value, int, Value, Value]]


class Groups(NamedTuple):
    scales: Array
    downs: Array  # a bit for each cell
    codes: Array  # for each cell
    weights: Array


def _ranks(x: Array) -> Array:
    """Each value's place in ascending order. Equals keep their order, as they do in glibc's qsort."""
    ranks = Array(x.size, INT)
    for i in x.indices():
        ranks[i] = splat(i.to(INT))
    for before in loop(x.size - 1):
        value, rank = x[before + 1], Variable(ranks[before + 1])
        for i in loop(before + 1):
            swapped = (value < x[i]).to(INT)
            ranks[i] = ranks[i] - swapped
            rank.add(swapped)
        ranks[before + 1] = rank
    return ranks


def _running_sums(x: Array, weights: Array, ranks: Array, count: int) -> tuple[Array, Array]:
    """The sums of w*x and of w over the values whose ranks are below 0, 1, and so on up to `count`."""
    products, moments, masses = weights.map(Value.__mul__, x), Array(count + 1), Array(count + 1)
    moments[0] = masses[0] = splat(0.0)
    for rank in loop(count):
        moment, mass = Variable(0.0), Variable(0.0)
        for i in x.indices():
            here = ranks[i].equals(rank.to(INT))
            moment.set(products[i], when=here)
            mass.set(weights[i], when=here)
        moments[rank + 1], masses[rank + 1] = moments[rank] + moment, masses[rank] + mass
    return moments, masses


def _shifted_together(x: Array, weights: Array, ranks: Array) -> Trials:
    moments, masses = _running_sums(x, weights, ranks, x.size)
    for first in loop(x.size + 1):
        lows = [(moments[first] * (shift - 1), masses[first] * (shift - 1) * (shift - 1)) for shift in SHIFTS]
        for gap in loop(x.size + 1 - first):
            second = first + gap
            moment, mass = moments[second] - moments[first], masses[second] - masses[first]
            high_moment, high_mass = moments[x.size] - moments[second], masses[x.size] - masses[second]
            for shift, (cross, power) in zip(SHIFTS, lows, strict=True):
                cross = cross + moment * shift + high_moment * (shift + 1)
                power = power + mass * abs(shift) * abs(shift) + high_mass * (shift + 1) * (shift + 1)
                yield first, second, 15 * (shift < 0), cross, power


def _shifted_apart(x: Array, weights: Array, ranks: Array) -> Trials:
    cells = [_running_sums(x.group(k, CELL), weights.group(k, CELL), ranks.group(k, CELL), x.size) for k in range(2)]

    def sums(moments: Array, masses: Array, first: Value, second: Value, shift: float) -> tuple[Value, Value]:
        low, high = shift - 1, shift + 1
        power = masses[x.size] * high * high + masses[first] * (low**2 - shift**2)
        power = power + masses[second] * (shift**2 - high**2)
        return moments[x.size] * high - (moments[first] + moments[second]), power

    for first in loop(x.size + 1):
        for gap in loop(x.size + 1 - first):
            front, back = ([sums(*cell, first, first + gap, shift) for shift in SHIFTS] for cell in cells)
            for a, b in product(range(2), repeat=2):
                yield first, first + gap, a | b << 1, front[a][0] + back[b][0], front[a][1] + back[b][1]


def _lowest(downs: Value, cell: Value) -> Value:
    """What level 0 stands for in this cell."""
    return where((downs >> cell.to(INT) & 1).differs(0), SHIFTS[1] - 1, SHIFTS[0] - 1)


class _Sums:
    """The least-squares scale for some cells."""

    def __init__(self, search: GridSearch) -> None:
        self._search, self.cross, self.power = search, Variable(0.0), Variable(0.0)

    def add(self, x: Array, weights: Array, code: Value, lowest: Value, factor: Value | float = 1.0) -> None:
        for i, level in enumerate(self._search.levels(code)):
            q = (level.to(FLOAT) + lowest) * factor
            self.cross.add(weights[i] * q * x[i])
            self.power.add(weights[i] * q * q)


def _groups(
    blocks: Blocks, search: GridSearch, size: int, negligible: float, trials: Callable[[Array, Array, Array], Trials]
) -> Groups:
    count, cells = blocks.x.size // size, size // CELL
    variance = 2 * blocks.x.sum(square) / blocks.x.size
    all_weights = emphasis(blocks.x, blocks.importance, variance) if blocks.importance else blocks.x.map(square)
    groups = Groups(Array(count), Array(count, INT), Array(count * cells, INT), all_weights)
    for g in loop(count):
        x, weights, codes = blocks.x.group(g, size), all_weights.group(g, size), groups.codes.group(g, cells)
        ranks, peak = _ranks(x), Variable(0.0)
        for value in x.values():
            peak.set(larger(abs(value), peak))

        best, choice = BestScale(splat(1.0), splat(-LARGEST)), Variable(-1)
        for first, second, shifted, cross, power in trials(x, weights, ranks):
            choice.set((first | second << 8 | shifted << 16).to(INT), when=best.consider(cross, power))
        used, mirrored, scale = ~(peak < negligible) & choice.differs(-1), best.scale < 0, abs(best.scale)
        downs = where(mirrored, ~choice, choice) >> 16 & 2**cells - 1

        sums, moved = _Sums(search), Variable(splat(0).differs(0))
        for cell in loop(cells):
            own_x, own_weights, own_ranks = (array.group(cell, CELL) for array in (x, weights, ranks))
            below = [(rank < choice & 255).to(INT) + (rank < choice >> 8 & 255).to(INT) for rank in listed(own_ranks)]
            levels, lowest = [where(mirrored, 0 - n, 2 + n).to(FLOAT) for n in below], _lowest(downs, cell)
            is_ordinary = reduce(operator.and_, (~(weight < 0) for weight in listed(own_weights)), scale > 1e-30)
            key = search.key([value / scale - lowest for value in listed(own_x)], levels, is_ordinary)
            codes[cell] = splat(ORIGIN)
            search.improve(codes.group(cell, 1), used, key, own_x, own_weights, scale, lowest, 1)
            code = codes[cell]
            blocks.decline(code.equals(NO_POINT))
            moved.set(moved | search.has_moved(key, code))
            sums.add(own_x, own_weights, code, lowest)
        scale = where(moved & (sums.cross > 0) & (sums.power > 0), sums.cross / sums.power, scale)
        blocks.decline(used & scale.differs(scale))
        groups.scales[g], groups.downs[g] = where(used, scale, 0), where(used, downs, 0)
    return groups


def iq1_s(blocks: Blocks, search: GridSearch) -> Fields:
    groups = _groups(blocks, search, 32, 1e-12, _shifted_together)
    unit, codes = scale_codes(groups.scales, 7)
    points, is_scaled = listed(search.numbers(groups.codes)), any_positive(groups.scales)
    high = [
        stack(
            [*(point >> 8 for point in points[4 * g : 4 * g + 4]), codes[g], groups.downs[g] & is_scaled.to(INT) & 1], 3
        )
        for g in range(codes.size)
    ]
    return [to_half(unit * 1.125), *pack(points, 8), *high]


def iq1_m(blocks: Blocks, search: GridSearch) -> Fields:
    groups = _groups(blocks, search, 16, 1e-7, _shifted_apart)
    unit, codes = scale_codes(groups.scales, 7)
    sums, is_scaled = _Sums(search), any_positive(groups.scales)
    for cell in groups.codes.indices():
        lowest, factor = _lowest(groups.downs[cell // 2], cell % 2), (2 * codes[cell // 2] + 1).to(FLOAT)
        sums.add(blocks.x.group(cell, CELL), groups.weights.group(cell, CELL), groups.codes[cell], lowest, factor)
    unit = where(is_scaled, where(sums.power > 0, sums.cross / sums.power, unit), 0)
    blocks.decline(unit.differs(unit))  # CPUs disagree on the sign of a NaN

    points, half, mask = listed(search.numbers(groups.codes)), to_half(unit * 1.1125), is_scaled.to(INT) & 1
    high = [point >> 8 | (groups.downs[cell // 2] >> cell % 2 & mask) << 3 for cell, point in enumerate(points)]
    # The float16 is spread over the spare four bits of each field of scales.
    scales = [stack([*listed(codes.group(k, 4)), half >> 4 * k & 15], 3) for k in range(4)]
    return [*pack(points, 8), *pack(high, 4), *scales]
