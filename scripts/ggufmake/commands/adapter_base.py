"""Tells whether a source is an adapter and, if so, which model it was trained on."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from ggufmake import config, paths
from ggufmake.errors import UserError
from ggufmake.source import selection
from ggufmake.source.snapshot import read_object
lazy from ggufmake.hub import repository

ADAPTER_CONFIG = "adapter_config.json"


def _is_only_an_adapter(names: list[str]) -> bool:
    return ADAPTER_CONFIG in names and not any(selection.is_weights(name) and "adapter" not in name for name in names)


def _on_hub(source: config.Source) -> dict[str, Any] | None:
    with suppress(UserError):  # the download will say what is wrong
        commit = repository.resolve(source.source, source.revision)
        if _is_only_an_adapter([name for name in commit.files if "/" not in name]):
            repository.fetch(commit, [ADAPTER_CONFIG], folder := paths.snapshot_folder(commit.source, commit.commit))
            return read_object(folder / ADAPTER_CONFIG)
    return None


def find(source: config.Source, name: str) -> dict[str, Any] | None:
    """The `source` and `revision` of its base, or None for a whole model. The Hub is asked only on a first run."""
    folder, adapter, base = Path(source.source), config.built_from(name, "adapter"), config.built_from(name, "source")
    if source.is_gguf or (base and base.source == source.source):
        return None
    if source.is_folder:
        is_adapter = folder.is_dir() and _is_only_an_adapter(selection.list_folder(folder))
        settings = read_object(folder / ADAPTER_CONFIG) if is_adapter else None
    elif adapter and adapter.source == source.source and (kept := _downloaded(adapter)).is_file():
        settings = read_object(kept)
    else:
        settings = _on_hub(source)
    if settings is None:
        return None
    remedy = f"Give the base model as the source, and add --adapter {source.source}"
    if not isinstance(trained_on := settings.get("base_model_name_or_path"), str) or not trained_on.strip():
        raise UserError(f"{source.source} is an adapter, and does not say which model it was trained on.", remedy)
    found = config.validated(config.Source, {"source": trained_on}, f"{source.source}/{ADAPTER_CONFIG}")
    # A path in a stranger's file says nothing of this disk.
    if found.is_folder and not (source.is_folder and Path(found.source).is_dir()):
        raise UserError(f"{source.source} is an adapter for {trained_on}, a folder on its trainer's machine.", remedy)
    return {"source": trained_on, "revision": settings.get("revision")}


def _downloaded(adapter: config.Origin) -> Path:
    return paths.snapshot_folder(adapter.source, adapter.commit or "") / ADAPTER_CONFIG
