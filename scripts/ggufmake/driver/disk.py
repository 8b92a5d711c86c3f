"""Says at the start if a run cannot fit on the disk."""

import shutil
from collections import Counter
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ggufmake import console, files, paths
from ggufmake.driver.configuring import RunConfig
from ggufmake.driver.sizing import size_of
from ggufmake.driver.step import Step
from ggufmake.errors import UserError
from ggufmake.source import selection

if TYPE_CHECKING:
    from ggufmake.hub.repository import Commit

# A vocabulary in its several forms, the small files and the reports.
SMALL_FILES_SHARE, MOST_SMALL_FILES = 0.05, 100 * 10**6
LLAMA_CPP_SOURCE, LLAMA_CPP_BUILD = 300 * 10**6, 400 * 10**6
REFERENCE_AT_EFFORT_1 = 30 * 10**6
# Per weight of a whole file. Once a model is converted, llama-quantize's dry run gives the true size.
ROUGH_BITS = {
    "q1_0": 1.3, "q2_0": 2.5, "tq1_0": 2.0, "tq2_0": 2.3, "mxfp4_moe": 4.5,
    "iq1_s": 1.9, "iq1_m": 2.0, "iq2_xxs": 2.3, "iq2_xs": 2.5, "iq2_s": 2.7, "iq2_m": 2.9,
    "iq3_xxs": 3.2, "iq3_xs": 3.4, "iq3_s": 3.6, "iq3_m": 3.7, "iq4_xs": 4.4, "iq4_nl": 4.6,
    "q2_k_s": 2.9, "q2_k": 3.1, "q3_k_s": 3.6, "q3_k_m": 4.0, "q3_k": 4.0, "q3_k_l": 4.3,
    "q4_0": 4.6, "q4_1": 5.1, "q4_k_s": 4.7, "q4_k_m": 4.9, "q4_k": 4.9,
    "q5_0": 5.6, "q5_1": 6.0, "q5_k_s": 5.6, "q5_k_m": 5.7, "q5_k": 5.7, "q6_k": 6.6, "q8_0": 8.5,
    "f16": 16.0, "bf16": 16.0, "f32": 32.0, "copy": 16.0,
}  # fmt: skip
UNKNOWN_TYPE_BITS = 8.5
K_BLOCK = 256
# What the types up to each number of bits come to, where a width that K_BLOCK does not divide makes them fall back.
FALLBACK_BITS = {4.5: 4.8, 5.0: 6.0, 6.0: 6.6, 8.5: 8.5}


class _FileSizes:
    """The sizes of one model's files. A `close` estimate may ask the Hub and llama-quantize. A rough one is high."""

    def __init__(self, config: RunConfig, name: str, rules: set[str], close: bool) -> None:
        self._config, self._entry, self._rules, self._close = config, config.models[name], rules, close
        self._name, self._base = name, Path(paths.BASE.format(model=name))
        self._folder, self.weights, self.to_download = Path(self._entry.source), size_of(self._base), 0
        self._commit: Commit | None = None
        if not self._entry.is_folder and rules & {"resolve_revision", "download", "convert"}:
            self._list_commit(Path(paths.REVISION.format(model=name)))
        elif self._entry.is_folder and "convert" in rules:
            names = selection.weight_files(selection.list_folder(self._folder), self._folder)
            self.weights = sum(size_of(self._folder / name) for name in names)

    def _list_commit(self, record: Path) -> None:
        from ggufmake.hub import repository

        if "resolve_revision" in self._rules:
            commit = repository.resolve(self._entry.source, self._entry.revision)
        else:
            commit = repository.Commit(**files.read_json(record))
        self._commit = commit
        self._folder = paths.snapshot_folder(commit.source, commit.commit)
        sizes = {name: commit.files[name]["size"] or 0 for name in selection.weight_files(commit.files, None)}
        self.weights = sum(sizes.values())
        for name, size in sizes.items() if "download" in self._rules else ():
            cached = repository.cached(commit, name)
            is_linkable = cached and cached.stat().st_dev == paths.WORK.stat().st_dev
            self.to_download += 0 if is_linkable or (self._folder / name).exists() else size

    @cached_property
    def _shape(self) -> dict[str, Any]:
        """The text model's part of config.json, if that can be had."""
        with suppress(OSError, UserError, KeyError, TypeError):
            if self._commit and self._close:
                from ggufmake.hub import repository

                repository.fetch(self._commit, ["config.json"], self._folder)
            config = files.read_json(self._folder / "config.json")
            return dict(config | (config.get("text_config") or {}))
        return {}

    @property
    def _width(self) -> int:
        return int(self._shape.get("hidden_size") or self._shape.get("n_embd") or 0)

    def quantized(self, quant: str) -> float:
        if recipe := self._entry.recipes.get(quant):
            return min(recipe.size, self.weights) if recipe.size else self.quantized(recipe.start or "f16")
        variant = self._config.variant(quant)
        start = variant.start if variant else quant
        bits = ROUGH_BITS.get(start, UNKNOWN_TYPE_BITS)
        most_bits = max(ROUGH_BITS.get(kind, 0) for kind in variant.types) if variant else bits
        if not self._close:
            return self.weights / 2 * max(most_bits, 9)
        if "convert" not in self._rules and not variant:
            from ggufmake.llama import forecast

            return forecast.size(self._config.build, self._base, quant, self._config.uses_imatrix(self._name, quant))
        is_float32 = "float32" in (self._shape.get("dtype"), self._shape.get("torch_dtype"))
        parameters = (self._commit and self._commit.parameters) or self.weights / (4 if is_float32 else 2)
        head, head_bits = self._width * (self._shape.get("vocab_size") or 0), max(bits, 6.6)
        if variant:
            head, head_bits = head * (1 if self._shape.get("tie_word_embeddings") else 2), max(most_bits, 6.6)
        if self._width % K_BLOCK:
            head_bits = max(head_bits, 8.5)
            if "_k" in start or start.startswith(("iq", "tq")):
                bits = next(after for before, after in FALLBACK_BITS.items() if bits <= before)
        return (max(0, parameters - head) * bits + min(head, parameters) * head_bits) / 8

    def activations(self) -> float:
        """A recipe's measuring keeps the input of every layer."""
        layers = self._shape.get("num_hidden_layers") or self._shape.get("n_layer")
        return 4.0 * self._entry.calibration_tokens * self._width * (layers + 2) if layers else self.weights


def _sizes(config: RunConfig, model: _FileSizes, step: Step) -> tuple[str, float, float]:
    """The kind and size of what a step leaves, and the scratch space that it takes besides."""
    entry, quant = config.models[step.wildcards["model"]], step.wildcards.get("quant", "").lower()
    merged = model.weights if entry.adapter and entry.adapter.merge else 0
    match step.rule:
        case "download":
            return "downloads", model.to_download, 0
        case "convert":
            return "unquantized files", model.weights + min(SMALL_FILES_SHARE * model.weights, MOST_SMALL_FILES), merged
        case "quantize":
            return "quantized files", (size := model.quantized(quant)), config.fast_encoders * size
        case "tune":
            return "quantized files", (size := model.quantized(quant)), size + merged
        case "sensitivity":
            return "measurements", 0, model.activations() + merged
        case "reference":
            return "measurements", REFERENCE_AT_EFFORT_1 * config.evaluation.effort, 0
        case "publish":
            sizes = map(model.quantized, config.quants_of(step.wildcards["model"]))
            return "split files", sum(size for size in sizes if size > config.split_size), 0
    return "measurements", 0, 0


def _llama_cpp(config: RunConfig) -> float:
    """What a first run adds to the cache, if that shares the disk."""
    cache = next(folder for folder in (paths.cache(), *paths.cache().parents) if folder.exists())
    if cache.stat().st_dev != paths.WORK.stat().st_dev or config.build.folder.exists():
        return 0
    return LLAMA_CPP_BUILD + (0 if config.build.tree.is_cached else LLAMA_CPP_SOURCE)


def _needs(config: RunConfig, steps: list[Step], overlapping: int, close: bool) -> Counter[str]:
    needs: Counter[str] = Counter({"llama.cpp": int(_llama_cpp(config))})
    by_model: dict[str, list[Step]] = {}
    scratch: list[float] = []
    for step in steps:
        if step.model:
            by_model.setdefault(step.model, []).append(step)
    for name, pending in by_model.items():
        # A broken model's own job will say what is wrong, while the other models go on.
        with suppress(UserError, OSError, AttributeError):
            model = _FileSizes(config, name, {step.rule for step in pending}, close)
            for step in pending:
                kind, size, besides = _sizes(config, model, step)
                old = size_of(step.outputs[0])  # it stays until its successor has passed the checks
                needs[kind] += int(max(0, size - old))
                scratch.append(min(size, old) + besides)
    needs["scratch space"] = int(sum(sorted(scratch)[-overlapping:]))
    return needs


def require_space(config: RunConfig, steps: list[Step], overlapping: int) -> None:
    free = shutil.disk_usage(paths.ROOT).free
    for close in (False, True):
        if (needs := _needs(config, steps, overlapping, close)).total() <= free:
            return
    parts = ", ".join(f"{console.size(size)} of {kind}" for kind, size in needs.items() if size)
    raise UserError(
        f"This run needs about {console.size(needs.total())} ({parts}), and the disk has {console.size(free)} free.",
        "Free some space, ask for fewer files, or make `models` a link to a folder on a larger disk.",
    )
