"""IQ2_XXS to IQ3_S: a sign for each weight, and for each cell a grid point whose levels stand for 1, 3, 5 and so on."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .floats import WRAP_LIMIT, level, nearest, to_half
from .grid_search import NO_POINT, ORIGIN, GridSearch, Trials
from .lanes import FLOAT, INT, Array, Value, Variable, clamp, either, larger, loop, splat, where
from .packing import Fields, pack, stack
from .searches import NEGLIGIBLE, BestScale, emphasis, fit_unsigned, square
from .tiles import Blocks

SMALLEST = 2.0**-149


class Method(NamedTuple):
    """How ggml searches for one type."""

    group_size: int
    trials: int  # on each side of the scale that puts the group's peak at the top level
    step: float
    negligible: float  # a group whose peak is lower is left empty
    has_parity: bool  # of eight signs seven are stored, so an even number must be negative
    variance_factor: int = 2
    plain_weight: Callable[[Value, Value], Value] = lambda value, _: square(value)
    fits_peak: bool = False  # the trials start from a fit without the grid, not from the largest value
    refits_all: bool = False  # the last pass rounds even the cells that fell on the grid


class Groups(NamedTuple):
    scales: Array
    is_used: Array
    points: Array  # for each cell
    signs: Array  # for each eight weights


def odd_level(value: Value, top: int) -> Value:
    """The level, up to `top`, for which 2 * level + 1 is nearest."""
    return clamp(nearest(0.5 * (value - 1)), 0, top)


def _take_signs(x: Array, weights: Array, magnitudes: Array, has_parity: bool) -> Value:
    """The sign bits of eight weights. To make them even, the weight that matters least gets the wrong one."""
    signs = stack(((x[i] < 0).to(INT, signed=False) for i in range(8)), 1)
    if not has_parity:
        x.map(abs, out=magnitudes)
        return signs
    least, flip = Variable(weights[0] * x[0] * x[0]), Variable(1)
    for i in range(1, 8):
        cost = weights[i] * x[i] * x[i]
        wins = cost < least
        flip.set(1 << i, when=wins)
        least.set(cost, when=wins)
    parity = signs
    for shift in 4, 2, 1:
        parity = parity ^ parity >> shift
    flip.set(0, when=(parity & 1).equals(0))
    for i in range(8):
        magnitudes[i] = where((flip & 1 << i).differs(0), -abs(x[i]), abs(x[i]))
    return signs ^ flip


class _Group:
    """The search for one group's scale and points."""

    def __init__(self, search: GridSearch, x: Array, weights: Array, is_used: Value) -> None:
        self._search, self._width, self._x, self._weights = search, search.shape.width, x, weights
        self._is_used, self._moments = is_used, weights.map(Value.__mul__, x)
        self._roots = weights.map(lambda weight: weight.math("sqrt"))
        self._cells = x.size // self._width
        self.is_lost = Variable(splat(0).differs(0))

    def _key(self, cell: Value, density: Value, wraps: bool = True) -> Value:
        x, top = self._x.group(cell, self._width), self._search.shape.levels - 1
        values = [0.5 * (density * x[i] - 1) for i in range(x.size)]
        return self._search.key(values, [level(value, 0, top, wraps) for value in values])

    def _cell(self, cell: Value) -> tuple[Array, Array]:
        return self._x.group(cell, self._width), self._roots.group(cell, self._width)

    def _add(self, cell: Value, code: Value, cross: Value, power: Value) -> tuple[Value, Value]:
        self.is_lost.set(self.is_lost | code.equals(NO_POINT))
        moments, weights = self._moments.group(cell, self._width), self._weights.group(cell, self._width)
        for i, step in enumerate(self._search.levels(code)):
            q = (2 * step + 1).to(FLOAT)
            cross, power = cross + moments[i] * q, power + weights[i] * q * q
        return cross, power

    def try_scales(self, method: Method, peak: Value, scale: Value, codes: Array) -> tuple[Value, Value]:
        """Returns the best fit's scale, and the density that led to it. If no trial fits, they are `scale` and 0."""
        steps = np.arange(-method.trials, method.trials + 1, dtype=np.float32) * np.float32(method.step)
        count, middle = len(steps), np.float32(2 * self._search.shape.levels - 1)
        densities, crosses, powers = Array(count), Array(count), Array(count)
        for place, span in enumerate(middle + steps):
            densities[place] = float(span) / peak
        for trial in loop(count):
            crosses[trial] = powers[trial] = splat(0.0)
        room = -(-count // 4) * 4
        trials = Trials(self._search, densities.map(lambda density: 1 / density), self._is_used)
        is_wild = ~(self._x.sum(abs) * abs(densities[count - 1]) < WRAP_LIMIT)
        keys, tried = Array(count, INT), Array(self._cells * room, INT)
        for cell in loop(self._cells):
            found = tried.group(cell, room)
            for wraps in either(is_wild.any()):
                for trial in loop(count):
                    keys[trial] = self._key(cell, densities[trial], wraps)
            trials.nearest(*self._cell(cell), keys, found)
            for trial in loop(count):
                crosses[trial], powers[trial] = self._add(cell, found[trial], crosses[trial], powers[trial])

        best, density = BestScale(splat(0.0), splat(0.0)), Variable(0.0)
        best.scale.set(scale)
        for cell in codes.indices():
            codes[cell] = splat(ORIGIN)
        for trial in loop(count):
            wins = best.consider(crosses[trial], powers[trial])
            density.set(densities[trial], when=wins)
            for cell in codes.indices():
                codes[cell] = where(wins, tried[cell * room + trial], codes[cell])
        return best.scale, density

    def is_off_grid(self, cell: Value, density: Value, code: Value) -> Value:
        return self._search.has_moved(self._key(cell, density), code)

    def refit(self, scale: Value, codes: Array, is_due: Callable[[Value], Value]) -> Value:
        """Round some cells anew at this scale, and fit the scale to the result."""
        density, cross, power, changed = 1 / scale, Variable(0.0), Variable(0.0), Variable(splat(0).differs(0))
        for cell in codes.indices():
            due, key = is_due(cell) & (scale > 0) & self._is_used, self._key(cell, density)
            self._search.improve(codes.group(cell, 1), due, key, *self._cell(cell), scale, splat(1.0), 2)
            for total, value in zip((cross, power), self._add(cell, codes[cell], cross, power), strict=True):
                total.set(value)
            changed.set(changed | due)
        return where(changed & (power > 0), cross / power, scale)


def _fit(search: GridSearch, method: Method, x: Array, weights: Array, codes: Array) -> tuple[Value, Value, Value]:
    """A group's scale, whether the group is used at all, and whether a search came to nothing."""
    largest, levels = Variable(0.0), search.shape.levels
    for value in x.values():
        largest.set(larger(value, largest))
    is_used, peak, scale = ~(largest < method.negligible), largest + 0.0, largest / (2 * levels - 1)
    if method.fits_peak:
        scale = fit_unsigned(x, weights, Array(x.size), levels + 1)
        peak = scale * levels
        is_used = is_used & ~(peak <= 0)
    group = _Group(search, x, weights, is_used)
    scale, density = group.try_scales(method, peak, scale, codes)

    def is_off_grid(cell: Value) -> Value:
        return group.is_off_grid(cell, density, codes[cell])

    if not method.refits_all:
        return group.refit(scale, codes, is_off_grid), is_used, group.is_lost
    due = Variable(density.equals(0) | method.fits_peak)
    for cell in codes.indices():
        due.set(due | is_off_grid(cell))
    return group.refit(scale, codes, lambda _: due), is_used, group.is_lost


def _groups(blocks: Blocks, search: GridSearch, method: Method) -> Groups:
    size, width = method.group_size, search.shape.width
    scales, is_used = Array(blocks.x.size // size), Array(blocks.x.size // size, INT)
    codes, signs = Array(blocks.x.size // width, INT), Array(blocks.x.size // 8, INT)
    variance = blocks.x.sum(square) * method.variance_factor / blocks.x.size
    for g in scales.indices():
        x, own_codes, own_signs = blocks.x.group(g, size), codes.group(g, size // width), signs.group(g, size // 8)
        if blocks.importance:
            weights = emphasis(x, blocks.importance.group(g, size), variance)
        else:
            weights = x.map(lambda value: method.plain_weight(value, variance))
        magnitudes = Array(size)
        for k in own_signs.indices():
            own_signs[k] = _take_signs(x.group(k, 8), weights.group(k, 8), magnitudes.group(k, 8), method.has_parity)
        scale, used, is_lost = _fit(search, method, magnitudes, weights, own_codes)
        blocks.decline(used & (is_lost | scale.differs(scale)))
        scales[g], is_used[g] = where(used, abs(scale), 0), used.to(INT)
        for k in own_signs.indices():
            own_signs[k] = where(scale < 0, ~own_signs[k], own_signs[k]) & is_used[g] & 255 >> method.has_parity
        for cell in own_codes.indices():
            own_codes[cell] = where(used, own_codes[cell], ORIGIN)
    return Groups(scales, is_used, search.numbers(codes), signs)


def scale_codes(scales: Array, top: int) -> tuple[Value, Array]:
    """A block's unit, and for each group the code for which unit * (2 * code + 1) is nearest to its scale."""
    largest = Variable(0.0)
    for scale in scales.values():
        largest.set(larger(scale, largest))
    unit = largest / (2 * top + 1)
    density = 1 / unit
    return unit, scales.map(lambda scale: odd_level(density * scale, top), out=Array(scales.size, INT))


def any_positive(scales: Array) -> Value:
    return scales.sum() > 0


def listed(array: Array) -> list[Value]:
    return [array[i] for i in range(array.size)]


def _zero_unless_scaled(groups: Groups, fields: Fields) -> Fields:
    is_scaled = any_positive(groups.scales)
    return [where(is_scaled, field, 0) for field in fields]


def _signs_and_code(groups: Groups, codes: Array, g: int) -> Fields:
    word = stack([*listed(groups.signs.group(g, 4)), codes[g]], 7)
    return [word & 0xFFFF, word >> 16]


def iq2_xxs(blocks: Blocks, search: GridSearch) -> Fields:
    method = Method(32, 6, 0.1, NEGLIGIBLE, has_parity=True, variance_factor=1, fits_peak=True, refits_all=True)
    groups = _groups(blocks, search, method)
    unit, codes = scale_codes(groups.scales, 15)
    fields = [to_half(unit)]
    for g in range(codes.size):
        fields += pack(listed(groups.points.group(g, 4)), 8) + _signs_and_code(groups, codes, g)
    return _zero_unless_scaled(groups, fields)


def iq2_xs(blocks: Blocks, search: GridSearch) -> Fields:
    groups = _groups(blocks, search, Method(16, 9, 0.1, NEGLIGIBLE, has_parity=True, variance_factor=1))
    unit, codes = scale_codes(groups.scales, 15)
    cells = [stack(cell, 9) for cell in zip(listed(groups.points), listed(groups.signs), strict=True)]
    return _zero_unless_scaled(groups, [to_half(unit), *cells, *pack(listed(codes), 4)])


def iq2_s(blocks: Blocks, search: GridSearch) -> Fields:
    method = Method(16, 9, 0.1, 1e-8, has_parity=False, plain_weight=lambda x, variance: 0.25 * variance + square(x))
    groups = _groups(blocks, search, method)
    (unit, codes), points = scale_codes(groups.scales, 15), listed(groups.points)
    low, high = pack(points, 8), pack([point >> 8 for point in points], 2)
    return [to_half(unit * 0.9875), *low, *pack(listed(groups.signs), 8), *high, *pack(listed(codes), 4)]


def iq3_xxs(blocks: Blocks, search: GridSearch) -> Fields:
    groups = _groups(blocks, search, Method(32, 15, 0.2, 1e-8, has_parity=True))
    unit, codes = scale_codes(groups.scales, 15)
    tail = [field for g in range(codes.size) for field in _signs_and_code(groups, codes, g)]
    return _zero_unless_scaled(groups, [to_half(unit * 1.0125), *pack(listed(groups.points), 8), *tail])


def _closed_up(fields: Fields, is_used: Array) -> Fields:
    """The fields of the used groups, then zeros. In IQ3_S, ggml leaves no room for a group that is all zero."""
    size, given, moved = len(fields) // is_used.size, Array(len(fields), INT), Array(len(fields), INT)
    for i, field in enumerate(fields):
        given[i], moved[i] = field, splat(0)
    place = Variable(0)
    for g in is_used.indices():
        for target in loop(g + 1):
            lands, own, room = place.equals(target.to(INT)), given.group(g, size), moved.group(target, size)
            for i in range(size):
                room[i] = where(lands, own[i], room[i])
        place.add(is_used[g] & 1)
    return listed(moved)


def iq3_s(blocks: Blocks, search: GridSearch) -> Fields:
    groups = _groups(blocks, search, Method(32, 9, 0.2, SMALLEST, has_parity=False, refits_all=True))
    (unit, codes), points = scale_codes(groups.scales, 15), listed(groups.points)
    low, signs = (_closed_up(pack(values, 8), groups.is_used) for values in (points, listed(groups.signs)))
    return [to_half(unit * 1.033), *low, *pack([point >> 8 for point in points], 1), *signs, *pack(listed(codes), 4)]
