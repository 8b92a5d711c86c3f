"""The search for a cell's nearest grid point, which all of IQ1 to IQ3 share. `neighbours` explains its table.

Each block has other points to try, so here the blocks take turns, and the lanes hold points or scales instead.
A point goes by its code, which is its levels side by side.
"""

from collections.abc import Iterator, Sequence
from functools import reduce

import numpy as np

from .floats import magnitude_bits
from .formats import GridShape
from .lanes import (
    FLOAT,
    INT,
    LONG,
    SHORT,
    Array,
    Value,
    Variable,
    clamp,
    constant,
    constants,
    current,
    larger,
    least_lane,
    load,
    loop,
    only_if,
    roughly,
    scratch,
    set_bits,
    smaller,
    splat,
    store,
    vector,
    where,
)
from .neighbours import CODE_BITS, numbers_offset
from .tiles import read_words

LARGEST = float(np.finfo(np.float32).max)
ORIGIN, NO_POINT = 0, -1  # codes. If no point has a finite error, ggml aborts.
CLEARLY_NEAREST = 0.4999  # levels; rounding moves a weight by a few millionths of one


class GridSearch:
    def __init__(self, shape: GridShape, table: Value) -> None:
        self.shape, self._table = shape, table
        self.bits = CODE_BITS // shape.width

    def levels(self, code: Value) -> list[Value]:
        return [code >> self.bits * place & 2**self.bits - 1 for place in range(self.shape.width)]

    def _pattern(self, levels: Sequence[Value]) -> Value:
        return reduce(lambda number, level: number * self.shape.levels + level, reversed(levels))

    def key(self, unrounded: Sequence[Value], levels: Sequence[Value], is_ordinary: Value | None = None) -> Value:
        """Which list to search for these levels, given as floats: the short one, if each is clearly the nearest."""
        gaps = (clamp(value, 0, self.shape.levels - 1) - level for value, level in zip(unrounded, levels, strict=True))
        is_clear = reduce(larger, map(magnitude_bits, gaps)).view(FLOAT) < CLEARLY_NEAREST
        is_short, pattern = is_clear if is_ordinary is None else is_clear & is_ordinary, self._pattern(levels).to(INT)
        return where(is_short, pattern, pattern + self.shape.patterns)

    def has_moved(self, key: Value, code: Value) -> Value:
        """Whether the point has other levels than the key was made from, which means that those are off the grid."""
        pattern = self._pattern(self.levels(code))
        return key.differs(pattern) & key.differs(pattern + self.shape.patterns)

    def numbers(self, codes: Array) -> Array:
        """The points' places in the grid."""
        found = codes.map(lambda code: self._pattern(self.levels(larger(code, ORIGIN))), out=Array(codes.size, INT))
        for i in loop(codes.size * current().lanes):
            slot = found.address() + 4 * i
            number = load(self._table + numbers_offset(self.shape) + 2 * load(slot, INT).to(LONG), SHORT)
            store(slot, number.to(INT))
        return found

    def listed(self, key: Value) -> Iterator[tuple[Value, Value, Value]]:
        """One key's list, a register at a time: the codes, the place of the first, and how many of them are its own."""
        start, end = (load(self._table + 4 * key.to(LONG) + k, INT).to(LONG, signed=False) for k in (0, 4))
        length, register = (end - start) >> 1, current().register
        for part in loop((length + (register - 1)) // register):
            first = part * register
            codes = load(self._table + start + 2 * first, vector(SHORT, register))
            yield codes.to(INT, signed=False), first, smaller(length - first, register)

    def improve(
        self, codes: Array, is_due: Value, key: Value, x: Array, weights: Array, scale: Value, lowest: Value, step: int
    ) -> None:
        """Where it is due, put one cell's best point in codes[0]. A level stands for scale * (lowest + step * level).

        This is ggml's own arithmetic, with a point in each lane.
        """
        keys, line, register = Array(1, INT), Array(2), current().register
        keys[0], line[0], line[1] = key, scale, lowest
        for lane in set_bits(is_due.bits()):
            least, best = Variable(splat(LARGEST, register)), Variable(splat(0, register))
            for points, first, count in self.listed(keys.lane(0, lane)):
                terms, order = [], constants(range(register))
                for place in range(x.size):
                    unit = 2 ** (self.bits * place)
                    level = (points & (2**self.bits - 1) * unit).to(FLOAT)
                    value = roughly(level, splat(step / unit, register), line.lane(1, lane))  # exact either way
                    miss = line.lane(0, lane) * value - x.lane(place, lane)
                    terms.append(weights.lane(place, lane) * miss * miss)
                error = reduce(Value.__add__, terms)
                wins = (error < least) & (order < count.to(INT))
                least.set(error, when=wins)
                best.set((order + first.to(INT)) << CODE_BITS | points, when=wins)
            smallest = least_lane(least)
            first_of_equals = least_lane(where(least.equals(smallest), best, 2**31 - 1))
            store(codes.address() + 4 * lane, where(smallest < LARGEST, first_of_equals & 2**CODE_BITS - 1, NO_POINT))


class Trials:
    """The search at up to 31 falling scales at once, one in each lane. A level stands for scale * (2 * level + 1).

    Neighbouring scales mostly round a cell alike, so each list is walked once for a whole run of them. A point's error
    is 4 * scale * (scale * slope - offset) plus what all points share, and that score is quick to compare. It rounds
    otherwise than ggml's error, so where the best two come close, ggml's arithmetic decides.
    """

    def __init__(self, search: GridSearch, scales: Array, is_used: Value) -> None:
        self._search, self._scales, self._is_used = search, scales, is_used
        register = current().register
        self._firsts = range(0, scales.size, register)
        self._room = len(self._firsts) * register
        self._by_lane = scratch(4 * self._room * current().lanes)
        for lane in loop(current().lanes):
            for trial in range(self._room):
                store(self._by_lane + 4 * (lane * self._room + trial), scales.lane(min(trial, scales.size - 1), lane))

    def _margin(self, x: Array, weights: Array) -> Value:
        """Scores that are farther apart than this are in the order of ggml's errors.

        With `size` as below, rounding moves an error by under 13 * 2**-24 * size, and a score by less when it is
        scaled back. Two points make 52 of the 64 that we allow. The constant covers underflow.
        """
        widest, finest = self._scales[0], self._scales[self._scales.size - 1]
        reach = widest * (2 * self._search.shape.levels - 1)
        size = x.sum(lambda value, weight: weight * (reach + abs(value)) * (reach + abs(value)), weights)
        is_safe = (size < 2.0**100) & (widest < 2.0**30) & (finest > 0)
        return where(is_safe, (size * 2.0**-18 + 2.0**-100) / (4 * finest), np.inf)

    def _coefficients(self, x: Array, weights: Array) -> Array:
        """For each place, the factors of level**2 and level in the slope, and of level in the offset."""
        found = Array(3 * x.size + 1)
        for place in range(x.size):
            unit, weight = 0.5 ** (self._search.bits * place), weights[place]  # levels are not shifted down
            for k, factor in enumerate((weight * unit**2, weight * unit, weight * unit * x[place])):
                found[3 * place + k] = factor
        found[3 * x.size] = weights.sum() * 0.25
        return found

    def _queue(self, keys: Array, starts: Value, coefficients: Array, lane: Value) -> tuple[list[Value], Value, Value]:
        """One block's lists end to end, which spares the CPU from guessing where each one stops.

        Returns the addresses of the entries' codes, slopes, offsets and runs, then that of the runs, and the count.
        A run is the scales, with infinity for those that round the cell otherwise.
        """
        search, register = self._search, current().register
        columns = [scratch(4 * (keys.size * search.shape.longest_list + register)) for _ in range(4)]
        runs, count = scratch(4 * self._room * keys.size), Variable(constant(0, LONG), per_lane=False)
        for trial in set_bits(starts.to(LONG)):
            later = starts & constant(-2) << trial.to(INT)
            members, run = (later & 0 - later) - (constant(1) << trial.to(INT)), 4 * self._room * trial
            for first in self._firsts:
                is_member = (constants([1 << min(first + k, 30) for k in range(register)]) & members).differs(0)
                scales = load(self._by_lane + 4 * (lane * self._room + first), vector(FLOAT, register))
                store(runs + run + 4 * first, where(is_member, scales, np.inf))
            for codes, _, length in search.listed(keys.lane(trial, lane)):
                slope, offset = splat(coefficients.lane(coefficients.size - 1, lane), register), splat(0.0, register)
                for place in range(search.shape.width):
                    level = (codes & 2**search.bits - 1 << search.bits * place).to(FLOAT)
                    squared, linear, crossed = (coefficients.lane(3 * place + k, lane) for k in range(3))
                    slope = roughly(level, roughly(level, squared, linear), slope)
                    offset = roughly(level, crossed, offset)
                for column, entries in zip(columns, (codes, slope, -offset, splat(run.to(INT), register)), strict=True):
                    store(column + 4 * count, entries)
                count.add(length)
        return columns, runs, count

    def nearest(self, x: Array, weights: Array, keys: Array, codes: Array) -> None:
        """For one cell, with a key for each scale, put the best points in `codes`, whose size must divide by 4."""
        lanes, register = current().lanes, current().register
        starts, margins, coefficients = Array(1, INT), Array(1), self._coefficients(x, weights)
        margins[0], changes = self._margin(x, weights), Variable(1)
        for trial in loop(keys.size - 1):
            changes.set(changes | splat(2) << trial.to(INT), when=keys[trial + 1].differs(keys[trial]))
        starts[0], found = changes, scratch(4 * self._room * lanes)
        for lane in loop(lanes):
            columns, runs, count = self._queue(keys, starts.lane(0, lane), coefficients, lane)
            parts = [[Variable(splat(start, register)) for start in (LARGEST, LARGEST, ORIGIN)] for _ in self._firsts]
            for i in loop(count):
                kinds = zip(columns, (INT, FLOAT, FLOAT, INT), strict=True)
                code, slope, offset, run = (load(column + 4 * i, kind) for column, kind in kinds)
                for first, (least, second, best) in zip(self._firsts, parts, strict=True):
                    score = roughly(load(runs + run.to(LONG) + 4 * first, vector(FLOAT, register)), slope, offset)
                    best.set(code, when=score < least)
                    second.set(smaller(second, larger(score, least)))
                    least.set(smaller(least, score))
            for first, (least, second, best) in zip(self._firsts, parts, strict=True):
                is_sure = second - least > margins.lane(0, lane)
                store(found + 4 * (lane * self._room + first), where(is_sure, best, NO_POINT))
        read_words([found + 4 * self._room * lane for lane in range(lanes)], codes)
        for trial in keys.indices():
            is_close = codes[trial].equals(NO_POINT) & self._is_used
            with only_if(is_close.any()):
                scale = self._scales[trial]
                self._search.improve(codes.group(trial, 1), is_close, keys[trial], x, weights, scale, splat(1.0), 2)
