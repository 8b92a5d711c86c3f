"""Stage: turns a Hub id or a folder into a snapshot, refusing what it can before the weights are fetched."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path

from ggufmake import console, files, paths
from ggufmake.errors import UserError
from ggufmake.source import selection, support
from ggufmake.source.snapshot import Snapshot


def resolve(source: str, revision: str, output: Path) -> None:
    """Record the commit that a branch or tag names now. An unchanged record keeps its date, so nothing goes stale."""
    from ggufmake import hub

    commit = hub.resolve(source, revision)
    if not output.exists() or files.read_json(output)["commit"] != commit.commit:
        files.write_json(output, asdict(commit))
    console.say(f"{source}: {revision} is commit {commit.commit}")


def run(source: str, revision: list[Path], output: Path) -> None:
    """Fetch the commit in a revision record or, given none, take the source as a folder."""
    (_from_hub(revision[0]) if revision else _from_folder(source)).save(output)


def _from_hub(record: Path) -> Snapshot:
    from ggufmake import hub

    commit = hub.Commit(**files.read_json(record))
    folder = paths.snapshot_folder(commit.source, commit.commit)
    with files.locked(paths.WORK / "locks" / f"{commit.commit}.lock"):  # two models may share a source
        digests = hub.fetch(commit, selection.small_files(commit.files), folder)
        selection.refuse_lfs_pointers(folder, digests)
        support.check(commit.source, folder, commit.files)
        weights = selection.weight_files(commit.files, folder)
        digests |= hub.fetch(commit, weights, folder)
    selection.refuse_lfs_pointers(folder, weights)
    return Snapshot(commit.source, commit.commit, str(folder), weights, dict(sorted(digests.items())))


def _from_folder(source: str) -> Snapshot:
    folder = Path(source)
    if not folder.is_dir():
        raise UserError(f"The source {source} is not a folder.", "Give the folder that holds config.json, or a Hub id.")
    names = selection.list_folder(folder)
    small = selection.small_files(names)
    selection.refuse_lfs_pointers(folder, small)
    support.check(source, folder, names)
    weights = selection.weight_files(names, folder)
    selection.refuse_lfs_pointers(folder, weights)
    chosen = sorted(small + weights)
    with ThreadPoolExecutor() as pool:
        digests = dict(zip(chosen, pool.map(files.sha256, (folder / name for name in chosen)), strict=True))
    return Snapshot(source, None, source, weights, digests)
