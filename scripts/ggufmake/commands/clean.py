from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import click

from ggufmake import config, console, files, paths
from ggufmake.commands import options
from ggufmake.driver import configuring, hooks
from ggufmake.errors import UserError
from ggufmake.hub import downloads
from ggufmake.source import selection
from ggufmake.source.snapshot import Snapshot


def _source_folders(settings: config.Config) -> set[Path]:
    """Those of this config, and of any other that has run here."""
    sources = [source for entry in settings.models.values() for source in (entry, entry.adapter) if source]
    folders = [source.source for source in sources if source.is_folder]
    for path in paths.HUB.glob("*snapshot.json"):
        with suppress(UserError, TypeError):
            snapshot = Snapshot.read(path)
            folders += [] if snapshot.commit else [snapshot.folder]
    return {Path(folder).resolve() for folder in folders}


def _intermediates(sources: set[Path]) -> Iterator[Path]:
    for folder in downloads.folders():
        if folder.resolve() not in sources:
            weights = (path for path in folder.iterdir() if selection.is_weights(path.name))
            yield from [path for path in weights if downloads.is_untouched(path)]
            yield from folder.glob(".cache/huggingface/download/*.incomplete")
    for folder in (paths.SCRATCH, paths.DRAFTS):
        yield from folder.glob("*")


@click.command()
@options.config_files
@options.dry_run
@options.as_json
def clean(config_files: tuple[Path, ...], dry_run: bool, as_json: bool) -> None:
    """Free what can be fetched or computed again. Finished files stay, and stay fresh."""
    sources = _source_folders(configuring.load(config_files))
    if not dry_run and paths.ROOT.is_dir():
        hooks.take_folder()
    doomed = list(_intermediates(sources))
    freed = sum(files.disk_used(path, set(), sole_links=True) for path in doomed)
    for path in doomed:
        console.say(f"{'Would remove' if dry_run else 'Removing'} {path}")
        if not dry_run:
            files.remove(path)
    if as_json:
        console.print_json({"files": doomed, "bytes": freed, "removed": not dry_run})
    elif paths.ROOT.is_dir():
        console.say(f"{'That would free' if dry_run else 'Freed'} {console.size(freed)}.")
    else:
        console.say("There is nothing to clean here.")
