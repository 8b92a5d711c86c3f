"""Build and try a Hub model or a folder, with no config. Any other option goes to Snakemake."""

import argparse
import itertools
from pathlib import Path

from ggufmake import config
from ggufmake.errors import UserError
from ggufmake.run import launch


def main(arguments: list[str]) -> None:
    usage = "ggufmake quantize SOURCE [TYPE...] [OPTIONS]"
    parser = argparse.ArgumentParser(usage=usage, description=__doc__, allow_abbrev=False)
    parser.add_argument("--revision", default="main", help="a branch, tag or commit of a Hub model")
    parser.add_argument("--name", help="the model's name in file names; by default the last part of SOURCE")
    words = list(itertools.takewhile(lambda word: not word.startswith("-"), arguments))
    options, rest = parser.parse_known_args(arguments[len(words) :])
    if not words or not words[0]:
        raise UserError("Name a source.", "For example: ggufmake quantize HuggingFaceTB/SmolLM2-135M-Instruct q4_k_m")
    entry = config.ModelEntry(source=words[0], revision=options.revision)
    if entry.is_folder and Path.cwd().is_relative_to(Path(entry.source).resolve()):
        raise UserError("That would write into the source folder.", "Run the command from a folder outside it.")
    name = options.name or (Path(entry.source).resolve() if entry.is_folder else Path(entry.source)).name
    settings = {
        "models": {name: {"source": entry.source, "revision": entry.revision}},
        "quants": [config.known_type(word) for word in words[1:]] or config.read(config.SHIPPED)["quants"],
    }
    launch.become_snakemake([*rest, *launch.as_options(settings)])
