"""A publish folder's README.md, which the Hub shows as the model card."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from tabulate import tabulate

from ggufmake import console, files, paths
from ggufmake.hub import checksums
from ggufmake.manifest import Manifest, Provenance, llama_cpp_version
from ggufmake.measurements import FileEvaluation, Score, SmokeTest, Stats
from ggufmake.stages import summary
from ggufmake.stages.publish import modelfile
from ggufmake.stages.report.tables import Cell, estimate

CARRIED = ("license", "license_name", "license_link", "language", "pipeline_tag")


@dataclass(frozen=True)
class Measured:
    """A file's published manifest, and the reports on it."""

    record: Manifest
    stats: Stats
    smoke: SmokeTest
    evaluation: FileEvaluation | None

    @property
    def entry_point(self) -> str:
        return (self.record["parts"][0] if "parts" in self.record else self.record)["file"]


@dataclass(frozen=True)
class Release:
    name: str
    files: list[Measured]
    lora: Manifest | None
    source_header: dict[str, Any]
    licences: list[str]
    calibration: list[str]
    ollama: modelfile.Modelfile
    embeds: bool

    @property
    def source(self) -> Provenance:
        return self.files[0].record["source"]

    @property
    def merged_adapter(self) -> Provenance | None:
        return None if self.lora else self.files[0].record.get("adapter")


def measured(model: str, quant: str, record: Manifest) -> Measured:
    """An evaluation counts only if it was made on these very bytes."""
    stats, smoke, evaluation = (
        Path(pattern.format(model=model, quant=quant)) for pattern in (paths.STATS, paths.SMOKE, paths.EVALUATION)
    )
    found = files.read_json(evaluation) if evaluation.exists() else None
    current = found if found and found["sha256"] == record["sha256"] else None
    return Measured(record, files.read_json(stats), files.read_json(smoke), current)


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _code(value: object) -> str:
    """Text from the model, its source or the config goes in code spans and blocks, where it cannot act as markup."""
    text = " ".join(console.inert(str(value)).split())
    fence = _fence(text, 1)
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def _block(text: str, language: str = "text") -> str:
    return f"{_fence(text, 3)}{language}\n{console.inert(text)}\n{_fence(text, 3)}"


def _table(headers: list[str], rows: list[list[str]]) -> str:
    return tabulate(
        [[cell.replace("|", r"\|") for cell in row] for row in rows], headers, "github", disable_numparse=True
    )


def _origin(source: Provenance) -> str:
    name = source["source"]
    if not source["commit"]:
        return f"the folder {_code(name)}"
    return f"[{name}](https://huggingface.co/{name}/tree/{source['commit']})"


def _metadata(release: Release) -> str:
    header, source = release.source_header, release.source
    fields = {key: header[key] for key in CARRIED if header.get(key)}
    if source["commit"]:
        fields["base_model"] = source["source"]
        fields["base_model_relation"] = "finetune" if release.merged_adapter else "quantized"
    else:  # a folder has no id, so the nearest that the Hub knows is the one that its own card names
        fields |= {key: header[key] for key in ("base_model", "base_model_relation") if header.get(key)}
    fields["tags"] = ["gguf", "ggufmake"]
    return f"---\n{yaml.safe_dump(fields, sort_keys=False, allow_unicode=True)}---"


def _introduction(release: Release) -> Iterator[str]:
    yield f"# {_code(release.name)} in GGUF"
    merged = f", with the adapter from {_origin(release.merged_adapter)} merged in" if release.merged_adapter else ""
    yield f"Quantized for llama.cpp from {_origin(release.source)}{merged}."
    licence = release.source_header.get("license_name") or release.source_header.get("license")
    terms = f"The source's licence is {_code(licence)}." if licence else "The source's model card names no licence."
    links = ", ".join(f"[{name}]({name})" for name in release.licences)
    yield f"{terms} See {links}." if links else terms


def _files(release: Release) -> Iterator[str]:
    yield "## Files"
    rows = [
        [
            _code(file.entry_point) + (f" (first of {len(parts)})" if (parts := file.record.get("parts")) else ""),
            file.record["type"].upper(),
            console.size(file.record["size"]),
            f"{file.stats['bits_per_weight']:.2f}",
            f"{max(tensor['relative_rmse'] for tensor in file.stats['tensors']):.1%}",
            "yes" if file.record["inputs"]["imatrix"] else "no",
        ]
        for file in release.files
    ]
    yield _table(["file", "type", "size", "bits per weight", "worst tensor's relative RMSE", "imatrix"], rows)
    if release.lora:
        yield f"{_code(release.lora['file'])} is a LoRA adapter for them, from {_origin(release.lora['adapter'])}."


def _figures(score: Score) -> list[Cell]:
    return [*map(estimate, (score["kl"], score["kl_99"], score["perplexity"])), estimate(score["same_top"], 100)]


def _quality(release: Release) -> Iterator[str]:
    evaluated = [(file.record["type"].upper(), file.evaluation["texts"]) for file in release.files if file.evaluation]
    rows = [
        [kind, _code(text), str(score["text"]["tokens"]), *map(str, _figures(score))]
        for kind, texts in evaluated
        for text, score in texts.items()
    ]
    if rows:
        yield "## Distance from the unquantized model"
        yield _table(["type", "text", "tokens", "mean KL", "99% KL", "perplexity", "same top token, %"], rows)
        yield "Each ± is one standard error."


def _usage(release: Release) -> Iterator[str]:
    yield "## Use"
    server = ["llama-server", "-m", release.files[0].entry_point, *(["--embeddings"] if release.embeds else [])]
    commands = [
        ["sha256sum", "-c", checksums.NAME],
        server + (["--lora", release.lora["file"]] if release.lora else []),
    ]
    if release.ollama.text:
        tag = re.sub(r"[^a-z0-9.]+", "-", release.name.lower()).strip("-.") or "model"
        commands.append(["ollama", "create", tag, "-f", modelfile.NAME])
    yield _block("\n".join(map(shlex.join, commands)), "sh")
    if release.ollama.notes:
        yield "For Ollama:"
        yield _block("\n".join(release.ollama.notes))


def _trials(release: Release) -> Iterator[str]:
    yield "## Checks and smoke tests"
    for file in release.files:
        yield _block(summary.describe(Path(file.record["file"]), file.record, file.stats, file.smoke).rstrip())


def _provenance(release: Release) -> Iterator[str]:
    yield "## How they were made"
    record = release.files[0].record
    yield (
        f"With ggufmake {record['packages']['ggufmake']} and llama.cpp {llama_cpp_version(record['llama_cpp'])}. "
        "The `.json` beside each file is its manifest: `ggufmake verify FILE` checks the file against it, "
        "and `ggufmake rebuild MANIFEST` makes the same bytes again."
    )
    for file in release.files:
        if recipe := file.record.get("recipe"):
            yield f"{_code(file.record['file'])} is tuned by running the model. {recipe['reproducibility']}"
    if release.calibration:
        yield f"A rebuild reuses what varies with the CPU: {', '.join(map(_code, release.calibration))}."


def compose(release: Release) -> str:
    sections = (_introduction, _files, _quality, _usage, _trials, _provenance)
    return "\n\n".join([_metadata(release), *(part for section in sections for part in section(release))]) + "\n"
