"""Move models to the newest commits of their branches."""

import argparse
from pathlib import Path

from ggufmake import config, console, download, paths
from ggufmake.run import hooks


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("ggufmake refresh", description=__doc__)
    parser.add_argument("models", nargs="*", help="by default, all that have been downloaded")
    parser.add_argument("--configfile", type=Path, action="append", default=[])
    options = parser.parse_args(arguments)
    settings = config.load(options.configfile)
    hooks.take_folder()
    for name in options.models or settings.models:
        entry = settings.entry(name)
        sources = {paths.REVISION: entry, paths.ADAPTER_REVISION: entry.adapter}
        records = {Path(pattern.format(model=name)): source for pattern, source in sources.items()}
        movable = {
            path: source for path, source in records.items() if source and not source.is_folder and path.exists()
        }
        for record, source in movable.items():
            download.resolve(source.source, source.revision, record)
        if options.models and not movable:
            console.say(f"{name} has no recorded commit to move.")
