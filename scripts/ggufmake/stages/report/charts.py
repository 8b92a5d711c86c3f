"""Draws a measurement against file size, as SVG for a page to hold inline."""

import io
import re
from dataclasses import dataclass
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter
from matplotlib.transforms import Bbox

BEST, BEATEN, CHOSEN = "#1f5fa8", "#6b7480", "#c2410c"
# A file that equals the original has no divergence, which a logarithmic axis could not show.
LOG_FLOOR = 1e-6
STYLE: Any = {
    "svg.fonttype": "none",
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": BEATEN,
    "axes.grid": True,
    "grid.color": "#e8eaed",
}
# Where a label may go, in points from its marker, and the corner by which it hangs there.
PLACES = [
    (x, y * reach, "left" if x > 0 else "right", "bottom" if y > 0 else "top")
    for reach in (1, 3.5, 6)
    for x, y in ((6, 4), (-6, -4), (6, -4), (-6, 4))
]


@dataclass(frozen=True)
class Point:
    name: str
    size: int
    value: float
    error: float
    best: bool


def _label(axes: Axes, spots: dict[str, tuple[float, float]], chosen: str) -> None:
    """Gives each name the first place that is inside the frame and clear of the markers and the names before it."""
    taken = [Bbox.from_bounds(x - 5, y - 5, 10, 10) for x, y in axes.transData.transform(list(spots.values()))]
    frame = axes.get_window_extent()

    def clashes(label: Text) -> int:
        box = label.get_window_extent()
        return box.count_overlaps(taken) + 4 - frame.count_contains(box.corners())

    for name, spot in spots.items():
        style: dict[str, Any] = {"color": CHOSEN, "weight": "bold"} if name == chosen else {}
        tries = [
            axes.annotate(name, spot, (x, y), textcoords="offset points", ha=across, va=up, size=9, **style)
            for x, y, across, up in PLACES
        ]
        kept = min(tries, key=clashes)
        taken.append(kept.get_window_extent())
        for label in tries:
            if label is not kept:
                label.remove()


def _plot(axes: Axes, points: list[Point], chosen: str, logarithmic: bool) -> None:
    unit, divisor = ("GB", 1e9) if points[-1].size >= 1e9 else ("MB", 1e6)
    spots = {point.name: (point.size / divisor, max(point.value, LOG_FLOOR)) for point in points}
    axes.plot(*zip(*(spots[point.name] for point in points if point.best), strict=True), color=BEST, lw=1, alpha=0.4)
    for point in points:
        colour = CHOSEN if point.name == chosen else BEST if point.best else BEATEN
        face = colour if point.best else "white"
        bars = axes.errorbar(*spots[point.name], point.error, fmt="o", color=colour, mfc=face, ms=5, capsize=5, lw=1)
        bars.lines[0].set_gid(f"{'best' if point.best else 'beaten'}-{point.name}")
        bars.lines[2][0].set_gid(f"error-{point.name}")
    axes.set_xlabel(f"file size, {unit}")
    values = [value for _, value in spots.values()]
    if logarithmic:
        axes.set_yscale("log")
        axes.set_ylim(min(values) / 2, max(values) * 2)
        axes.yaxis.set_major_locator(LogLocator(subs=(1,) if max(values) > 300 * min(values) else (1, 2, 5)))
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axes.yaxis.set_minor_formatter(NullFormatter())
    else:
        axes.set_ylim(0, 1.2 * max(point.value + point.error for point in points))
    axes.margins(x=0.15)
    axes.figure.draw_without_rendering()  # type: ignore[union-attr]
    _label(axes, spots, chosen)


def draw(key: str, points: list[Point], chosen: str, y_label: str, logarithmic: bool = False) -> str:
    """`points` go by size. `key` prefixes the chart's ids, which share one page with those of the others."""
    output = io.StringIO()
    with matplotlib.rc_context(matplotlib.rcParamsDefault | STYLE | {"svg.hashsalt": key}):
        figure = Figure(figsize=(4.6, 3.6), dpi=72)
        figure.subplots_adjust(left=0.17, right=0.98, top=0.97, bottom=0.14)
        _plot(figure.add_subplot(ylabel=y_label), points, chosen, logarithmic)
        figure.savefig(output, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    svg = output.getvalue()
    return re.sub(r'( id="|href="#|url\(#)', rf"\g<1>{key}-", svg[svg.index("<svg") :])
