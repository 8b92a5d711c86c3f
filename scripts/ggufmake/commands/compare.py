from pathlib import Path

import click

from ggufmake import console, files
from ggufmake.commands import any_gguf, options
from ggufmake.commands.vetting import side_by_side
from ggufmake.errors import UserError
from ggufmake.llama import isolation
from ggufmake.stages.report import page, tables

# Ends each page, so that a later run knows that it may replace it.
SIGNATURE = "<!-- ggufmake compare -->\n"


@click.command()
@click.argument("chosen", metavar="FILE...", type=options.PATH, nargs=-1, required=True)
@click.option("--text", default="", help="A text to judge them on; by default the model's own writing.")
@click.option("--effort", type=click.FloatRange(0.05, 100), default=1.0, help="Scales the number of tokens.")
@click.option("-o", "--output", type=options.PATH, default="comparison.html", show_default=True, help="The page.")
@options.as_json
@options.config_files
@options.cores
def compare(
    chosen: tuple[Path, ...],
    text: str,
    effort: float,
    output: Path,
    as_json: bool,
    config_files: tuple[Path, ...],
    cores: int | None,
) -> None:
    """Put any GGUFs of one model on the report page. They are measured against the one with the most bits."""
    if output.exists() and not (output.is_file() and output.read_bytes().endswith(SIGNATURE.encode())):
        raise UserError(f"{output} exists, and is not a page of this command's.", "Choose another name with --output.")
    isolation.prepare()
    with any_gguf.quietly():
        build = any_gguf.build_for(chosen[0], config_files, cores)
        opened = (any_gguf.opened(file, build) for file in chosen)
        ggufs = list({gguf.path.resolve(): gguf for gguf in opened}.values())
        for gguf in ggufs:
            gguf.require_model()
            side_by_side.require_one_model(ggufs[0], gguf)
        base = max(ggufs, key=lambda gguf: gguf.bits_per_weight)
        if base.is_quantized:
            base = next(filter(None, (side_by_side.unquantized_parent(gguf, build) for gguf in ggufs)), base)
        if not (others := [gguf for gguf in ggufs if gguf is not base]):
            raise UserError(f"There is nothing to compare {base.path} with.", "Name two files of one model, or more.")
        build.bin("bench")
        with any_gguf.scratch() as scratch:
            report = isolation.call(lambda: side_by_side.measure(base, others, text, effort, build, scratch))
    files.write_text(output, page.render(report) + SIGNATURE)
    if as_json:
        console.print_json(report)
    else:
        print(console.inert(f"{tables.for_console(report)}\nCharts: {output}"))
