"""Finds the source of a GGUF, and brings it to this machine."""

import os
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ggufmake import config, manifest, paths
from ggufmake.errors import UserError
from ggufmake.llama.tree import Tree
from ggufmake.llama.whole_gguf import WholeGguf
from ggufmake.manifest import ConversionSettings, Provenance
from ggufmake.source import finetuned, selection, support
from ggufmake.source.snapshot import Snapshot
lazy from ggufmake.hub import repository

SOURCE_KEYS = ("general.source.url", "general.source.repo_url", "general.source.huggingface.repository")
NAME_IT = "Name the model that it was made from with --source, as a Hub id or a folder."

Chooser = Callable[[str, Path, Collection[str]], list[str]]


@dataclass(frozen=True)
class Original:
    source: Snapshot
    merged: Snapshot | None
    settings: ConversionSettings

    @property
    def size(self) -> int:
        return sum(self.source.path(name).stat().st_size for name in self.source.weights)


@dataclass(frozen=True)
class _Place:
    location: str
    revision: str | None  # None for a folder

    @classmethod
    def named(cls, source: str, revision: str | None = None) -> _Place:
        entry = config.validated(config.Source, {"source": source, "revision": revision}, "--source")
        return cls(entry.source, None if entry.is_folder else entry.revision)

    @classmethod
    def recorded(cls, origin: Provenance, work_folder: Path) -> _Place:
        if origin["commit"]:
            return cls(str(origin["source"]), str(origin["commit"]))
        return cls(str(work_folder / origin["source"]), None)


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))


def _in_metadata(gguf: WholeGguf) -> list[_Place]:
    """The source, and then any adapter that was merged into it. A file may be anyone's, so only the Hub counts."""

    def on_hub(key: str) -> _Place | None:
        text = str(gguf.value(key) or "")
        found = config.HUB_ADDRESS.fullmatch(f"hf.co/{text}" if config.HUB_ID.fullmatch(text) else text)
        return _Place(found["id"], found["revision"] or "main") if found else None

    if not (source := next(filter(None, map(on_hub, SOURCE_KEYS)), None)):
        parent = on_hub("general.base_model.0.repo_url")
        # Some publishers list the source as the base model. Stock lists the source's own parent there.
        if parent and _letters(parent.location.rpartition("/")[2]) == _letters(str(gguf.value("general.name"))):
            return [parent]
        hint = f" It names {parent.location} as a base model, which may be the source or its parent." if parent else ""
        raise UserError(f"{gguf.path} has no manifest, and its metadata names no source.{hint}", NAME_IT)
    parents = [on_hub(f"general.base_model.{number}.url") for number in (0, 1)]
    return [source, parents[1]] if parents[0] == source and parents[1] else [source]


def _snapshot(place: _Place, work_folder: Path, choose: Chooser) -> Snapshot:
    """Nothing is hashed: the checks compare the content itself."""
    folder, commit = Path(place.location), place.revision
    if commit:
        folder = work_folder / paths.snapshot_folder(place.location, commit)
        if not (re.fullmatch("[0-9a-f]+", commit) and _is_whole(place, folder, choose)):
            folder, commit = _downloaded(place, choose)
    elif not folder.is_dir():
        raise UserError(f"The source {folder} is not a folder here.", NAME_IT)
    names = selection.list_folder(folder)
    small = selection.without_lfs_pointers(folder, selection.small_files(names))
    weights = selection.without_lfs_pointers(folder, choose(place.location, folder, names))
    return Snapshot(place.location, commit, str(folder), weights, dict.fromkeys(small + weights, ""))


def _is_whole(place: _Place, folder: Path, choose: Chooser) -> bool:
    with suppress(OSError, UserError):
        return bool(choose(place.location, folder, selection.list_folder(folder)))
    return False


def _downloaded(place: _Place, choose: Chooser) -> tuple[Path, str]:
    commit = repository.resolve(place.location, place.revision or "main")
    if not (small := selection.small_files(commit.files)):
        raise UserError(f"{place.location} has no config.json.", NAME_IT)
    folder = repository.into_cache(commit, small)
    return repository.into_cache(commit, choose(place.location, folder, commit.files)), commit.commit


def _in_manifest(gguf: WholeGguf, work_folder: Path) -> tuple[list[_Place], ConversionSettings] | None:
    """The source, any adapter that was merged into it, and the template and stop tokens that the maker chose."""
    path = paths.manifest_of(gguf.path.with_name(paths.SPLIT_PART.sub("", gguf.path.name)))
    with suppress(UserError, KeyError, TypeError, AttributeError):  # another program's JSON, or none
        record = manifest.load(path)
        origins = [record["source"], *([record["adapter"]] if record.get("adapter", {}).get("merge") else [])]
        template, stops = record["settings"]["chat_template"], record["settings"]["stop_tokens"]
        chosen = ConversionSettings(
            chat_template=template and str(template), stop_tokens=stops and [*map(str, stops)], accept=[]
        )
        return [_Place.recorded(origin, work_folder) for origin in origins], chosen
    return None


def find(gguf: WholeGguf, given: str | None, revision: str | None, tree: Tree) -> Original:
    work_folder = Path(os.path.abspath(gguf.path.parent / ".." / ".."))
    plain = ConversionSettings(chat_template=None, stop_tokens=None, accept=[])
    places, settings = _in_manifest(gguf, work_folder) or ([] if given else _in_metadata(gguf), plain)
    places[:1] = [_Place.named(given, revision)] if given else places[:1]
    if selection.is_gguf(source := places[0].location) and (
        config.HUB_GGUF.fullmatch(source) or Path(source).is_file()
    ):
        raise UserError(f"{source} is a GGUF, and a file can only be checked against the original model.", NAME_IT)

    def model_weights(source: str, folder: Path, names: Collection[str]) -> list[str]:
        support.check(tree, source, folder, names)
        return selection.weight_files(names, folder)

    base = _snapshot(places[0], work_folder, model_weights)
    merged = _snapshot(places[1], work_folder, support.adapter_weights) if places[1:] else None
    return Original(finetuned.combined(base, merged), merged, settings)
