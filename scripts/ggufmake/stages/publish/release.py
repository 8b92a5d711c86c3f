"""What a model card is written from, and which file it offers to whom."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from ggufmake import files, paths
from ggufmake.llama.memory import Overhead
from ggufmake.manifest import Manifest, Provenance
from ggufmake.measurements import FileEvaluation, SmokeTest, Stats
from ggufmake.stages.evaluate.comparison import Scores, worst_distance
from ggufmake.stages.report.contents import Report

USUAL_TYPE, USUAL_BITS = "q4_k_m", 4.9
# The amounts of memory that people have to spare, in bytes.
BUDGETS = [*(10**6 * size for size in (125, 250, 500)), *(10**9 * size for size in (1, 2, 3))]
BUDGETS += [10**9 * size << doublings for doublings in range(10) for size in (4, 6)]

Kind = Literal["text", "embedding", "reranker", "encoder-decoder"]


@dataclass(frozen=True)
class Shipped:
    """A GGUF under the name that it has in the publish folder, with its published manifest."""

    name: str
    record: Manifest

    @property
    def type(self) -> str:
        return self.record["type"]

    @property
    def size(self) -> int:
        return self.record["size"]

    @property
    def pieces(self) -> list[str]:
        return [part["file"] for part in self.record.get("parts", [])] or [self.name]


@dataclass(frozen=True)
class Measured(Shipped):
    """A quantized one, with the reports on it. Its `quality` is empty unless it has been evaluated.

    `bits` are those that its type usually has for each weight. In a narrow model even q2_k falls back to nearly five.
    """

    bits: float
    stats: Stats
    smoke: SmokeTest
    quality: Scores


def measured(model: str, quant: str, file: Shipped, usual_bits: float | None) -> Measured:
    """An evaluation counts only if it was made on these very bytes."""
    stats, smoke, evaluation = (
        Path(pattern.format(model=model, quant=quant)) for pattern in (paths.STATS, paths.SMOKE, paths.EVALUATION)
    )
    found: FileEvaluation | None = files.read_json(evaluation) if evaluation.exists() else None
    quality = found["texts"] if found and found["sha256"] == file.record["sha256"] else {}
    errors: Stats = files.read_json(stats)
    return Measured(
        file.name, file.record, usual_bits or errors["bits_per_weight"], errors, files.read_json(smoke), quality
    )


def leading(offered: list[Measured], report: Report | None) -> Measured:
    """The report's choice, or else the type nearest q4_k_m."""
    if report:
        return next(file for file in offered if file.type == report["recommendation"]["type"])
    return min(offered, key=lambda file: (file.type != USUAL_TYPE, abs(math.log(file.bits / USUAL_BITS)), file.size))


@dataclass(frozen=True)
class Release:
    """`files` go by size, and `lead` is one of them."""

    name: str
    kind: Kind
    repository: str
    files: list[Measured]
    lead: Measured
    unquantized: Shipped | None
    lora: Shipped | None
    projector: Shipped | None
    report: Report | None
    overhead: Overhead
    source_header: dict[str, Any]
    licences: list[str]
    calibration: list[str]

    @property
    def source(self) -> Provenance:
        return self.lead.record["source"]

    @property
    def merged_adapter(self) -> Provenance | None:
        return None if self.lora else self.lead.record.get("adapter")

    @property
    def models(self) -> list[Shipped]:
        return sorted([*self.files, *filter(None, [self.unquantized])], key=lambda file: file.size)

    @property
    def runs_in_ollama(self) -> bool:
        return self.kind in ("text", "embedding")

    @property
    def companions(self) -> list[Shipped]:
        """The files that are loaded beside a model."""
        return [file for file in (self.lora, self.projector) if file]

    def memory(self, file: Shipped) -> int:
        return self.overhead.total(file.size + sum(each.size for each in self.companions))

    def by_memory(self) -> dict[int, Measured]:
        """The best file for each amount of memory at which that changes. With no report, more bits are better."""

        def rank(file: Measured) -> tuple[float, ...]:
            return (worst_distance(file.quality),) if self.report else (-file.bits, -file.size)

        choices: dict[int, Measured] = {}
        for budget in BUDGETS:
            if fitting := [file for file in self.files if self.memory(file) <= budget]:
                best = min(fitting, key=rank)
                if best not in choices.values():
                    choices[budget] = best
        return choices
