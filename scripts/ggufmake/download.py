"""Stage: turns a Hub id or a folder into a snapshot, refusing what it can before the weights are fetched."""

from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path

from ggufmake import console, files, paths
from ggufmake.errors import UserError
from ggufmake.source import selection, support
from ggufmake.source.snapshot import Snapshot

# Given the small files in a folder and the names of all, it refuses the source or picks the weight files.
Chooser = Callable[[str, Path, Collection[str]], list[str]]


def resolve(source: str, revision: str, output: Path) -> None:
    """Record the commit that a branch or tag names now. An unchanged record keeps its date, so nothing goes stale."""
    from ggufmake import hub

    commit = hub.resolve(source, revision)
    if not output.exists() or files.read_json(output)["commit"] != commit.commit:
        files.write_json(output, asdict(commit))
    console.say(f"{source}: {revision} is commit {commit.commit}")


def run(source: str, revision: list[Path], output: Path) -> None:
    """Fetch the commit in a revision record or, given none, take the source as a folder."""
    _snapshot(source, revision, _model_weights).save(output)


def adapter(source: str, revision: list[Path], output: Path) -> None:
    """The same for a PEFT adapter."""
    _snapshot(source, revision, _adapter_weights).save(output)


def _model_weights(source: str, folder: Path, names: Collection[str]) -> list[str]:
    support.check(source, folder, names)
    return selection.weight_files(names, folder)


def _adapter_weights(source: str, folder: Path, names: Collection[str]) -> list[str]:
    support.check_adapter(source, folder, names)
    return selection.adapter_files(source, names)


def _snapshot(source: str, revision: list[Path], choose: Chooser) -> Snapshot:
    return _from_hub(revision[0], choose) if revision else _from_folder(source, choose)


def _from_hub(record: Path, choose: Chooser) -> Snapshot:
    from ggufmake import hub

    commit = hub.Commit(**files.read_json(record))
    folder = paths.snapshot_folder(commit.source, commit.commit)
    with files.locked(paths.WORK / "locks" / f"{commit.commit}.lock"):  # two models may share a source
        fetched = hub.fetch(commit, selection.small_files(commit.files), folder)
        digests = {name: fetched[name] for name in selection.without_lfs_pointers(folder, list(fetched))}
        weights = choose(commit.source, folder, commit.files)
        digests |= hub.fetch(commit, weights, folder)
    selection.without_lfs_pointers(folder, weights)
    return Snapshot(commit.source, commit.commit, str(folder), weights, dict(sorted(digests.items())))


def _from_folder(source: str, choose: Chooser) -> Snapshot:
    folder = Path(source)
    if not folder.is_dir():
        raise UserError(f"The source {source} is not a folder.", "Give the folder that holds its files, or a Hub id.")
    names = selection.list_folder(folder)
    small = selection.without_lfs_pointers(folder, selection.small_files(names))
    weights = selection.without_lfs_pointers(folder, choose(source, folder, names))
    chosen = sorted(small + weights)
    with ThreadPoolExecutor() as pool:
        digests = dict(zip(chosen, pool.map(files.sha256, (folder / name for name in chosen)), strict=True))
    return Snapshot(source, None, source, weights, digests)
