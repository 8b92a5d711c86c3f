"""Stage: turns a Hub id or a folder into a snapshot, refusing what it can before the weights are fetched."""

from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from ggufmake import console, digests, files, paths
from ggufmake.config import HUB_GGUF
from ggufmake.errors import UserError
from ggufmake.llama.build import Build
from ggufmake.source import own_code, selection, senses, support
from ggufmake.source.snapshot import Snapshot, read_object
from ggufmake.text import texts
lazy from ggufmake.hub import repository

# Given the small files in a folder and the names of all, it refuses the source or picks the further files.
Chooser = Callable[[str, Path, Collection[str]], list[str]]


def resolve(source: str, revision: str, commit: str, output: Path) -> None:
    """Record the commit that a branch or tag names now, unless `commit` says which it named before."""
    found = repository.resolve(source, commit or revision)
    files.write_json(output, asdict(found))
    if not found.commit.startswith(revision):
        console.say(f"{source}: {revision} is commit {found.commit[:12]}")


def run(source: str, revision: list[Path], reference: str, text_only: bool, build: Build, output: Path) -> None:
    """Fetch the commit in a revision record or, given none, take the source as a folder or a GGUF file.

    The `reference` for the logits is "built in" to transformers, may be the repository's "own code", or is "optional".
    """
    if selection.is_gguf(source) and not Path(source).is_dir() and (not revision or HUB_GGUF.fullmatch(source)):
        _gguf(source, revision).save(output)
    else:
        choose = partial(_model_files, build, reference, text_only)
        _snapshot(source, revision, choose, with_code=reference == "own code").save(output)


def adapter(source: str, revision: list[Path], output: Path) -> None:
    """The same for a PEFT adapter."""
    _snapshot(source, revision, support.adapter_weights).save(output)


def text(location: str, output: Path) -> None:
    """Fetch a dataset's file, in a step of its own because a cluster's compute nodes may be offline."""
    file = texts.on_hub(location)
    assert file
    digests.link(repository.dataset_file(*file), output)


def _model_files(
    build: Build, reference: str, text_only: bool, source: str, folder: Path, names: Collection[str]
) -> list[str]:
    support.check(build.tree, source, folder, names)
    if reference != "optional":
        support.require_reference(build.tree, source, folder, trusts_code=reference == "own code")
    config = read_object(folder / "config.json")
    config["architectures"] = support.declared_architectures(build.tree, config)
    processor = [] if text_only else senses.processor_files(build.tree, source, config, names)
    return processor + selection.weight_files(names, folder)


def _gguf(source: str, revision: list[Path]) -> Snapshot:
    if revision:
        return replace(_snapshot(source, revision, _gguf_parts), source=source)
    parts = paths.parts_of(Path(source))
    for part in parts:
        if not part.is_file():
            raise UserError(f"The source {part} does not exist.", "Put it back, or correct the path.")
    names = selection.without_lfs_pointers(parts[0].parent, [part.name for part in parts])
    return Snapshot(source, None, str(parts[0].parent), names, {part.name: digests.of(part) for part in parts})


def _gguf_parts(source: str, _folder: Path, names: Collection[str]) -> list[str]:
    return sorted(filter(selection.is_gguf, names))


def _snapshot(source: str, revision: list[Path], choose: Chooser, with_code: bool = False) -> Snapshot:
    snapshot = _from_hub(revision[0], choose, with_code) if revision else _from_folder(source, choose)
    for name in filter(selection.is_notice, snapshot.sha256):
        files.write_bytes(paths.NOTICES / snapshot.sha256[name], snapshot.path(name).read_bytes())
    return replace(snapshot, weights=[name for name in snapshot.weights if name not in selection.PROCESSOR_FILES])


def _from_hub(record: Path, choose: Chooser, with_code: bool) -> Snapshot:
    commit = repository.unmasked(repository.Commit(**files.read_json(record)))
    folder = paths.snapshot_folder(commit.source, commit.commit)
    with files.locked(paths.WORK / "locks" / f"{commit.commit}.lock"):  # two models may share a source
        fetched = repository.fetch(commit, selection.small_files(commit.files), folder)
        sha256 = {name: fetched[name] for name in selection.without_lfs_pointers(folder, list(fetched))}
        weights = choose(commit.source, folder, commit.files)
        sha256 |= repository.fetch(commit, weights, folder)
        if with_code:  # it has no part in the file's bytes, so the snapshot does not list it
            repository.fetch(commit, own_code.files(commit.files), folder)
    selection.without_lfs_pointers(folder, weights)
    return Snapshot(commit.source, commit.commit, str(folder), weights, dict(sorted(sha256.items())))


def _from_folder(source: str, choose: Chooser) -> Snapshot:
    folder = Path(source)
    if not folder.is_dir():
        raise UserError(
            f"The source {source} is not a folder.",
            "Put it back, or give the folder that holds its files. For a model on the Hub, give its id or its address.",
        )
    names = selection.list_folder(folder)
    small = selection.without_lfs_pointers(folder, selection.small_files(names))
    weights = selection.without_lfs_pointers(folder, choose(source, folder, names))
    chosen = sorted(small + weights)
    with ThreadPoolExecutor() as pool:
        sha256 = dict(zip(chosen, pool.map(digests.of, (folder / name for name in chosen)), strict=True))
    return Snapshot(source, None, source, weights, sha256)
