"""Draws a measurement against file size: as SVG for a page to hold inline, or as PNG for a model card."""

import io
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, NullLocator

from ggufmake.measurements import AnyScore, Estimate
from ggufmake.stages.evaluate.comparison import distance
from ggufmake.stages.report import labels
from ggufmake.stages.report.contents import FileEntry

BEST, BEATEN, CHOSEN = "#1f5fa8", "#6b7480", "#c2410c"
# A file that equals the original has no divergence, which a logarithmic axis could not show.
LOG_FLOOR = 1e-6
DOTS_PER_INCH = 72  # so that a dot is a printer's point
STYLE: Any = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 11,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": BEATEN,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e8eaed",
}
MARGINS = {"left": 62, "right": 8, "top": 8, "bottom": 40}
# What the browser's font may need beyond the one that we measure.
NAME_PADDING = (4, 1)
X_MARGIN = 0.1
# So many files within this share of the sizes' range are a crowd.
CROWD, CROWDED_SHARE = 5, 0.06
PLAIN_NUMBERS = "{x:g}"


@dataclass(frozen=True)
class Point:
    name: str
    size: int
    value: float
    error: float
    best: bool


@dataclass(frozen=True)
class Chart:
    """`points` go by size."""

    points: list[Point]
    chosen: str
    y_label: str
    logarithmic: bool = False


def dimensions(points: int) -> tuple[int, int]:
    """More files need more room. A report page fits three, two or one of these side by side."""
    return (360, 290) if points <= 5 else (560, 380) if points <= 12 else (1140, 480 + 8 * max(0, points - 24))


def points_of(entries: Sequence[FileEntry], figures: Sequence[Estimate]) -> list[Point]:
    return [
        Point(entry["type"], entry["size"], figure["value"], figure["error"], figure["best_trade_off"])
        for entry, figure in zip(entries, figures, strict=True)
    ]


def quality(entries: Sequence[FileEntry], scores: Sequence[AnyScore], chosen: str) -> Chart:
    figures: list[Estimate] = [{**distance(score), "best_trade_off": score["best_trade_off"]} for score in scores]
    measure = "mean KL divergence" if "kl" in scores[0] else "1 − mean cosine"
    return Chart(points_of(entries, figures), chosen, f"{measure} (lower is better)", logarithmic=True)


def _label(axes: Axes, chart: Chart, spots: Mapping[str, tuple[float, float]]) -> None:
    texts = []
    for name in spots:
        style: dict[str, Any] = {"color": CHOSEN, "weight": "bold"} if name == chart.chosen else {}
        texts.append(axes.text(0, 0, name, ha="center", va="center", gid=f"name-{name}", **style))
    to_dots, to_data = axes.transData.transform, axes.transData.inverted().transform
    places = np.array([*spots.values()])
    errors = np.array([(0, point.error) for point in chart.points])
    ends = [to_dots(np.maximum(places + sign * errors, LOG_FLOOR)) + np.array([3 * sign, 0]) for sign in (-1, 1)]
    sizes = np.array([text.get_window_extent().size for text in texts]) + NAME_PADDING
    found = labels.place(to_dots(places), sizes, np.hstack(ends), np.array(axes.get_window_extent().extents))
    for (name, spot), text, place in zip(spots.items(), texts, found, strict=True):
        text.set_position(tuple(to_data((place.box[:2] + place.box[2:]) / 2)))
        if place.line_end is not None:
            across, up = zip(spot, to_data(place.line_end), strict=True)
            colour = CHOSEN if name == chart.chosen else "#1c2128"
            axes.add_artist(Line2D(across, up, color=colour, linewidth=0.6, zorder=1.9, gid=f"line-{name}"))


def _is_crowded(sizes: Sequence[float]) -> bool:
    """In a narrow model most types fall back to the same few, and so to nearly one size."""
    logs = np.log(sizes)
    spans = logs[CROWD - 1 :] - logs[: max(0, len(logs) - CROWD + 1)]
    return bool((spans < CROWDED_SHARE * np.ptp(logs)).any())


def _stretch(axes: Axes, sizes: Sequence[float]) -> None:
    """Half of the axis goes by size, and half is shared equally among the gaps between files."""
    known = np.unique(sizes)
    places = (np.log(known / known[0]) / np.log(known[-1] / known[0]) + np.linspace(0, 1, len(known))) / 2
    known, places = np.r_[0.99 * known[0], known, 1.01 * known[-1]], np.r_[-X_MARGIN, places, 1 + X_MARGIN]
    to_place, to_size = partial(np.interp, xp=known, fp=places), partial(np.interp, xp=places, fp=known)
    axes.set_xscale("function", functions=(to_place, to_size))
    axes.set_xlim(known[0], known[-1])
    ticks = {float(f"{size:.3g}") for size in np.interp(np.linspace(0, 1, 7), places, known)}
    axes.set_xticks([tick for tick in ticks if known[0] < tick < known[-1]])
    axes.set_xlabel(f"{axes.get_xlabel()} (stretched where files crowd)")


def _scale_sizes(axes: Axes, sizes: Sequence[float]) -> None:
    axes.margins(x=X_MARGIN)
    if _is_crowded(sizes):
        _stretch(axes, sizes)
    elif max(sizes) > 2.5 * min(sizes):
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(MaxNLocator(6) if max(sizes) < 6 * min(sizes) else LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter(PLAIN_NUMBERS)
    axes.set_xlim(axes.get_xlim())  # so that it stays put under the names


def _scale_values(axes: Axes, chart: Chart, values: Sequence[float]) -> None:
    if chart.logarithmic:
        axes.set_yscale("log")
        room = max(2, (max(values) / min(values)) ** 0.15)
        axes.set_ylim(min(values) / room, max(values) * room)
        axes.yaxis.set_major_locator(LogLocator(subs=(1,) if max(values) > 300 * min(values) else (1, 2, 5)))
        axes.yaxis.set_major_formatter(PLAIN_NUMBERS)
        axes.yaxis.set_minor_formatter(NullFormatter())
    else:
        highest = max(point.value + point.error for point in chart.points)
        axes.set_ylim(0 if len(values) <= CROWD else max(0, min(values) - highest / 5), 1.2 * highest)


def _plot(axes: Axes, chart: Chart) -> None:
    points = chart.points
    unit, divisor = ("GB", 1e9) if points[-1].size >= 1e9 else ("MB", 1e6)
    spots = {point.name: (point.size / divisor, max(point.value, LOG_FLOOR)) for point in points}
    axes.plot(*zip(*(spots[point.name] for point in points if point.best), strict=True), color=BEST, lw=3, alpha=0.12)
    for point in sorted(points, key=lambda point: point.name == chart.chosen):  # that one goes on top
        colour = CHOSEN if point.name == chart.chosen else BEST if point.best else BEATEN
        face = colour if point.best else "white"
        bars = axes.errorbar(*spots[point.name], point.error, fmt="o", color=colour, mfc=face, ms=6, capsize=3, lw=1)
        bars.lines[0].set_gid(f"{'best' if point.best else 'beaten'}-{point.name}")
        bars.lines[2][0].set_gid(f"error-{point.name}")
    axes.set(xlabel=f"file size, {unit}", ylabel=chart.y_label)
    sizes, values = zip(*spots.values(), strict=True)
    _scale_sizes(axes, sizes)
    _scale_values(axes, chart, values)
    _label(axes, chart, spots)


def _rendered(chart: Chart, size: tuple[int, int], salt: str, **saving: Any) -> bytes:
    output, (width, height) = io.BytesIO(), size
    with matplotlib.rc_context(matplotlib.rcParamsDefault | STYLE | {"svg.hashsalt": salt}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # a browser has fonts for the scripts that matplotlib's lacks
        figure = Figure(figsize=(width / DOTS_PER_INCH, height / DOTS_PER_INCH), dpi=DOTS_PER_INCH)
        left, right = MARGINS["left"] / width, 1 - MARGINS["right"] / width
        figure.subplots_adjust(left, MARGINS["bottom"] / height, right, 1 - MARGINS["top"] / height)
        _plot(figure.add_subplot(), chart)
        figure.savefig(output, **saving)
    return output.getvalue()


def svg(chart: Chart, key: str) -> str:
    """`key` prefixes the chart's ids, which share one page with those of the others."""
    anonymous = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    text = _rendered(chart, dimensions(len(chart.points)), key, format="svg", metadata=anonymous).decode()
    return re.sub(r'( id="|href="#|url\(#)', rf"\g<1>{key}-", text[text.index("<svg") :])


def png(chart: Chart) -> bytes:
    """For a column of text, at twice the screen's resolution."""
    size = (720, 360) if len(chart.points) <= 12 else (820, 560)
    return _rendered(chart, size, "", format="png", dpi=2 * DOTS_PER_INCH, metadata={"Software": None})
