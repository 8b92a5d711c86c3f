import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
from pydantic import ByteSize, TypeAdapter, ValidationError
from tabulate import tabulate

from ggufmake import console, files, paths
from ggufmake.commands import options, type_search
from ggufmake.driver import configuring, launch
from ggufmake.driver.plan import Plan
from ggufmake.errors import UserError
from ggufmake.llama import forecast, memory
from ggufmake.llama.runtime import Model
from ggufmake.stages.evaluate.comparison import Scores, worst_kl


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
    context: int | None
    config_files: tuple[Path, ...]
    cores: int | None

    def __post_init__(self) -> None:
        if self.memory is None and self.size is None and self.kl is None:
            raise UserError(
                "Give a limit.", f"For example: ggufmake pick {self.model} --memory 6GB, or --size, or --kl"
            )
        for name in ("memory", "size", "kl", "context"):
            if (value := getattr(self, name)) is not None and not value > 0:
                raise UserError(f"--{name} is {value}.", "Give a number above zero.")


class Picker:
    """One model's candidates. Files are built and evaluated by the workflow, which keeps them for a report."""

    def __init__(self, request: PickRequest) -> None:
        settings = configuring.load(request.config_files)
        self._request, entry = request, settings.entry(request.model)
        self._scores: dict[str, Scores] = {}
        build, base = settings.build, self._path(paths.BASE)
        self._make(base, *Plan(settings).quantizer_parts())
        with Model(build, base, vocab_only=True) as model:
            self._embeds = model.embeds
        can_calibrate = entry.imatrix or entry.calibration_text or not self._embeds
        self._overhead = memory.overhead(build, base, request.context or settings.evaluation.context)
        self._sizes = {
            quant: forecast.size(build, base, quant, settings.uses_imatrix(request.model, quant))
            for quant in type_search.TYPES
            if quant in settings.types.files and (can_calibrate or not settings.uses_imatrix(request.model, quant))
        }

    def _path(self, pattern: str, quant: str = "") -> Path:
        return Path(pattern.format(model=self._request.model, quant=quant))

    def _make(self, *targets: str | Path) -> None:
        launch.make(targets, [*launch.options(self._request.config_files, self._request.cores), "--quiet", "all"])

    def _measure(self, quant: str) -> Scores:
        if quant not in self._scores:
            console.say(f"Trying {quant} ({console.size(self._sizes[quant])})")
            self._make(self._path(paths.EVALUATION, quant))
            self._scores[quant] = files.read_json(self._path(paths.EVALUATION, quant))["texts"]
            console.say(f"{quant} has a mean KL divergence of {worst_kl(self._scores[quant]):.3g}")
        return self._scores[quant]

    def _fits(self, quant: str) -> bool:
        size, limits = self._sizes[quant], self._request
        return bool(size <= (limits.size or math.inf) and self._overhead.total(size) <= (limits.memory or math.inf))

    def _needs(self, quant: str) -> str:
        size, total = console.size(self._sizes[quant]), console.size(self._overhead.total(self._sizes[quant]))
        return f"is {size} and needs {total} of memory for a context of {self._overhead.context:,} tokens"

    def choose(self) -> str:
        fitting = {quant: size for quant, size in self._sizes.items() if self._fits(quant)}
        if not fitting:
            least = min(self._sizes, key=self._sizes.__getitem__)
            remedy = "Raise the limit, or use a smaller model" + (" or --context." if self._request.memory else ".")
            raise UserError(f"No type fits. The smallest, {least}, {self._needs(least)}.", remedy)
        if self._request.kl is None:
            return type_search.best(fitting, None if self._embeds else self._measure)
        if found := type_search.smallest(fitting, self._measure, self._request.kl):
            return found
        nearest = min(self._scores, key=lambda quant: worst_kl(self._scores[quant]))
        raise UserError(
            f"No type within the limits has a mean KL divergence of {self._request.kl:g} or less. "
            f"The nearest, {nearest}, has {worst_kl(self._scores[nearest]):.3g} and {self._needs(nearest)}.",
            "Raise a limit, or set `imatrix: true` for the model, which lowers the divergence at the same size.",
        )

    def build(self, quant: str) -> Path:
        self._make(self._path(paths.QUANT, quant))
        return self._path(paths.QUANT, quant)

    def explain(self, choice: str) -> str:
        rows = [
            [
                *(quant, console.size(size), console.size(self._overhead.total(size))),
                f"{worst_kl(self._scores[quant]):.3g}" if quant in self._scores else "",
                "picked" if quant == choice else "" if self._fits(quant) else "too large",
            ]
            for quant, size in self._sizes.items()
        ]
        table = tabulate(rows, ["type", "size", "memory", "mean KL", ""], disable_numparse=True)
        return f"{table}\n\nPicked {choice}. It {self._needs(choice)}."


@click.command()
@click.argument("model")
@click.option("--memory", type=_bytes, metavar="SIZE", help="The most that the file and its context may need, as 6GB.")
@click.option("--size", type=_bytes, metavar="SIZE", help="The largest file, as 4GB.")
@click.option("--kl", type=float, help="The highest mean KL divergence on any evaluation text, as 0.05.")
@click.option("--context", type=int, help="In tokens; by default evaluation.context of the config.")
@options.config_files
@options.cores
def pick(**given: Any) -> None:
    """Find and build the best stock type within a limit. With --kl, that is the smallest that meets every limit."""
    picker = Picker(PickRequest(**given))
    choice = picker.choose()
    file = picker.build(choice)
    console.say(f"\n{picker.explain(choice)}")
    print(file)
