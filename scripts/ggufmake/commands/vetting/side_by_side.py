"""Measures any files of one model for the report page, with no work folder."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ggufmake import digests, files, manifest, paths
from ggufmake.errors import UserError
from ggufmake.llama import memory
from ggufmake.llama.build import Build
from ggufmake.llama.gguf_file import EMBEDDING, OUTPUT
from ggufmake.llama.tokens import PREFIX
from ggufmake.llama.whole_gguf import WholeGguf
from ggufmake.stages.evaluate import cost, passages, reference, score
from ggufmake.stages.report import gathering
from ggufmake.stages.report.contents import FileEntry, Report, TypedFile

CONTEXT, REPETITIONS = 4096, 3
# Converters differ in how they spell spare and special tokens.
MOST_OTHER_TOKENS = 0.05


def _name(gguf: WholeGguf) -> str:
    return paths.SPLIT_PART.sub("", gguf.path.name)[: -len(gguf.path.suffix) or None]


def labels(ggufs: Sequence[WholeGguf]) -> list[str]:
    """What tells the files apart: the ends of their names or, failing that, their folders too."""
    words = [_name(gguf).replace(".", "-").split("-") for gguf in ggufs]
    shared = next((n for n, column in enumerate(zip(*words, strict=False)) if len({*column}) > 1), None)
    endings = ["-".join(each[min(shared or len(each), len(each) - 1) :]) for each in words]
    if len({*endings}) == len(endings):
        return endings
    placed = [f"{gguf.path.absolute().parent.name}/{ending}" for gguf, ending in zip(ggufs, endings, strict=True)]
    counts = Counter(placed)
    return [label if counts[label] == 1 else f"{label} ({number})" for number, label in enumerate(placed, 1)]


def unquantized_parent(gguf: WholeGguf, build: Build) -> WholeGguf | None:
    """The file that its manifest names, if that lies beside it."""
    with suppress(UserError, KeyError, TypeError):
        parent = manifest.load(paths.manifest_of(gguf.path))["inputs"]["unquantized"]
        path = gguf.path.with_name(Path(parent["file"]).name)
        return WholeGguf(path, build) if path.is_file() and digests.of(path) == parent["sha256"] else None
    return None


def _layers(gguf: WholeGguf) -> set[str]:
    return {name.split(".")[1] for name in gguf.tensors if name.startswith("blk.")}


def require_one_model(first: WholeGguf, other: WholeGguf) -> None:
    shared = first.tensors.keys() & other.tensors.keys() - {EMBEDDING, OUTPUT}
    ours, theirs = (each.value(PREFIX + "tokens") or [] for each in (first, other))
    causes = {
        "architectures": first.value("general.architecture") != other.value("general.architecture"),
        "tensors": any(first.tensors[name].shape != other.tensors[name].shape for name in shared),
        "layers": _layers(first) != _layers(other),
        "vocabularies": len(ours) != len(theirs)
        or sum(one != two for one, two in zip(ours, theirs, strict=True)) > MOST_OTHER_TOKENS * len(ours),
    }
    for what in (what for what, differs in causes.items() if differs):
        raise UserError(f"{first.path} and {other.path} have different {what}.", "Name files of one model.")


def _typed(gguf: WholeGguf, label: str) -> TypedFile:
    return {"type": label, "file": gguf.path.name, "size": gguf.size, "sha256": digests.of(gguf.path)}


def measure(
    base: WholeGguf, ggufs: Sequence[WholeGguf], text: str, effort: float, build: Build, scratch: Path
) -> Report:
    """`text` is a location, or empty for the model's own writing."""
    tokens, predictions, result = scratch / "passages.json", scratch / "reference.bin", scratch / "result.json"
    passages.run(base.path, text, effort, build, tokens)
    reference.run(base.path, tokens, build, predictions)
    overhead, entries = memory.overhead(build, base.path, CONTEXT), list[FileEntry]()
    for gguf, label in zip(ggufs, labels(ggufs), strict=True):
        score.run(gguf.path, tokens, predictions, build, result)
        quality = {Path(text).name or "own writing": files.read_json(result)}
        cost.speed(gguf.path, REPETITIONS, build, result)
        speed = files.read_json(result)
        del speed["file"], speed["sha256"]
        entries.append(
            {
                **_typed(gguf, label),
                "bits_per_weight": gguf.bits_per_weight,
                "memory": overhead.total(gguf.size),
                "imatrix": "quantize.imatrix.file" in gguf.fields,
                "quality": quality,
                "speed": speed,
                "replies": [],
                "checks": {},
                "tensors": [],
            }
        )
    version = manifest.llama_cpp_version(build.identity())
    report = gathering.assemble(_name(base), _typed(base, base.main_type), version, entries, overhead)
    if base.is_quantized:
        stand_in = f"No file is unquantized, so {base.path.name} stands in for that model in every figure."
        report["recommendation"]["notes"].insert(0, stand_in)
    return report
