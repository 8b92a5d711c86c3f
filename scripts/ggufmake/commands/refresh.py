from pathlib import Path

import click

from ggufmake import config, console, paths, records
from ggufmake.commands import options
from ggufmake.driver import configuring, launch
from ggufmake.llama import checkout


@click.command()
@click.argument("models", nargs=-1)
@click.option("--llama-cpp", is_flag=True, help="Move llama.cpp's git source, and no model unless one is named.")
@options.config_files
def refresh(models: tuple[str, ...], llama_cpp: bool, config_files: tuple[Path, ...]) -> None:
    """Move to the newest commits of their branches: by default every downloaded model, and a llama.cpp from git."""
    settings, movable = configuring.load(config_files), list[str]()
    if (llama_cpp or not models) and isinstance(source := settings.llama_cpp.source, config.GitSource):
        checkout.remember(source, tree := checkout.fetch(source.git, source.revision))
        console.say(f"llama.cpp: {source.revision} is commit {tree.commit}")
    elif llama_cpp:
        console.say("llama.cpp has no commit to move: `llama_cpp.source` names no git repository.")
    for name in models or (() if llama_cpp else settings.models):
        entry = settings.entry(name)
        sources = {paths.REVISION: entry, paths.ADAPTER_REVISION: entry.adapter}
        on_hub = [pattern.format(model=name) for pattern, source in sources.items() if source and not source.is_folder]
        movable += (resolved := [path for path in on_hub if Path(path).exists() or records.load(path)])
        if models and not resolved:
            console.say(f"{name} has no recorded commit to move.")
    if movable:
        launch.make(movable, [*launch.options(config_files, None), "--quiet", "all", "--force"])
