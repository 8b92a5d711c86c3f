"""Starts Snakemake on this workflow."""

import argparse
import json
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ggufmake import config, files, paths


def config_files(arguments: list[str]) -> list[Path]:
    """The configs that some Snakemake arguments name."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--configfile", "--configfiles", type=Path, nargs="+", default=[])
    return parser.parse_known_args(arguments)[0].configfile


def become_snakemake(arguments: list[str]) -> None:
    """Runs it in this process, which then exits."""
    from snakemake.cli import main

    for path in config_files(arguments):  # Snakemake reads them first, and its errors name no line
        config.read(path)
    main(["--snakefile", str(paths.WORKFLOW / "Snakefile"), *arguments])


def make(targets: Iterable[str | Path], options: list[str]) -> None:
    """Brings targets up to date and returns. If that fails, the run has said why, and this process exits too."""
    command = [sys.executable, "-P", "-m", "ggufmake.cli", *options, "--", *map(str, targets)]
    if status := subprocess.run(command).returncode:
        sys.exit(status)


def as_options(settings: dict[str, Any]) -> list[str]:
    """Options that run the workflow with this config. It goes in a file that stays: cluster jobs read it again."""
    path = paths.WORK / "configs" / f"{files.digest(settings)}.json"
    files.write_text(path, json.dumps(settings, ensure_ascii=False))
    return ["--configfile", str(path)]
