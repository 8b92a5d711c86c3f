"""Write a commented config to start from."""

import argparse
from pathlib import Path

from ggufmake import config, console, files
from ggufmake.errors import UserError


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("ggufmake init", description=__doc__)
    parser.add_argument("file", type=Path, nargs="?", default=Path("config.yaml"))
    path = parser.parse_args(arguments).file
    if path.exists():
        raise UserError(f"{path} already exists.", "Edit it, or name another file: ggufmake init other.yaml")
    files.write_text(path, files.read_text(config.SHIPPED))
    console.say(f"Wrote {path}. Put your models in it, then run: ggufmake --configfile {path}")
