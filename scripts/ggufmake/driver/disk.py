"""Estimates the disk that a run needs, and says at its start if it cannot fit."""

import enum
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from ggufmake import console, files, paths
from ggufmake.driver.configuring import RunConfig
from ggufmake.driver.freeing import CONVERTING_RULES
from ggufmake.driver.sizing import size_of
from ggufmake.driver.step import Step
from ggufmake.errors import UserError
from ggufmake.source import prequantized, selection
lazy from ggufmake.hub import repository
lazy from ggufmake.hub.repository import Commit
lazy from ggufmake.llama import forecast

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
# We encode only some of their tensors, in a staged copy that llama-quantize then completes.
PARTLY_ENCODED = ("tq1_0", "tq2_0", "q1_0", "q2_0", "mxfp4_moe")
K_BLOCK = 256
# What the types up to each number of bits come to, where a width that K_BLOCK does not divide makes them fall back.
FALLBACK_BITS = {4.5: 4.8, 5.0: 6.0, 6.0: 6.6, 8.5: 8.5}
BROKEN = (UserError, OSError, AttributeError)
# These read the source's weights after the conversion.
LATER_READERS = {"convert_adapter", "sensitivity", "tune"}


class Care(enum.Enum):
    HIGH = "errs on the high side"
    QUICK = "is near, and writes and compiles nothing"
    CLOSE = "may ask llama-quantize"


class FileSizes:
    """The sizes of one model's files."""

    def __init__(self, config: RunConfig, name: str, rules: set[str], care: Care) -> None:
        self._config, self._entry, self._care = config, config.models[name], care
        self._rules = rules = {"convert" if rule in CONVERTING_RULES else rule for rule in rules}
        self._name, self._base = name, Path(paths.BASE.format(model=name))
        self._folder, self.weights, self.to_download = Path(self._entry.source), size_of(self._base), 0
        self._commit: Commit | None = None
        self.downloaded = 0  # what deleting its download would free
        if not self._entry.is_folder and rules & {"resolve_revision", "download", "convert"}:
            self._list_commit(Path(paths.REVISION.format(model=name)))
        elif self._entry.is_gguf and "convert" in rules:
            self.weights = sum(map(size_of, paths.parts_of(self._folder)))
        elif self._entry.is_folder and "convert" in rules:
            names = selection.weight_files(selection.list_folder(self._folder), self._folder)
            self.weights = sum(size_of(self._folder / name) for name in names)
        elif not self._entry.is_folder and (snapshot := Path(paths.SNAPSHOT.format(model=name))).exists():
            self._folder = Path(files.read_json(snapshot)["folder"])
        # A source that is quantized already is decoded into scratch space.
        growth = prequantized.growth(self._shape) if "convert" in rules else 1
        self.weights = int(self.weights * growth)
        self.decoded = self.weights if growth > 1 else 0

    def _list_commit(self, record: Path) -> None:
        if "resolve_revision" in self._rules:
            commit = repository.resolve(self._entry.source, self._entry.revision)
        else:
            commit = repository.Commit(**files.read_json(record))
        self._commit = commit
        self._folder = paths.snapshot_folder(commit.source, commit.commit)
        sizes = {name: commit.files[name]["size"] or 0 for name in selection.weight_files(commit.files, None)}
        self.weights = sum(sizes.values())
        for name, size in sizes.items():
            cached = repository.cached(commit, name)
            is_linkable = cached and cached.stat().st_dev == _nearest_folder(paths.WORK).stat().st_dev
            if not is_linkable:
                self.downloaded += size
                self.to_download += size if "download" in self._rules and not (self._folder / name).exists() else 0

    @cached_property
    def _shape(self) -> dict[str, Any]:
        """The text model's part of config.json, if that can be had."""
        with suppress(OSError, UserError, KeyError, TypeError):
            if self._commit and self._care is not Care.QUICK:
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
        if self._care is Care.HIGH:
            return self.weights / 2 * max(most_bits, 9)
        if self._care is Care.CLOSE and "convert" not in self._rules and not variant:
            return forecast.size(self._config.build, self._base, quant, self._config.uses_imatrix(self._name, quant))
        is_float32 = "float32" in (self._shape.get("dtype"), self._shape.get("torch_dtype"))
        parameters = (self._commit and self._commit.parameters) or self.weights / (
            4 if is_float32 or self.decoded else 2
        )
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


def _sizes(config: RunConfig, model: FileSizes, step: Step) -> tuple[str, float, float]:
    """The kind and size of what a step leaves, and the scratch space that it takes besides."""
    entry, quant = config.models[step.wildcards["model"]], step.wildcards.get("quant", "").lower()
    merged = model.weights if entry.adapter and entry.adapter.merge else 0
    match step.rule:
        case "download":
            return "downloads", model.to_download, 0
        case "convert" | "import_gguf":
            return (
                "unquantized files",
                model.weights + min(SMALL_FILES_SHARE * model.weights, MOST_SMALL_FILES),
                merged + model.decoded,
            )
        case "quantize":
            is_staged = config.fast_encoders and quant in PARTLY_ENCODED
            return "quantized files", (size := model.quantized(quant)), is_staged * size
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


def _nearest_folder(path: Path) -> Path:
    """On the disk where the path will be."""
    return next(folder for folder in (path, *path.absolute().parents) if folder.exists())


def _llama_cpp(config: RunConfig) -> float:
    """What a first run adds to the cache, if that shares the disk."""
    cache, work = (_nearest_folder(folder).stat().st_dev for folder in (paths.cache(), paths.WORK))
    if cache != work or config.build.folder.exists():
        return 0
    return LLAMA_CPP_BUILD + (0 if config.build.tree.is_cached else LLAMA_CPP_SOURCE)


class Estimate:
    """`sizes` are what each step leaves. `needs` add up to the run's peak, by kind."""

    def __init__(self, config: RunConfig, steps: list[Step], overlapping: int, care: Care) -> None:
        self._config, self._care = config, care
        self.models: dict[str, FileSizes] = {}
        self.sizes = {step: 0 for step in steps if not step.model}
        self.needs: Counter[str] = Counter({"llama.cpp": int(_llama_cpp(config))})
        by_model: dict[str, list[Step]] = {}
        for step in (step for step in steps if step.model):
            by_model.setdefault(step.wildcards["model"], []).append(step)
        with ThreadPoolExecutor(8) as pool:  # each may ask the Hub
            list(pool.map(self._find_sizes, by_model, by_model.values()))
        self._scratch: list[float] = []
        freed = sum(self._add(name, by_model[name], overlapping) for name in sorted(self.models))
        self.needs["scratch space"] = int(sum(sorted(self._scratch)[-overlapping:]))
        self.needs["downloads that are freed on the way"] = -freed

    def _find_sizes(self, name: str, steps: list[Step]) -> None:
        """A broken model's own job will say what is wrong, while the other models go on."""
        with suppress(*BROKEN):
            self.models[name] = FileSizes(self._config, name, {step.rule for step in steps}, self._care)

    def _add(self, name: str, steps: list[Step], overlapping: int) -> int:
        """Returns how much of the model's later files can take the place of its download."""
        model, later, later_scratch = self.models[name], 0, list[float]()
        with suppress(*BROKEN):
            for step in steps:
                kind, size, besides = _sizes(self._config, model, step)
                old = size_of(step.outputs[0])  # it stays until its successor has passed the checks
                self.sizes[step], growth = int(size), int(max(0, size - old))
                self.needs[kind] += growth
                if step.rule == "quantize":  # a model's types are all written before any of them gets its name
                    self.needs["replacements"] += int(min(size, old))
                self._scratch.append(besides + (0 if step.rule == "quantize" else min(size, old)))
                if step.rule not in ("download", *CONVERTING_RULES):
                    later += growth
                    later_scratch.append(self._scratch[-1])
        rules = {step.rule for step in steps}
        if not self._config.small_disk or rules & LATER_READERS or rules.isdisjoint(CONVERTING_RULES):
            return 0
        # Beside other models, its scratch space may not be among that which was counted.
        later += int(sum(sorted(later_scratch)[-overlapping:])) if len(self.models) == 1 else 0
        return min(later, model.downloaded)


def free() -> int:
    return shutil.disk_usage(_nearest_folder(paths.ROOT)).free


def require_space(config: RunConfig, steps: list[Step], overlapping: int) -> None:
    for care in (Care.HIGH, Care.CLOSE):
        if (needs := Estimate(config, steps, overlapping, care).needs).total() <= free():
            return
    parts = ", ".join(
        f"{'less ' * (size < 0)}{console.size(abs(size))} of {kind}" for kind, size in needs.items() if size
    )
    freeing = "" if config.small_disk else " set `small_disk: true` (or pass --small-disk to quantize),"
    raise UserError(
        f"This run needs about {console.size(needs.total())} ({parts}), and the disk has {console.size(free())} free.",
        f"Free some space, ask for fewer files,{freeing} or make `models` a link to a folder on a larger disk.",
    )
