"""The searches for a group's scale, one group in each lane.

Float sums depend on their order and products on their grouping. Both are ggml's here, and must stay so.
Each search leaves the group's levels, as floats, in `levels`.
"""

import numpy as np
from numpy.typing import NDArray

from .floats import WRAP_LIMIT, level, nearest, whole
from .lanes import FLOAT, Array, Value, Variable, each, either, larger, loop, smaller, where

NEGLIGIBLE = 1e-15


def sweep(first: float, step: float, count: int) -> NDArray[np.float32]:
    return np.float32(first) + np.float32(step) * np.arange(count, dtype=np.float32)


def _tenths_around(middle: int, reach: int) -> NDArray[np.float32]:
    tenths = np.array([tenth for tenth in range(-reach, reach + 1) if tenth], np.float32)
    return np.float32(middle) + np.float32(0.1) * tenths


WEIGHTED_SWEEP = sweep(-0.9, 0.05, 37)


def square(value: Value) -> Value:
    return value * value


def emphasis(x: Array, importance: Array, variance: Value) -> Array:
    """How much each weight's error counts, given an importance matrix."""
    return x.map(lambda value, column: column * (variance + value * value).math("sqrt"), importance)


def extreme(x: Array) -> Value:
    """The first of the values that lie farthest from zero."""
    found, reach = Variable(0.0), Variable(0.0)
    for value in x.values():
        found.set(value, when=abs(value) > reach)
        reach.set(larger(abs(value), reach))
    return found


def bounds(x: Array) -> tuple[Variable, Variable]:
    low, high = Variable(x[0]), Variable(x[0])
    for value in x.values():
        low.set(smaller(value, low))
        high.set(larger(value, high))
    return low, high


def ratio(cross: Value, power: Value) -> Value:
    return where(power > 0, cross / power, 0)


class BestScale:
    """The best least-squares scale so far, from each trial's sums of w*x*level and w*level*level."""

    def __init__(self, scale: Value, cross: Value) -> None:
        self.scale, self._merit = Variable(scale), Variable(scale * cross)

    def consider(self, cross: Value, power: Value) -> Value:
        wins, scale = (power > 0) & (cross * cross > self._merit * power), cross / power
        self.scale.set(scale, when=wins)
        self._merit.set(scale * cross, when=wins)
        return wins


def fit_affine(
    x: Array,
    weights: Array,
    levels: Array,
    top: int,
    stretches: NDArray[np.float32],
    *,
    saturate: bool,
    absolute: bool = False,
) -> tuple[Value, Value]:
    """The (scale, base) for which scale * level + base is nearest to x, with levels from 0 to `top`.

    Each trial stretches the range of x over `top` plus one of `stretches` levels, and fits a line to those levels.
    ggml has two forms of this search. One saturates levels that are far out of range, and the other lets them wrap.
    """

    def misfit(scale: Value, base: Value) -> Value:
        cost = abs if absolute else square
        return x.sum(lambda value, w, q: w * cost(scale * q + base - value), weights, levels)

    lowest, high = bounds(x)
    mass, moment = Variable(weights[0]), Variable(weights[0] * x[0])
    for i in loop(x.size - 1):
        mass.add(weights[i + 1])
        moment.add(weights[i + 1] * x[i + 1])
    low = Variable(where(lowest > 0, 0, lowest))
    flat, first = high.equals(low), top / (high - low)
    x.map(lambda value: level(first * (value - low), 0, top), out=levels)
    scale = Variable(1 / first)
    least = Variable(where(flat, -np.inf, misfit(scale, low)))
    origin, density = Variable(low), Variable(where(first < np.inf, first, 0))

    for span in each(stretches + np.float32(top)):
        trial = span / (high - low)
        total, power, cross = Variable(0.0), Variable(0.0), Variable(0.0)
        tame = flat | (abs(trial * (lowest - low)) < WRAP_LIMIT) & (abs(trial * (high - low)) < WRAP_LIMIT)
        for wraps in [False] if saturate else either((~tame).any()):
            for i in x.indices():
                value, w = x[i], weights[i]
                levels[i] = q = level(trial * (value - low), 0, top, wraps)
                total.add(w * q)
                power.add(w * q * q)
                cross.add(w * q * value)
        determinant = mass * power - total * total
        base = (power * moment - total * cross) / determinant
        slope = where(base > 0, cross / power, (mass * cross - moment * total) / determinant)
        base = where(base > 0, 0, base)
        error = misfit(slope, base)
        wins = (determinant > 0) & (error < least)
        for best, candidate in (origin, low), (density, trial), (least, error), (scale, slope), (low, base):
            best.set(candidate, when=wins)

    x.map(lambda value: level(density * (value - origin), 0, top, wraps=not saturate), out=levels)
    return where(flat, 0, scale), low


def fit_symmetric(x: Array, weights: Array, levels: Array, half: int, finite: bool = True) -> Value:
    """The scale for which scale * level is nearest to x, with levels from -half to half - 1."""
    peak = extreme(x)
    moments = weights.map(Value.__mul__, x)

    def rounded(value: Value) -> Value:
        return level(value, -half, half - 1, wraps=not finite)

    def sums(density: Value) -> tuple[Value, Value]:
        cross, power = Variable(0.0), Variable(0.0)
        for i in x.indices():
            q = rounded(density * x[i])
            cross.add(moments[i] * q)
            power.add(weights[i] * q * q)
        return cross, power

    density = Variable(-half / peak)
    cross, power = sums(density)
    best = BestScale(where(power.differs(0), cross / power, 0), cross)
    for span in each(-_tenths_around(half, 9)):
        trial = span / peak
        density.set(trial, when=best.consider(*sums(trial)))
    empty = abs(peak) < NEGLIGIBLE
    x.map(lambda value: where(empty, -half, rounded(density * value)), out=levels)
    return where(empty, 0, best.scale)


def _descend(x: Array, weights: Array, levels: Array, low: int | None, high: int) -> Value:
    """Move one level at a time while that improves the fit, and return the scale.

    With no lower limit, levels are kept in unsigned bytes, where a negative one wraps around.
    """

    def kept(q: Value) -> Value:
        return q if low is not None else (nearest(q) & 255).to(FLOAT)

    cross, power = Variable(0.0), Variable(0.0)
    for i in x.indices():
        cross.add(weights[i] * x[i] * levels[i])
        power.add(weights[i] * levels[i] * levels[i])
        levels[i] = kept(levels[i])

    # A lane that has settled stays settled, so it can wait for the others.
    moves = Variable(0)
    for _ in loop(5, until=lambda: ~moves.differs(0).any()):
        moves.set(0)
        for i in x.indices():
            value, w, old = x[i], weights[i], levels[i]
            other_cross, other_power = cross - w * value * old, power - w * old * old
            new = level(value * other_power / other_cross, -(2**22) if low is None else low, high)
            new_cross, new_power = other_cross + w * value * new, other_power + w * new * new
            allowed = (other_cross > 0) & ((other_power if low is None else new_power) > 0) & new.differs(old)
            wins = allowed & (new_cross * new_cross * power > cross * cross * new_power)
            levels[i] = where(wins, kept(new), old)
            cross.set(new_cross, when=wins)
            power.set(new_power, when=wins)
            moves.set(1, when=wins)
    return ratio(cross, power)


def fit_by_descent(x: Array, levels: Array, half: int) -> Value:
    """As `fit_symmetric` with x squared for weights, but from one starting point."""
    peak = extreme(x)
    empty = abs(peak) < NEGLIGIBLE
    density = where(empty, 0, -half / peak)
    x.map(lambda value: smaller(whole(density * value), half - 1), out=levels)
    scale = _descend(x, x.map(square), levels, -half, half - 1)
    levels.map(lambda q: where(empty, -half, q), out=levels)
    return where(empty, 0, scale)


def fit_unsigned(x: Array, weights: Array, levels: Array, top: int) -> Value:
    """The scale for a block's group scales or offsets, with levels up to `top`."""
    peak = Variable(0.0)
    for value in x.values():
        peak.set(larger(peak, value))

    def rounded(value: Value) -> Value:
        return smaller(nearest(value), top).to(FLOAT)

    def misfit(density: Value) -> Value:
        scale = 1 / density
        return x.sum(lambda value, w, q: w * (value - scale * q) * (value - scale * q), weights, levels)

    density = Variable(top / peak)
    x.map(lambda value: (nearest(density * value) & 255).to(FLOAT), out=levels)
    least = Variable(misfit(density))
    for span in each(_tenths_around(top, 4)):
        trial = span / peak
        for i in x.indices():
            levels[i] = rounded(trial * x[i])
        error = misfit(trial)
        density.set(trial, when=error < least)
        least.set(smaller(error, least))
    x.map(lambda value: rounded(density * value), out=levels)
    scale, empty = _descend(x, weights, levels, None, top), peak < NEGLIGIBLE
    levels.map(lambda q: where(empty, 0, q), out=levels)
    return where(empty, 0, scale)
