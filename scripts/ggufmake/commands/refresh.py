from pathlib import Path

import click

from ggufmake import config, console, paths, records
from ggufmake.commands import options
from ggufmake.driver import launch


@click.command()
@click.argument("models", nargs=-1)
@options.config_files
def refresh(models: tuple[str, ...], config_files: tuple[Path, ...]) -> None:
    """Move models to the newest commits of their branches: by default, all that have been downloaded."""
    settings, movable = config.load(config_files), list[str]()
    for name in models or settings.models:
        entry = settings.entry(name)
        sources = {paths.REVISION: entry, paths.ADAPTER_REVISION: entry.adapter}
        on_hub = [pattern.format(model=name) for pattern, source in sources.items() if source and not source.is_folder]
        movable += (resolved := [path for path in on_hub if Path(path).exists() or records.load(path)])
        if models and not resolved:
            console.say(f"{name} has no recorded commit to move.")
    if movable:
        launch.make(movable, [*launch.options(config_files, None), "--quiet", "all", "--force"])
