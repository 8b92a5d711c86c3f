"""Starts Snakemake on this workflow."""

import argparse
import io
import json
import subprocess
import sys
from collections.abc import Iterable, Sequence
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

from ggufmake import config, files, paths
from ggufmake.driver import ending, hooks, snakemake_internals
from ggufmake.driver.freshness import Freshness

# What --verbose adds to each run that a command starts.
verbosity: list[str] = []


def config_files(arguments: list[str]) -> list[Path]:
    """The configs that some Snakemake arguments name."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--configfile", "--configfiles", type=Path, nargs="+", default=[])
    return parser.parse_known_args(_with_config_ended(arguments))[0].configfile


def _with_config_ended(arguments: list[str]) -> list[str]:
    """Snakemake takes every word after --configfile for one more config, even a target."""
    for place, word in enumerate(arguments[:-2]):
        if word == "--configfile" and arguments[place + 2].startswith((f"{paths.ROOT}/", "test_llama_cpp")):
            return [*arguments[: place + 2], "--snakefile", str(paths.SNAKEFILE), *arguments[place + 2 :]]
    return arguments


def become_snakemake(arguments: list[str]) -> None:
    """Runs it in this process, which then exits."""
    for path in config_files(arguments):  # Snakemake reads them first, and its errors name no line
        config.read(path)
    ending.answer.as_json |= "--json" in arguments
    passed = [word for word in _with_config_ended(arguments) if word != "--json"]
    snakemake_internals.main(["--snakefile", str(paths.SNAKEFILE), *passed])


def make(targets: Iterable[str | Path], options: list[str]) -> None:
    """Brings targets up to date and returns. If that fails, the run has said why, and this process exits too."""
    command = [sys.executable, "-P", "-m", "ggufmake.cli", *options, *verbosity, "--", *map(str, targets)]
    if status := subprocess.run(command, stdout=subprocess.DEVNULL).returncode:
        sys.exit(status)


def dry_run(targets: Iterable[Path], options: list[str]) -> Freshness:
    """Which of the steps behind some targets must run, and why, even if a real run would refuse to start."""
    with redirect_stdout(io.StringIO()) as log, redirect_stderr(log):
        try:
            become_snakemake([*options, "--dry-run", "--quiet", "all", "--", *map(str, targets)])
        except SystemExit as end:
            failure = end.code if isinstance(end.code, str) else log.getvalue()
    return next((workflow.freshness for workflow in hooks.workflows if workflow.freshness), None) or sys.exit(failure)


def options(configs: Sequence[Path], cores: int | None) -> list[str]:
    """Snakemake's spelling of the options that a command passes on."""
    return [*(["--configfile", *map(str, configs)] if configs else []), *(["-j", str(cores)] if cores else [])]


def stored(settings: dict[str, Any]) -> Path:
    """A config in a file that stays: cluster jobs read it again."""
    path = paths.CONFIGS / f"{files.digest(settings)}.json"
    files.write_text(path, json.dumps(settings, ensure_ascii=False))
    return path


def as_options(settings: dict[str, Any]) -> list[str]:
    """Options that run the workflow with this config."""
    return options([stored(settings)], None)
