"""What `quantize` has made, as its --json and `ggufmake.quantize` give it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from ggufmake import files, manifest, paths
from ggufmake.manifest import Check


@dataclass(frozen=True)
class QuantizedFile:
    """`replies` are those of the smoke test, which an embedding model has none of."""

    path: Path
    type: str
    size: int
    sha256: str
    bits_per_weight: float
    checks: dict[str, Check]
    replies: list[str]

    def __fspath__(self) -> str:
        return str(self.path)


@dataclass(frozen=True)
class Quantized:
    """`adapter` is the GGUF of one that was not merged. `recommended` is the type that the `report` advises."""

    model: str
    files: list[QuantizedFile]
    adapter: Path | None
    projector: Path | None
    report: Path | None
    recommended: str | None

    @property
    def paths(self) -> list[Path]:
        return [file.path for file in self.files]

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> Self:
        made = [QuantizedFile(**file | {"path": Path(file["path"])}) for file in content["files"]]
        besides = (content[key] and Path(content[key]) for key in ("adapter", "projector", "report"))
        adapter, projector, report = besides
        return cls(content["model"], made, adapter, projector, report, content["recommended"])


def gather(model: str, quants: list[str], made: list[str], has_report: bool) -> Quantized:
    """Its paths are absolute."""

    def path(pattern: str, quant: str = "") -> Path:
        return Path(pattern.format(model=model, quant=quant)).absolute()

    def describe(quant: str) -> QuantizedFile:
        record = manifest.load(path(paths.QUANT_MANIFEST, quant))
        bits = files.read_json(path(paths.STATS, quant))["bits_per_weight"]
        replies = [reply["text"] for reply in files.read_json(path(paths.SMOKE, quant)).get("replies", [])]
        return QuantizedFile(
            path(paths.QUANT, quant), quant, record["size"], record["sha256"], bits, record["checks"], replies
        )

    adapter, projector = (
        path(each) if each.format(model=model) in made else None for each in (paths.LORA, paths.PROJECTOR)
    )
    advice = files.read_json(path(paths.REPORT_DATA))["recommendation"]["type"] if has_report else None
    return Quantized(
        model, list(map(describe, quants)), adapter, projector, path(paths.REPORT) if has_report else None, advice
    )
