from pathlib import Path

import click

from ggufmake import config, console, files
from ggufmake.commands import options
from ggufmake.errors import UserError


@click.command()
@click.argument("file", type=options.PATH, default=config.OF_FOLDER)
def init(file: Path) -> None:
    """Write a commented config to start from."""
    if file.exists():
        raise UserError(f"{file} already exists.", "Edit it, or name another file: ggufmake init other.yaml")
    files.write_text(file, files.read_text(config.SHIPPED))
    console.say(f"Wrote {file}. Put your models in it, then run: ggufmake --configfile {file}")
