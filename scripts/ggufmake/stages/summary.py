"""Stage: says in a few lines what was built and how it fared."""

import textwrap
from pathlib import Path

from ggufmake import console, files, paths
from ggufmake.manifest import Manifest
from ggufmake.measurements import SmokeTest, Stats


def describe_checks(record: Manifest) -> list[str]:
    checks = {name.replace("_", " "): check for name, check in record["checks"].items()}
    lines = ["  passed: " + ", ".join(name for name, check in checks.items() if check["result"] == "passed")]
    for name, check in checks.items():
        if "reason" in check:
            lines.append(f"  {name}: {check['result']}: {check['reason'].splitlines()[0]}")
        lines += [f"  note: {note}" for note in check.get("limits", []) + check.get("corrections", [])]
    return lines


def describe(gguf: Path, record: Manifest, stats: Stats, smoke: SmokeTest) -> str:
    lines = [f"{gguf}: {console.size(stats['size'])}, {stats['bits_per_weight']:.2f} bits per weight"]
    lines += describe_checks(record)
    if fallbacks := sum(bool(tensor["fallback"]) for tensor in stats["tensors"]):
        lines.append(f"  note: {fallbacks} tensors fell back to another type because of their width")
    for reply in smoke.get("replies", []):
        ending = "stopped by itself" if reply["stopped"] else "reached its limit"
        lines.append(f"  > {textwrap.shorten(reply['prompt'], 2000)[:200]}")
        lines.append(f"  {' '.join(reply['text'].split())[:300]}")
        lines.append(f"  ({reply['tokens']} tokens at {reply['tokens_per_second']} per second; {ending})")
    if vectors := smoke.get("embeddings"):
        lines.append(
            f"  similarity: {vectors['related']} for a paraphrase, {vectors['unrelated']} for an unrelated text"
        )
    return "\n".join(lines) + "\n"


def run(gguf: list[Path], stats: list[Path], smoke: list[Path], output: Path) -> None:
    """Write the summary of some quantized files."""
    records = (files.read_json(paths.manifest_of(file)) for file in gguf)
    reports = zip(gguf, records, map(files.read_json, stats), map(files.read_json, smoke), strict=True)
    files.write_text(output, console.inert("\n".join(describe(*report) for report in reports)))
