"""Gathers the measurements into a report."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

from ggufmake import files, manifest
from ggufmake.llama.memory import Overhead
from ggufmake.manifest import Manifest
from ggufmake.measurements import AnyScore, ImatrixReport, Rate, Speed
from ggufmake.stages.evaluate import comparison
from ggufmake.stages.report import recommendation
from ggufmake.stages.report.contents import FileEntry, Report, TextEntry, TypedFile


@dataclass(frozen=True)
class Sources:
    gguf: Path
    stats: Path
    smoke: Path
    evaluation: Path
    speed: Path


def _typed_file(record: Manifest) -> TypedFile:
    return {"type": record["type"], "file": record["file"], "size": record["size"], "sha256": record["sha256"]}


def _file(sources: Sources, overhead: Overhead) -> FileEntry:
    record, stats, speed = manifest.read(sources.gguf), files.read_json(sources.stats), files.read_json(sources.speed)
    del speed["file"], speed["sha256"]
    return {
        **_typed_file(record),
        "bits_per_weight": stats["bits_per_weight"],
        "memory": overhead.total(record["size"]),
        "imatrix": bool(record["inputs"]["imatrix"]),
        "quality": files.read_json(sources.evaluation)["texts"],
        "speed": speed,
        "replies": files.read_json(sources.smoke).get("replies", []),
        "checks": record["checks"],
        "tensors": stats["tensors"],
    }


def rates(speed: Speed) -> dict[str, Rate]:
    return ({"generation": speed["generation"]} if "generation" in speed else {}) | {"prompt": speed["prompt"]}


def _mark_trade_offs[Figure: (AnyScore, Rate)](
    measured: list[tuple[int, Figure]], beats: Callable[[Figure, Figure], bool]
) -> None:
    """A file is a best trade-off unless one that is no larger beats it by more than the noise."""
    for size, ours in measured:
        ours["best_trade_off"] = not any(other <= size and beats(theirs, ours) for other, theirs in measured)


def compare(entries: list[FileEntry]) -> None:
    """Adds to each file what only the others can show."""
    for text in entries[0]["quality"]:
        _mark_trade_offs([(entry["size"], entry["quality"][text]) for entry in entries], comparison.closer_on)
        for entry in entries:
            ours = {text: entry["quality"][text]}
            ours[text]["within_noise_of"] = [
                other["type"]
                for other in entries
                if other is not entry and comparison.within_noise(ours, other["quality"])
            ]
    for kind in rates(entries[0]["speed"]):
        _mark_trade_offs([(entry["size"], rates(entry["speed"])[kind]) for entry in entries], comparison.faster)


def assemble(
    model: str,
    unquantized: TypedFile,
    llama_cpp: str,
    entries: list[FileEntry],
    overhead: Overhead,
    imatrix: ImatrixReport | None = None,
) -> Report:
    """From the measurements of any files of one model. No two may have the same `type`, which is their label."""
    entries = sorted(entries, key=lambda entry: (entry["size"], entry["type"]))
    texts: dict[str, TextEntry] = {}
    for entry in entries:  # every file repeats what is true of the text
        for name, score in entry["quality"].items():
            texts[name] = {**score.pop("text")}
            if "kl" in score:
                texts[name]["reference_perplexity"] = score.pop("reference_perplexity")
    compare(entries)
    return {
        "model": model,
        "unquantized": unquantized,
        "llama_cpp": llama_cpp,
        "recommendation": recommendation.recommend(entries),
        "texts": texts,
        "memory": asdict(overhead),
        "imatrix": imatrix,
        "files": entries,
    }


def gather(origin: Path, sources: list[Sources], memory: Path, imatrix: Path | None) -> Report:
    """From what the workflow has measured."""
    original, overhead = manifest.load(origin), Overhead(**files.read_json(memory))
    version, entries = manifest.llama_cpp_version(original["llama_cpp"]), [_file(each, overhead) for each in sources]
    coverage = files.read_json(imatrix) if imatrix else None
    return assemble(original["model"], _typed_file(original), version, entries, overhead, coverage)
