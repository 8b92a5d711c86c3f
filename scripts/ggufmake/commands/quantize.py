import itertools
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import click

from ggufmake import paths, results
from ggufmake.commands import options, unconfigured
from ggufmake.driver import ending, launch
from ggufmake.errors import UserError

IMATRIX_SUFFIXES = (".gguf", ".dat", ".imatrix")


class _Command(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """--imatrix takes a file or nothing, so a type or a source may follow it."""

        def is_file(word: str) -> bool:
            return word.lower().endswith(IMATRIX_SUFFIXES) or Path(word).is_file()

        pairs = itertools.zip_longest(args, args[1:], fillvalue="")
        words = ["--imatrix=true" if word == "--imatrix" and not is_file(after) else word for word, after in pairs]
        return super().parse_args(ctx, words)


@click.command(cls=_Command, context_settings=options.PASSING_ON, options_metavar="SOURCE [TYPE...] [OPTIONS]")
@click.option("--revision", help="A branch, tag or commit of a Hub model.")
@click.option("--name", help="The model's name in file names; by default the last part of SOURCE.")
@click.option("--imatrix", metavar="[FILE]", help="Use an importance matrix for every type: a new one, or yours.")
@click.option("--size", "sizes", metavar="SIZE", multiple=True, help="Tune the best file of this size, as 4GB.")
@click.option("--calibration-text", metavar="FILE", help="The text for --imatrix and --size; by default the model's.")
@click.option("--adapter", metavar="SOURCE", help="A PEFT LoRA to merge in. The files are named after it.")
@click.option("--merge/--no-merge", default=True, help="With --no-merge, the adapter becomes a GGUF of its own.")
@click.option("--text-only", is_flag=True, help="Leave out the vision or audio part of a model.")
@click.option("--report", is_flag=True, help="Measure the files too, and say which one to use.")
@click.option("--small-disk", is_flag=True, help="Delete the download and the unquantized file once they have served.")
@options.as_json
@options.passed_on
def quantize(
    imatrix: str | None, report: bool, small_disk: bool, as_json: bool, passed: tuple[str, ...], **given: Any
) -> None:
    """Build and try a Hub model, a folder or an adapter, with no config. Any other option goes to Snakemake.

    A TYPE is one of llama.cpp's, as q4_k_m, a variant, as q4_k_l, or a set: usual, static, full or large_heads.
    """
    words = list(itertools.takewhile(lambda word: not word.startswith("-"), passed))
    if not words or not words[0]:
        raise UserError("Name a source.", "For example: ggufmake quantize HuggingFaceTB/SmolLM2-135M-Instruct q4_k_m")
    (source, *types), rest = words, list(passed[len(words) :])
    request = unconfigured.Request(source, types, imatrix=imatrix == "true" or imatrix or False, **given)
    overrides = {"small_disk": True} if small_disk else {} if report else None
    chosen = unconfigured.choose(request, launch.config_files(rest), overrides)
    if chosen.is_configured:
        targets = [paths.QUANT_SUMMARY.format(model=chosen.name, quant=quant) for quant in chosen.quants]
    else:
        targets = [pattern.format(model=chosen.name) for pattern in (paths.SUMMARY, *[paths.REPORT] * report)]
    made = partial(ending.products, chosen.settings, chosen.name, chosen.quants)
    ending.answer.as_json = as_json
    ending.answer.files = lambda: made() + [paths.REPORT.format(model=chosen.name)] * report
    ending.answer.description = lambda: asdict(results.gather(chosen.name, chosen.quants, made(), report))
    ending.answer.afterwards = partial(unconfigured.remember, chosen)
    launch.become_snakemake([*rest, *launch.options(chosen.config_files, None), "--", *targets])
