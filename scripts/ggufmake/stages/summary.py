"""Stage: says in a few lines what was built and how it fared."""

from pathlib import Path

from ggufmake import console, files, paths
from ggufmake.manifest import SMALL_PROJECTOR, Check, Manifest
from ggufmake.measurements import SmokeTest, Stats


def _passed(checks: dict[str, Check]) -> str:
    return ", ".join(name.replace("_", " ") for name, check in checks.items() if check["result"] == "passed")


def describe_checks(record: Manifest) -> list[str]:
    """A quantized file has one check of its own. The others were made on the file that it came from."""
    checks = dict(record["checks"])
    if checks.pop("quantized", None):
        own = "loading" if record["type"] == SMALL_PROJECTOR else "planned types, loading, finite logits"
        lines = [f"  this file passed: {own}"]
        lines.append(f"  its parent {record['inputs']['unquantized']['file']} passed: {_passed(checks)}")
    else:
        lines = [f"  passed: {_passed(checks)}"]
    by_outcome: dict[str, list[str]] = {}
    for name, check in checks.items():
        if "reason" in check:
            outcome = f"{check['result']}: {check['reason'].splitlines()[0]}"
            by_outcome.setdefault(outcome, []).append(name.replace("_", " "))
    lines += [f"  {', '.join(names)}: {outcome}" for outcome, names in by_outcome.items()]
    if method := checks.get("tensors", {}).get("quantized_before"):
        lines.append(f"  note: the source was quantized before, by {method}; the unquantized file has its exact values")
    notes = (
        note for check in record["checks"].values() for note in check.get("limits", []) + check.get("corrections", [])
    )
    return lines + [f"  note: {note}" for note in notes]


def describe(gguf: Path, record: Manifest, stats: Stats, smoke: SmokeTest) -> str:
    lines = [f"{gguf}: {console.size(stats['size'])}, {stats['bits_per_weight']:.2f} bits per weight"]
    lines += describe_checks(record)
    if fallbacks := sum(bool(tensor["fallback"]) for tensor in stats["tensors"]):
        lines.append(f"  note: {console.counted(fallbacks, 'tensor')} fell back to another type because of width")
    for reply in smoke.get("replies", []):
        ending = "stopped by itself" if reply["stopped"] else "reached its limit"
        lines.append(f"  > {console.shortened(reply['prompt'], 200)}")
        lines.append("  " + console.shortened(reply["text"] + ("" if reply["stopped"] else " […]"), 300))
        lines.append(
            f"  ({console.counted(reply['tokens'], 'token')} at {reply['tokens_per_second']} per second; {ending})"
        )
    if vectors := smoke.get("embeddings"):
        lines.append(
            f"  similarity: {vectors['related']} for a paraphrase, {vectors['unrelated']} for an unrelated text"
        )
    if scores := smoke.get("scores"):
        lines.append(f"  score: {scores['related']} for an answer, {scores['unrelated']} for an unrelated text")
    return "\n".join(lines) + "\n"


def describe_projector(gguf: Path, record: Manifest) -> str:
    lines = [f"{gguf}: {console.size(record['size'])}, the projector, for --mmproj", *describe_checks(record)]
    return "\n".join(lines) + "\n"


def run(gguf: list[Path], stats: list[Path], smoke: list[Path], projector: list[Path], output: Path) -> None:
    """Write the summary of some quantized files."""
    records = (files.read_json(paths.manifest_of(file)) for file in gguf)
    reports = zip(gguf, records, map(files.read_json, stats), map(files.read_json, smoke), strict=True)
    sections = [describe(*report) for report in reports]
    if projector:
        sections.append(describe_projector(projector[0], files.read_json(paths.manifest_of(projector[0]))))
    files.write_text(output, console.inert("\n".join(sections)))
