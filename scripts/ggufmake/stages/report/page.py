"""Fills in the page. The template escapes everything but our own charts, so a model's words stay text."""

from dataclasses import dataclass
from pathlib import Path

import jinja2
from markupsafe import Markup

from ggufmake import console
from ggufmake.measurements import Estimate
from ggufmake.stages.imatrix import coverage
from ggufmake.stages.report import charts, tables, tensor_map
from ggufmake.stages.report.contents import Report
from ggufmake.stages.report.gathering import SPEEDS

TEMPLATE = Path(__file__).with_name("page.html")


@dataclass(frozen=True)
class Chart:
    title: str
    svg: Markup


@dataclass(frozen=True)
class CheckRow:
    name: str
    result: str
    details: list[str]
    types: list[str]


def _charts(report: Report) -> list[Chart]:
    entries, drawn = report["files"], list[Chart]()

    def add(title: str, figures: list[Estimate], y_label: str, logarithmic: bool = False) -> None:
        points = [
            charts.Point(entry["type"], entry["size"], figure["value"], figure["error"], figure["best_trade_off"])
            for entry, figure in zip(entries, figures, strict=True)
        ]
        svg = charts.draw(f"chart{len(drawn)}", points, report["recommendation"]["type"], y_label, logarithmic)
        drawn.append(Chart(title, Markup(svg)))

    for text in report["texts"]:
        scores = [entry["quality"][text] for entry in entries]
        figures: list[Estimate] = [{**score["kl"], "best_trade_off": score["best_trade_off"]} for score in scores]
        add(f"Quality on the text {text}", figures, "mean KL divergence (lower is better)", True)
    for kind in SPEEDS:
        add(f"{kind.capitalize()} speed", [entry["speed"][kind] for entry in entries], "tokens per second")
    return drawn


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
        charts=_charts(report),
        checks=_checks(report),
        gaps=coverage.describe(report["imatrix"]) if report["imatrix"] else [],
        lay_out=tensor_map.lay_out,
        tables=tables,
        report=report,
    )
