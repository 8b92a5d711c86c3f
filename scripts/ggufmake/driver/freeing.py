"""With `small_disk`, deletes each large intermediate file once the run has no more use for it."""

from collections.abc import Iterator
from pathlib import Path

from ggufmake import console, paths, records
from ggufmake.config import Config
from ggufmake.driver.freshness import Freshness
from ggufmake.driver.step import Step
from ggufmake.hub import downloads
from ggufmake.source.snapshot import Snapshot

# The manifests, corpora and imatrices stay: they are small, and a rebuild needs them.
CONVERTING_RULES = ("convert", "import_gguf")
MEASURING_RULES = ("sensitivity", "reference")


def _downloaded_weights(config: Config, step: Step, record: Path, freshness: Freshness) -> Iterator[Path]:
    """Never the files of a folder. Two models may share a download."""
    snapshot = Snapshot.read(record)
    sharers = {name for name, entry in config.models.items() if entry.source == snapshot.source} - {step.model}
    awaited = {paths.SNAPSHOT.format(model=name) for name in sharers}
    is_awaited = any(awaited & {*each.inputs, *each.means, *each.outputs} for each in freshness.pending)
    if snapshot.commit and not is_awaited:
        weights = map(snapshot.path, snapshot.weights)
        yield from (path for path in weights if path.is_file() and downloads.is_untouched(path))


def _can_be_made_again(config: Config, model: str) -> bool:
    """Once a source folder has lost its weights, the unquantized file is their only copy."""
    entry = config.models[model]
    for source, pattern in ((entry, paths.SNAPSHOT), (entry.adapter, paths.ADAPTER_SNAPSHOT)):
        if source and source.is_folder:
            record = Path(pattern.format(model=model))
            snapshot = Snapshot.read(record) if record.is_file() else None
            if not snapshot or not all(snapshot.path(name).is_file() for name in snapshot.weights):
                return False
    return True


def _large_files(config: Config, step: Step, path: str, freshness: Freshness) -> Iterator[Path]:
    record = records.load(step.outputs[0])
    if path != step.outputs[0] or not record or record.state(path) is not records.State.WHOLE:
        return
    if step.rule == "download":
        yield from _downloaded_weights(config, step, Path(path), freshness)
    elif step.rule in MEASURING_RULES or (
        step.rule in CONVERTING_RULES and _can_be_made_again(config, step.wildcards["model"])
    ):
        yield Path(path)


def free_what_has_served(config: Config, freshness: Freshness) -> None:
    for step, path in freshness.served() if config.small_disk else ():
        if step.rule in ("download", *CONVERTING_RULES, *MEASURING_RULES):
            doomed = list(_large_files(config, step, path, freshness))
            size = sum(file.stat().st_size for file in doomed)
            for file in doomed:
                file.unlink()
            if doomed:
                what = f"the downloaded weights of {step.model}" if step.rule == "download" else path
                console.say(f"freed   {what} ({console.size(size)})")
