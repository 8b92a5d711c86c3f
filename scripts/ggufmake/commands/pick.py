import io
import math
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import click
from pydantic import ByteSize, TypeAdapter, ValidationError
from tabulate import tabulate

from ggufmake import console, files, paths
from ggufmake.commands import options, type_search, unconfigured
from ggufmake.driver import configuring, launch
from ggufmake.driver.configuring import RunConfig
from ggufmake.driver.plan import Plan
from ggufmake.errors import UserError
from ggufmake.llama import forecast, memory
from ggufmake.llama.gguf_file import GgufFile
from ggufmake.llama.quantizer import Quantizer
from ggufmake.llama.runtime import Model
from ggufmake.manifest import VariantSettings
from ggufmake.stages.evaluate.comparison import Scores, Tolerance, figures, in_words, worst_distance

HEADINGS = {"kl": "mean KL", "cosine": "mean cosine", "overlap": "top-ten overlap"}


def _bytes(text: str) -> int:
    try:
        return TypeAdapter(ByteSize).validate_python(text if "," not in text else None)
    except ValidationError:
        raise UserError(f"{text} is not a size.", "Write one such as 6GB, 4.5GiB or 800MB.") from None


@dataclass(frozen=True)
class PickRequest:
    model: str
    memory: int | None
    size: int | None
    kl: float | None
    cosine: float | None
    overlap: float | None
    context: int | None
    config_files: tuple[Path, ...]
    cores: int | None

    @property
    def tolerance(self) -> Tolerance:
        return Tolerance(self.kl, self.cosine, self.overlap)

    def __post_init__(self) -> None:
        if self.memory is None and self.size is None and not self.tolerance.limits():
            example = f"For example: ggufmake pick {self.model} --memory 6GB, or --size, --kl, --cosine or --overlap"
            raise UserError("Give a limit.", example)
        for name in ("memory", "size", "kl", "cosine", "overlap", "context"):
            if (value := getattr(self, name)) is not None and not value > 0:
                raise UserError(f"--{name} is {value}.", "Give a number above zero.")
            if name in ("cosine", "overlap") and (value or 0) > 1:
                raise UserError(f"--{name} is {value:g}.", "Give a number up to 1, such as 0.95.")


def _refuse_other_figures(name: str, embeds: bool, tolerance: Tolerance) -> None:
    if embeds and tolerance.kl is not None:
        raise UserError(f"{name} predicts no tokens, so it has no KL divergence.", "Use --cosine or --overlap.")
    if not embeds and tolerance.limits().keys() - {"kl"}:
        raise UserError(f"{name} is no embedding model or reranker, so it has no cosine or overlap.", "Use --kl.")


class Picker:
    """One model's candidates. Files are built and evaluated by the workflow, which keeps them for a report."""

    def __init__(self, request: PickRequest) -> None:
        chosen = unconfigured.model_named(request.model, request.config_files)
        self._request, self._name, self._config_files = request, chosen.name, chosen.config_files
        self._scores: dict[str, Scores] = {}
        settings, base = configuring.load(self._config_files), self._path(paths.BASE)
        self._make(base, *Plan(settings).quantizer_parts())
        with Model(settings.build, base, vocab_only=True) as model:
            _refuse_other_figures(self._name, model.embeds, request.tolerance)
            entry = settings.entry(self._name)
            can_calibrate = entry.imatrix or entry.calibration_text or not model.embeds
        self._overhead = memory.overhead(settings.build, base, request.context or settings.evaluation.context)
        offered = [quant for quant in type_search.TYPES if quant in settings.types.files]
        offered = [quant for quant in offered if can_calibrate or not settings.uses_imatrix(self._name, quant)]
        self._sizes = type_search.worthwhile({quant: self._forecast(settings, quant) for quant in offered})

    def _path(self, pattern: str, quant: str = "") -> Path:
        return Path(pattern.format(model=self._name, quant=quant))

    def _forecast(self, settings: RunConfig, quant: str) -> int:
        build, base = settings.build, self._path(paths.BASE)
        if variant := settings.variant(quant):
            source = GgufFile(base, build)
            with redirect_stdout(io.StringIO()):  # llama-quantize's own lines
                _, plan = Quantizer(build, quant).varied(cast(VariantSettings, variant.model_dump()), source)
            return forecast.size_with(source, plan.types)
        return forecast.size(build, base, quant, settings.uses_imatrix(self._name, quant))

    def _make(self, *targets: str | Path) -> None:
        launch.make(targets, [*launch.options(self._config_files, self._request.cores), "--quiet", "all"])

    def _measure(self, quant: str) -> Scores:
        if quant not in self._scores:
            console.say(f"Trying {quant} ({console.size(self._sizes[quant])})")
            # On a small disk, a run that does not ask for the unquantized file frees it.
            self._make(self._path(paths.EVALUATION, quant), self._path(paths.BASE))
            self._scores[quant] = files.read_json(self._path(paths.EVALUATION, quant))["texts"]
            console.say(f"{quant} has {in_words(self._figures(quant))}")
        return self._scores[quant]

    def _figures(self, quant: str) -> dict[str, float]:
        return figures(self._scores[quant]) if quant in self._scores else {}

    def _fits(self, quant: str) -> bool:
        size, limits = self._sizes[quant], self._request
        return bool(size <= (limits.size or math.inf) and self._overhead.total(size) <= (limits.memory or math.inf))

    def _needs(self, quant: str) -> str:
        size, total = console.size(self._sizes[quant]), console.size(self._overhead.total(self._sizes[quant]))
        return f"is {size} and needs {total} of memory for a context of {self._overhead.context:,} tokens"

    def choose(self) -> str:
        fitting = {quant: size for quant, size in self._sizes.items() if self._fits(quant)}
        tolerance = self._request.tolerance
        if not fitting:
            least = min(self._sizes, key=self._sizes.__getitem__)
            remedy = "Raise the limit, or use a smaller model" + (" or --context." if self._request.memory else ".")
            raise UserError(f"No type fits. The smallest, {least}, {self._needs(least)}.", remedy)
        if not tolerance.limits():
            return type_search.best(fitting, self._measure)
        if found := type_search.smallest(fitting, self._measure, tolerance):
            return found
        nearest = min(self._scores, key=lambda quant: worst_distance(self._scores[quant]))
        raise UserError(
            f"No type within the limits reaches {in_words(tolerance.limits())}. "
            f"The nearest, {nearest}, has {in_words(self._figures(nearest))}, and {self._needs(nearest)}.",
            "Loosen a limit, or set `imatrix: true` for the model, which brings a file closer at the same size.",
        )

    def build(self, quant: str) -> Path:
        self._make(self._path(paths.QUANT, quant))
        return self._path(paths.QUANT, quant)

    def explain(self, choice: str) -> str:
        measured = [*dict.fromkeys(name for quant in self._scores for name in self._figures(quant))]
        rows = [
            [
                *(quant, console.size(size), console.size(self._overhead.total(size))),
                *(f"{self._figures(quant)[name]:.4g}" if quant in self._scores else "" for name in measured),
                "picked" if quant == choice else "" if self._fits(quant) else "too large",
            ]
            for quant, size in self._sizes.items()
        ]
        table = tabulate(
            rows, ["type", "size", "memory", *map(HEADINGS.__getitem__, measured), ""], disable_numparse=True
        )
        return f"{table}\n\nPicked {choice}. It {self._needs(choice)}."

    def result(self, choice: str, file: Path) -> dict[str, Any]:
        """The file's size is exact. Those of the candidates are forecasts."""
        candidates = [
            {"type": quant, "size": size, "memory": self._overhead.total(size), "fits": self._fits(quant)}
            | self._figures(quant)
            for quant, size in self._sizes.items()
        ]
        size = file.stat().st_size
        picked = {"model": self._name, "type": choice, "file": str(file), "size": size}
        needs = {"memory": self._overhead.total(size), "context": self._overhead.context}
        return {**picked, **needs, **self._figures(choice), "candidates": candidates}


@click.command(epilog="MODEL is a model of the config, a Hub id or a folder.")
@click.argument("model")
@click.option("--memory", type=_bytes, metavar="SIZE", help="The most that the file and its context may need, as 6GB.")
@click.option("--size", type=_bytes, metavar="SIZE", help="The largest file, as 4GB.")
@click.option("--kl", type=float, help="The highest mean KL divergence on any evaluation text, as 0.05.")
@click.option("--cosine", type=float, help="For an embedding model or a reranker: the lowest mean cosine, as 0.99.")
@click.option("--overlap", type=float, help="For those too: the lowest overlap of the top ten, as 0.9.")
@click.option("--context", type=int, help="In tokens; by default evaluation.context of the config.")
@options.as_json
@options.config_files
@options.cores
def pick(as_json: bool, **given: Any) -> None:
    """Find and build the best type within a limit. With a limit on quality, that is the smallest that meets all."""
    picker = Picker(PickRequest(**given))
    choice = picker.choose()
    file = picker.build(choice)
    console.say(f"\n{picker.explain(choice)}")
    if as_json:
        console.print_json(picker.result(choice, file))
    else:
        print(file)
