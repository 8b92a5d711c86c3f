"""ggufmake: Snakemake with this workflow, from any folder.

  ggufmake [SNAKEMAKE OPTIONS] [TARGET...]       build targets, or everything in the config
  ggufmake quantize SOURCE [TYPE...] [OPTIONS]   build and try a Hub model or a folder, with no config
  ggufmake init [FILE]                           write a commented config to start from
  ggufmake refresh [MODEL...]                    move models that follow a branch to its newest commit

Targets:
  models/gguf/MODEL.gguf                         the unquantized file
  models/gguf/MODEL-TYPE.gguf                    a quantized file, such as MODEL-q4_k_m.gguf
  models/reports/MODEL/summary.txt               every configured type of a model, inspected and tried
  test_llama_cpp                                 llama.cpp's own quantization tests

Common options are -n (dry run), -j CORES and --configfile FILE. `snakemake --help` lists them all.
"""

import argparse
import itertools
import json
import sys
from collections.abc import Callable
from pathlib import Path

from ggufmake import config, console, files, paths
from ggufmake.errors import UserError


def snakemake(arguments: list[str]) -> None:
    from snakemake.cli import main

    arguments = ["--snakefile", str(paths.WORKFLOW / "Snakefile"), *arguments]
    if any(argument.startswith("--configfile") for argument in arguments):
        for path in _config_files(arguments):  # Snakemake reads them first, and its errors name no line
            config.read(path)
    main(arguments)


def _config_files(arguments: list[str]) -> list[Path]:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--configfile", "--configfiles", type=Path, nargs="+", default=[])
    return parser.parse_known_args(arguments)[0].configfile


def quantize(arguments: list[str]) -> None:
    words = list(itertools.takewhile(lambda word: not word.startswith("-"), arguments))
    if not words:
        raise UserError("Name a source.", "For example: ggufmake quantize HuggingFaceTB/SmolLM2-135M-Instruct q4_k_m")
    parser = argparse.ArgumentParser("ggufmake quantize", add_help=False, allow_abbrev=False)
    parser.add_argument("--revision", default="main")
    parser.add_argument("--name")
    options, rest = parser.parse_known_args(arguments[len(words) :])
    entry = config.ModelEntry(source=words[0], revision=options.revision)
    name = options.name or (Path(entry.source).resolve() if entry.is_folder else Path(entry.source)).name
    settings = {
        "models": {name: {"source": entry.source, "revision": entry.revision}},
        "quants": [config.known_type(word) for word in words[1:]] or config.read(config.SHIPPED)["quants"],
    }
    if entry.is_folder and Path.cwd().is_relative_to(Path(entry.source).resolve()):
        raise UserError("That would write into the source folder.", "Run the command from a folder outside it.")
    # A file that stays, because cluster jobs read the config again.
    path = paths.WORK / "configs" / f"{files.digest(settings)}.json"
    files.write_text(path, json.dumps(settings))
    snakemake(["--configfile", str(path), "--snakefile", str(paths.WORKFLOW / "Snakefile"), *rest])


def init(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("ggufmake init", description="Write a commented config to start from.")
    parser.add_argument("file", type=Path, nargs="?", default=Path("config.yaml"))
    path = parser.parse_args(arguments).file
    if path.exists():
        raise UserError(f"{path} already exists.", "Edit it, or name another file: ggufmake init other.yaml")
    files.write_text(path, files.read_text(config.SHIPPED))
    console.say(f"Wrote {path}. Put your models in it, then run: ggufmake --configfile {path}")


def refresh(arguments: list[str]) -> None:
    from ggufmake import download
    from ggufmake.errors import nearest
    from ggufmake.run import hooks

    parser = argparse.ArgumentParser("ggufmake refresh", description="Move models to their branches' newest commits.")
    parser.add_argument("models", nargs="*", help="by default, all that have been downloaded")
    parser.add_argument("--configfile", type=Path, action="append", default=[])
    options = parser.parse_args(arguments)
    models = config.load(options.configfile).models
    hooks.take_folder()
    for name in options.models or models:
        if name not in models:
            raise UserError(f"The config has no model {name}.", nearest(name, models))
        record = Path(paths.REVISION.format(model=name))
        if record.exists() and not models[name].is_folder:
            download.resolve(models[name].source, models[name].revision, record)
        elif options.models:
            console.say(f"{name} has no recorded commit to move.")


COMMANDS: dict[str, Callable[[list[str]], None]] = {"quantize": quantize, "init": init, "refresh": refresh}


def main() -> None:
    arguments = sys.argv[1:]
    try:
        if arguments[:1] in (["-h"], ["--help"]) or arguments[1:] in (["-h"], ["--help"]) and arguments[0] == "quantize":
            print(__doc__)
        elif arguments[:1] == ["--version"]:
            from ggufmake.manifest import versions

            print(versions()["ggufmake"])
        elif arguments and arguments[0] in COMMANDS:
            COMMANDS[arguments[0]](arguments[1:])
        else:
            snakemake(arguments)
    except UserError as error:
        sys.exit(f"ggufmake error: {error}")
