"""Free what can be fetched or computed again. Finished files stay, and stay fresh."""

import argparse
import shutil
from collections.abc import Iterator
from pathlib import Path

from ggufmake import config, console, files, paths
from ggufmake.run import hooks


def _intermediates() -> Iterator[Path]:
    """Only downloads: ggufmake keeps each in a folder named after its commit."""
    for folder in paths.HUB.glob("*/" + "[0-9a-f]" * 40):
        weights = (path for path in folder.iterdir() if path.suffix in (".safetensors", ".bin"))
        yield from (path for path in weights if path.stem != "adapter_model")  # small, and nothing stands for it
        yield from folder.glob(".cache")
    yield from Path().glob(paths.WEIGHTS.format(model="*"))
    yield from Path().glob(paths.checked("*"))
    yield from paths.DRAFTS.glob("*")


def _source_folders(settings: config.Config) -> list[Path]:
    """Those of this config, and of any other that has run here."""
    sources = [source for entry in settings.models.values() for source in (entry, entry.adapter) if source]
    records = map(files.read_json, paths.HUB.glob("*snapshot.json"))
    folders = [source.source for source in sources if source.is_folder]
    return [Path(folder).resolve() for folder in folders + [r["folder"] for r in records if not r["commit"]]]


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("ggufmake clean", description=__doc__)
    parser.add_argument("--configfile", type=Path, action="append", default=[])
    parser.add_argument("-n", "--dry-run", action="store_true", help="only list what would go")
    options = parser.parse_args(arguments)
    protected = _source_folders(config.load(options.configfile))
    if not paths.ROOT.is_dir():
        return console.say("There is nothing to clean here.")
    hooks.take_folder()
    doomed = [
        path
        for path in _intermediates()
        if not any(
            path.resolve().is_relative_to(folder) or folder.is_relative_to(path.resolve()) for folder in protected
        )
    ]
    freed = sum(files.disk_used(path, set(), sole_links=True) for path in doomed)
    for path in doomed:
        console.say(f"{'Would remove' if options.dry_run else 'Removing'} {path}")
        if not options.dry_run:
            shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
    return console.say(f"{'That would free' if options.dry_run else 'Freed'} {console.size(freed)}.")
