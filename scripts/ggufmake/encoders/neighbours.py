"""The table of the grid points that may stand in for each pattern of levels. It is built once, and kept on disk.

A pattern is numbered by reading its levels as digits, the first one lowest. It has two lists of points:

- The full list is ggml's. It goes by distance and then by number, and the first of equally good points wins.
  A pattern that is on the grid lists only itself.
- The short list leaves out each point that has another on the way to it, in every coordinate. If each of the pattern's
  levels is the nearest to its weight, that other point has no greater error in any term, and it comes earlier. Rounding
  keeps order, so this holds for floats too. Up to four fifths of a list go.

The table starts with the offset of each short list, each full list and the end, in 32 bits. The rest is in 16 bits:
each pattern's number in the grid, if it has one, and then the lists of codes.
"""

import hashlib
import threading
from functools import cache, partial

import numpy as np
from numpy.typing import NDArray

from .formats import GridShape
lazy from .machine_code import stored

CODE_BITS = 16  # a point's code is its levels, which share these evenly
OVERREAD = 16  # lists are read up to this many entries at a time
_lock = threading.Lock()


def numbers_offset(shape: GridShape) -> int:
    return 4 * (2 * shape.patterns + 1)


def _full_lists(shape: GridShape, patterns: NDArray[np.intp], points: NDArray[np.uint8]) -> list[NDArray[np.intp]]:
    distances = np.zeros((len(patterns), len(points)), np.uint8)
    gaps = ((np.arange(shape.levels)[:, None, None] - points.T) ** 2).astype(np.uint8)
    for place in range(shape.width):
        distances += gaps[patterns[:, place], place]
    reach = least = distances.min(axis=1, keepdims=True)
    for _ in range(shape.shells - 1):
        reach = reach + 1 + (distances - (reach + 1)).min(axis=1, keepdims=True)  # nearer ones wrap around
    owners, members = np.nonzero(distances <= np.where(least, reach, 0))
    return np.split(members[np.lexsort((distances[owners, members], owners))], np.bincount(owners).cumsum()[:-1])


def _short_lists(
    shape: GridShape, patterns: NDArray[np.intp], points: NDArray[np.uint8], full: list[NDArray[np.intp]]
) -> list[NDArray[np.intp]]:
    # With levels written in unary, the bits in which a point differs from a pattern are the steps that lead to it.
    shifts = shape.levels * np.arange(shape.width)
    starts, ends = ((2 ** levels.astype(int) - 1 << shifts).sum(1).astype(np.uint32) for levels in (patterns, points))
    short = []
    for start, members in zip(starts, full, strict=True):
        steps = ends[members] ^ start
        short.append(members[(steps[:, None] & steps == steps).sum(axis=1) == 1])
    return short


def _build(shape: GridShape, points: NDArray[np.uint8]) -> bytes:
    places = np.arange(shape.width)
    patterns = np.arange(shape.patterns)[:, None] // shape.levels**places % shape.levels
    full = _full_lists(shape, patterns, points)
    if max(map(len, full)) > shape.longest_list:
        raise ValueError(f"a pattern has more than {shape.longest_list} neighbours on this grid")
    lists = _short_lists(shape, patterns, points, full) + full

    numbers = np.zeros(shape.patterns, np.uint16)
    numbers[points @ shape.levels**places] = np.arange(len(points))
    offsets = numbers_offset(shape) + numbers.nbytes + 2 * np.cumsum([0, *map(len, lists)])
    codes = (points << CODE_BITS // shape.width * places).sum(axis=1).astype(np.uint16)
    parts = offsets.astype(np.uint32), numbers, codes[np.concatenate(lists)], np.zeros(OVERREAD, np.uint16)
    return b"".join(part.tobytes() for part in parts)


@cache
def _load(shape: GridShape, grid: bytes) -> NDArray[np.uint8]:
    points = np.frombuffer(grid, np.uint8).reshape(-1, shape.width)
    if points.max() != shape.levels - 1 or points[0].any():
        raise ValueError(f"expected a grid of {shape.levels} levels that starts at the origin")
    name = f"neighbours-{shape.shells}-{hashlib.sha256(grid).hexdigest()[:16]}"
    return np.frombuffer(stored(name, partial(_build, shape, points)), np.uint8)


def table(shape: GridShape, grid: NDArray[np.uint8] | None) -> NDArray[np.uint8]:
    if grid is None or grid.dtype != np.uint8 or grid.shape[1:] != (shape.width,):
        raise ValueError(f"expected a uint8 grid with {shape.width} levels for each point")
    with _lock:
        return _load(shape, grid.tobytes())
