"""Fills in the page. The template escapes everything but our own charts, so a model's words stay text."""

from dataclasses import dataclass
from pathlib import Path

import jinja2
from markupsafe import Markup

from ggufmake import console
from ggufmake.stages.imatrix import coverage
from ggufmake.stages.report import charts, tables, tensor_map
from ggufmake.stages.report.contents import Report
from ggufmake.stages.report.gathering import rates

TEMPLATE = Path(__file__).with_name("page.html")


@dataclass(frozen=True)
class Figure:
    title: str
    svg: Markup


@dataclass(frozen=True)
class CheckRow:
    name: str
    result: str
    details: list[str]
    types: list[str]


def _figures(report: Report) -> list[Figure]:
    entries, chosen, drawn = report["files"], report["recommendation"]["type"], dict[str, charts.Chart]()
    for text in report["texts"]:
        scores = [entry["quality"][text] for entry in entries]
        drawn[f"Quality on the text {text}"] = charts.quality(entries, scores, chosen)
    for kind in rates(entries[0]["speed"]):
        points = charts.points_of(entries, [rates(entry["speed"])[kind] for entry in entries])
        drawn[f"{kind.capitalize()} speed"] = charts.Chart(points, chosen, "tokens per second")
    return [
        Figure(title, Markup(charts.svg(chart, f"chart{number}")))
        for number, (title, chart) in enumerate(drawn.items())
    ]


def _checks(report: Report) -> list[CheckRow]:
    """Each outcome once, with the files that had it: most checks are of the conversion that they all share."""
    outcomes: dict[tuple[str, ...], CheckRow] = {}
    for entry in report["files"]:
        for name, check in entry["checks"].items():
            details = [
                f"{key.replace('_', ' ')}: {', '.join(map(str, value)) if isinstance(value, list) else value}"
                for key, value in check.items()
                if key != "result" and value not in ([], None)
            ]
            outcome = CheckRow(name.replace("_", " "), check["result"], details, [])
            outcomes.setdefault((name, check["result"], *details), outcome).types.append(entry["type"])
    return list(outcomes.values())


def render(report: Report) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(size=console.size, inert=console.inert, shade=tensor_map.shade)
    return environment.from_string(TEMPLATE.read_text(encoding="utf-8")).render(
        report,
        charts=_figures(report),
        chart_width=charts.dimensions(len(report["files"]))[0],
        checks=_checks(report),
        gaps=coverage.describe(report["imatrix"]) if report["imatrix"] else [],
        lay_out=tensor_map.lay_out,
        tables=tables,
        report=report,
    )
