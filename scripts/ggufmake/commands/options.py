"""The options that several commands share."""

from pathlib import Path

import click

lazy from ggufmake.driver import launch

PATH = click.Path(path_type=Path)
# For a command that hands every option that it does not know to Snakemake.
PASSING_ON = {"ignore_unknown_options": True}

config_files = click.option(
    "--configfile", "config_files", type=PATH, multiple=True, help="The config; by default config.yaml."
)
cores = click.option("-j", "--cores", type=click.IntRange(min=1), help="How many cores to use; by default all.")
dry_run = click.option("-n", "--dry-run", is_flag=True, help="Only list what would change.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
passed_on = click.argument("passed", nargs=-1, type=click.UNPROCESSED, metavar="")


def _heed_verbose(_context: click.Context, _option: click.Parameter, is_given: bool) -> None:
    if is_given:
        launch.verbosity[:] = ["--verbose", "--quiet", "host"]  # which replaces the command's own --quiet


verbose = click.option(
    "--verbose", is_flag=True, expose_value=False, callback=_heed_verbose, help="Show Snakemake's own output."
)
