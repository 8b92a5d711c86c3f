"""Says at the start if a run cannot fit on the disk."""

import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ggufmake import console, files, paths
from ggufmake.config import Config, ModelEntry
from ggufmake.errors import UserError
from ggufmake.llama import pin
from ggufmake.run.sizing import size_of
from ggufmake.source import selection


def _source_sizes(model: str, entry: ModelEntry, rules: set[str]) -> tuple[int, int, float]:
    """The bytes left to download, the bytes of the weights, and their number."""
    parameters = None
    if entry.is_folder:
        folder = Path(entry.source)
        weights = sum(size_of(folder / name) for name in selection.weight_files(selection.list_folder(folder), folder))
        missing = 0
    else:
        record = Path(paths.REVISION.format(model=model))
        if "resolve_revision" in rules:
            from ggufmake import hub

            commit = vars(hub.resolve(entry.source, entry.revision))
        else:
            commit = files.read_json(record)
        folder, parameters = paths.snapshot_folder(entry.source, commit["commit"]), commit["parameters"]
        sizes = {name: commit["files"][name]["size"] or 0 for name in selection.weight_files(commit["files"], None)}
        absent = [name for name in sizes if "download" in rules and not (folder / name).exists()]
        weights, missing = sum(sizes.values()), sum(sizes[name] for name in absent if not _linkable(commit, name))
    with suppress(OSError):
        config = files.read_json(folder / "config.json")
        parameters = parameters or weights / (4 if "float32" in (config.get("dtype"), config.get("torch_dtype")) else 2)
    return missing, weights, parameters or weights / 2


def _linkable(commit: dict[str, Any], name: str) -> bool:
    from ggufmake import hub

    cached = hub.cached(hub.Commit(**commit), name)
    return cached is not None and cached.stat().st_dev == paths.WORK.stat().st_dev


def require_space(config: Config, jobs: Iterable[Any], overlapping: int) -> None:
    work: dict[str, list[Any]] = {}
    for job in jobs:
        if job.rule.name in ("resolve_revision", "download", "convert", "quantize", "tune"):
            work.setdefault(job.wildcards.model, []).append(job)
    needs = {"downloads": 0.0, "unquantized files": 0.0, "quantized files": 0.0}
    scratch: list[float] = []
    for model, pending in work.items():
        try:
            missing, weights, parameters = _source_sizes(
                model, config.models[model], {job.rule.name for job in pending}
            )
        except (UserError, OSError, AttributeError):
            continue  # the model's own job will say what is wrong, while the other models go on
        needs["downloads"] += missing
        for job in pending:
            if job.rule.name == "convert":
                kind, size, old, copies = (
                    "unquantized files",
                    float(weights),
                    size_of(paths.BASE.format(model=model)),
                    0,
                )
            elif job.rule.name in ("quantize", "tune"):
                recipe = config.models[model].recipes.get(quant := job.wildcards.quant.lower())
                bits = pin.TYPES[(recipe.start or "f16") if recipe else quant]
                size = min(recipe.size, weights) if recipe and recipe.size else parameters * bits / 8
                kind, old, copies = (
                    "quantized files",
                    size_of(paths.QUANT.format(**job.wildcards)),
                    config.fast_encoders,
                )
            else:
                continue
            # A file that is being replaced stays until its successor has passed the checks.
            needs[kind] += max(0, size - old)
            scratch.append(min(size, old) + copies * size)
    needs["scratch space"] = sum(sorted(scratch)[-overlapping:])
    free, total = shutil.disk_usage(paths.ROOT).free, sum(needs.values())
    if total > free:
        parts = ", ".join(f"{console.size(size)} of {kind}" for kind, size in needs.items() if size)
        raise UserError(
            f"This run needs about {console.size(total)} ({parts}), and the disk has {console.size(free)} free.",
            "Free some space, ask for fewer files, or make `models` a link to a folder on a larger disk.",
        )
