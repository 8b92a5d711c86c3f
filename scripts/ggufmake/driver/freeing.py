"""With `small_disk`, deletes each large intermediate file once the run has no more use for it.

The manifests, corpora and imatrices stay: they are small, and a rebuild needs them.
"""

from pathlib import Path

from ggufmake import console, paths, records
from ggufmake.config import Config
from ggufmake.driver.freshness import Freshness
from ggufmake.driver.step import Step
from ggufmake.hub import downloads
from ggufmake.source.snapshot import Snapshot

DOWNLOADING_RULES = ("download", "download_adapter")
CONVERTING_RULES = ("convert", "import_gguf")
PREPARING_RULES = ("pad_vocab", "sensitivity", "reference")
WORTH_A_LINE = 10**6


def _downloaded_weights(config: Config, record: str, freshness: Freshness) -> list[Path]:
    """Never the files of a folder, nor those that another model with the same source has yet to read."""
    snapshot = Snapshot.read(Path(record))
    sharers = {
        pattern.format(model=name)
        for name, entry in config.models.items()
        for source, pattern in ((entry, paths.SNAPSHOT), (entry.adapter, paths.ADAPTER_SNAPSHOT))
        if source and source.source == snapshot.source
    }
    if not snapshot.commit or not sharers.isdisjoint(freshness.needed()):
        return []
    return [path for path in map(snapshot.path, snapshot.weights) if path.is_file() and downloads.is_untouched(path)]


def _can_be_converted_again(config: Config, model: str) -> bool:
    """Once a source folder has lost its weights, the unquantized file is their only copy."""
    entry = config.models[model]
    for source, pattern in ((entry, paths.SNAPSHOT), (entry.adapter, paths.ADAPTER_SNAPSHOT)):
        if source and source.is_folder:
            record = Path(pattern.format(model=model))
            snapshot = Snapshot.read(record) if record.is_file() else None
            if not snapshot or not all(snapshot.path(name).is_file() for name in snapshot.weights):
                return False
    return True


def _spent_files(config: Config, step: Step, path: str, freshness: Freshness) -> list[Path]:
    is_unquantized = step.rule in CONVERTING_RULES and path == step.outputs[0]
    if not is_unquantized and step.rule not in (*DOWNLOADING_RULES, *PREPARING_RULES):
        return []
    if not (record := records.load(step.outputs[0])) or record.state(path) is not records.State.WHOLE:
        return []
    if step.rule in DOWNLOADING_RULES:
        return _downloaded_weights(config, path, freshness)
    return [Path(path)] if _can_be_converted_again(config, step.wildcards["model"]) else []


def free_what_has_served(config: Config, freshness: Freshness) -> None:
    for step, path in freshness.served() if config.small_disk else ():
        spent = _spent_files(config, step, path, freshness)
        size = sum(file.stat().st_size for file in spent)
        for file in spent:
            file.unlink()
        if size >= WORTH_A_LINE:
            what = f"the downloaded weights of {step.model}" if step.rule in DOWNLOADING_RULES else path
            console.say(f"freed   {what} ({console.size(size)})")
