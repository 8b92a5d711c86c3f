"""Stage: answers "which file should I use?" as a page, as JSON and as a table for the console."""

from pathlib import Path

from ggufmake import files, paths
from ggufmake.stages.report import gathering, page, tables


def run(
    origin: Path,
    gguf: list[Path],
    stats: list[Path],
    smoke: list[Path],
    evaluation: list[Path],
    speed: list[Path],
    memory: Path,
    imatrix: list[Path],
    html: Path,
    data: Path,
    text: Path,
) -> None:
    """Write the report on a model's files."""
    sources = [gathering.Sources(*each) for each in zip(gguf, stats, smoke, evaluation, speed, strict=True)]
    report = gathering.gather(origin, sources, memory, imatrix[0] if imatrix else None)
    files.write_text(html, page.render(report))
    files.write_json(data, report)
    files.write_text(
        text,
        f"{tables.for_console(report)}\nAll figures: {paths.REPORT.format(model=report['model'])}\n",
    )
