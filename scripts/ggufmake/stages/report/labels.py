"""Finds a place for each point's name, clear of the others, and such that nobody can doubt whose name it is.

A name either touches its own point and is well away from any other, or has a line that leads to it.
All lengths are in printer's points. A box is its left, bottom, right and top.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]

MARKER_RADIUS = 4.5
# How far from its point a name may start, and in how many directions.
REACHES, DIRECTIONS = (6, 15, 23, 33, 45, 60, 80, 105), 24
# A name with no line is at least this far from every point but its own.
UNMISTAKABLE = 14
# What each flaw costs, as a length of line.
COVERING, STRIKING, CROSSING, BRUSHING = 5000, 500, 60, 25
PASSES = 6


@dataclass(frozen=True)
class Place:
    box: Array
    line_end: Array | None


def _nearest(boxes: Array, spots: Array) -> Array:
    """The spot of each box that is nearest to each spot."""
    return np.clip(spots, boxes[..., :2], boxes[..., 2:])


def _gaps(boxes: Array, spots: Array) -> Array:
    return np.linalg.norm(_nearest(boxes[:, None], spots[None]) - spots, axis=-1)


def _overlaps(boxes: Array, others: Array) -> NDArray[np.int_]:
    one, other = boxes[:, None], others[None]
    return ((one[..., :2] < other[..., 2:]) & (other[..., :2] < one[..., 2:])).all(axis=-1).sum(axis=1)


def _struck(lines: Array, boxes: Array) -> NDArray[np.bool_]:
    """For each line and each box, whether the line runs through it. A line is its two ends."""
    start, run = lines[:, None, 0], (lines[:, 1] - lines[:, 0])[:, None] + 1e-9
    low, high = (boxes[None, :, :2] - start) / run, (boxes[None, :, 2:] - start) / run
    return np.minimum(low, high).max(axis=-1).clip(min=0) < np.maximum(low, high).min(axis=-1).clip(max=1)


def _crossings(lines: Array, others: Array) -> NDArray[np.int_]:
    def parts(knives: Array, cut: Array) -> NDArray[np.bool_]:
        along, ends = (knives[:, 1] - knives[:, 0])[:, None, None], cut[None] - knives[:, None, None, 0]
        return (along[..., 0] * ends[..., 1] - along[..., 1] * ends[..., 0]).prod(axis=-1) < 0

    return (parts(lines, others) & parts(others, lines).T).sum(axis=1)


class _Options:
    """The places for one name, and what each costs wherever the other names go."""

    def __init__(self, spot: Array, size: Array, others: Array, bars: Array, frame: Array) -> None:
        angles = np.linspace(0, 2 * np.pi, DIRECTIONS, endpoint=False)
        directions = np.tile(np.stack([np.cos(angles), np.sin(angles)], axis=1), (len(REACHES), 1))
        reaches = np.repeat(REACHES, DIRECTIONS)
        centres = spot + directions * reaches[:, None] + (2 * directions).clip(-1, 1) * size / 2
        self.boxes = np.hstack([centres - size / 2, centres + size / 2])
        self.lines = np.stack([np.broadcast_to(spot, centres.shape), _nearest(self.boxes, spot)], axis=1)
        self.needs_line = reaches > REACHES[0]

        clearance = _gaps(self.boxes, others).min(axis=1, initial=np.inf)
        is_outside = (self.boxes[:, :2] < frame[:2]).any(axis=1) | (self.boxes[:, 2:] > frame[2:]).any(axis=1)
        is_misleading = clearance < np.where(self.needs_line, REACHES[0] + 2, UNMISTAKABLE)
        markers = np.hstack([others - MARKER_RADIUS, others + MARKER_RADIUS])
        self.costs = (
            reaches
            + COVERING * (is_outside | is_misleading)
            + CROSSING * (_struck(self.lines, markers).sum(axis=1) + _overlaps(self.boxes, bars))
            + BRUSHING * (clearance < UNMISTAKABLE)
            - directions.sum(axis=1)  # of equals, above and to the right
        )

    def best(self, boxes: Array, lines: Array) -> int:
        """Beside other names that have these boxes and lines."""
        strikes = _struck(self.lines, boxes).sum(axis=1) + _struck(lines, self.boxes).sum(axis=0)
        flaws = COVERING * _overlaps(self.boxes, boxes) + STRIKING * strikes + CROSSING * _crossings(self.lines, lines)
        return int((self.costs + flaws).argmin())


def place(spots: Array, sizes: Array, bars: Array, frame: Array) -> list[Place]:
    """For names of these widths and heights. `bars` are the boxes of the error bars."""
    options = [
        _Options(spot, size, np.delete(spots, number, axis=0), bars, frame)
        for number, (spot, size) in enumerate(zip(spots, sizes, strict=True))
    ]
    # The most hemmed in choose first. Then each may move, now that it knows where the rest are.
    order = sorted(range(len(options)), key=lambda number: -np.median(options[number].costs))
    chosen: dict[int, int] = {}
    for number in order * PASSES:
        rest = [(options[other], at) for other, at in chosen.items() if other != number]
        boxes = np.reshape([each.boxes[at] for each, at in rest], (-1, 4))
        chosen[number] = options[number].best(boxes, np.reshape([each.lines[at] for each, at in rest], (-1, 2, 2)))
    final = [(options[number], at) for number, at in sorted(chosen.items())]
    return [Place(each.boxes[at], each.lines[at, 1] if each.needs_line[at] else None) for each, at in final]
