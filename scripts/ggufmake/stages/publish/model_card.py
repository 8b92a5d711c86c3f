"""A publish folder's README.md, which the Hub shows as the model card. It is for someone who wants one file."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

from ggufmake import console
from ggufmake.hub.card_header import Card
from ggufmake.manifest import Provenance, llama_cpp_version
from ggufmake.source.senses import TOWER_CONFIGS
from ggufmake.stages import summary
from ggufmake.stages.evaluate.comparison import hardest
from ggufmake.stages.publish import markdown, usage
from ggufmake.stages.publish.markdown import code, plain
from ggufmake.stages.publish.release import USUAL_TYPE, Measured, Release, Shipped
from ggufmake.stages.report import tables

NAME, PLOT = "README.md", "quality.png"
CARRIED = ("license", "license_name", "license_link", "language", "pipeline_tag")


def _repository(source: Provenance) -> str:
    """A GGUF's source goes on to name the file."""
    return "/".join(source["source"].split("/")[:2])


def _origin(source: Provenance) -> str:
    if not source["commit"]:
        return f"a local copy, {code(source['source'])}"
    return f"[{plain(source['source'])}](https://huggingface.co/{_repository(source)}/tree/{source['commit']})"


def _link(release: Release, name: str, label: str = "") -> str:
    folder = f"https://huggingface.co/{release.repository}/resolve/main/" if release.repository else ""
    return f"[{plain(label or name)}]({folder}{quote(name)})"


def _links(release: Release, file: Shipped) -> str:
    first, *others = file.pieces
    return ", ".join([_link(release, first), *(_link(release, name, f"part {n}") for n, name in enumerate(others, 2))])


def _header(release: Release) -> dict[str, Any]:
    header, source = release.source_header, release.source
    fields = {key: header[key] for key in CARRIED if header.get(key)}
    if release.lead.record["checks"].get("tensors", {}).get("text_only"):
        fields["pipeline_tag"] = "text-generation"
    if source["commit"]:
        fields["base_model"] = _repository(source)
        fields["base_model_relation"] = "finetune" if release.merged_adapter else "quantized"
    else:  # a folder has no id, so the nearest that the Hub knows is the one that its own card names
        fields |= {key: header[key] for key in ("base_model", "base_model_relation") if header.get(key)}
    has_imatrix = any(file.record["inputs"]["imatrix"] for file in release.files)
    return fields | {"tags": ["gguf", "ggufmake", *["imatrix"] * has_imatrix]}


def _introduction(release: Release) -> Iterator[str]:
    yield f"# {plain(release.name)} in GGUF"
    merged = f", with the adapter from {_origin(release.merged_adapter)} merged in" if release.merged_adapter else ""
    licence = release.source_header.get("license_name") or release.source_header.get("license")
    terms = f"The source's licence is {code(licence)}" if licence else "The source names no licence"
    links = ", ".join(_link(release, name) for name in release.licences)
    yield (
        f"These files are quantized for llama.cpp from {_origin(release.source)}{merged}. "
        f"{terms}{f': see {links}' if links else ''}."
    )


def _why(release: Release) -> str:
    if len(release.files) == 1:
        return ""
    if release.report:  # its last advice is for the publisher
        return plain(release.report["recommendation"]["reason"].removesuffix(" Try a type with more bits."))
    subject = "It is" if release.lead.type == USUAL_TYPE else f"It is the nearest here to {USUAL_TYPE.upper()},"
    return f"{subject} the usual balance of size and quality."


def _start(release: Release) -> Iterator[str]:
    lead = release.lead
    offer = f"**Start with {lead.type.upper()}:** {_links(release, lead)}, {console.size(lead.size)}."
    yield f"{offer} {_why(release)}".strip()
    commands = usage.from_the_hub(release) if release.repository else usage.from_a_copy(release)
    yield markdown.block("\n".join(commands), "sh")
    if projector := release.projector:
        senses = " and ".join(name for name in projector.record["checks"] if name in TOWER_CONFIGS)
        yield (
            f"For {senses}, every file needs the projector {_link(release, projector.name)} "
            f"({console.size(projector.size)}). With `-hf`, llama.cpp fetches it by itself."
        )
    if lora := release.lora:
        yield (
            f"{_link(release, lora.name)} is a LoRA adapter for these files, in GGUF format, "
            f"from {_origin(lora.record['adapter'])}."
        )


def _limits(release: Release) -> Iterator[str]:
    """Where the files differ from the source, and what was not proved of them. Each stands once."""
    found, unproved = [], defaultdict[str, dict[str, None]](dict)
    for file in (*release.files, *release.companions):
        for name, check in file.record["checks"].items():
            found += check.get("limits", [])
            if "reason" in check:
                unproved[f"{check['result']}: {check['reason'].splitlines()[0]}"][name.replace("_", " ")] = None
    found += [f"Checks of {', '.join(names)}: {outcome}" for outcome, names in unproved.items()]
    if found:
        yield "## Known limits"
        yield markdown.bullets(f"{sentence.rstrip('.')}." for sentence in dict.fromkeys(found))


def _key_figures(file: Shipped) -> dict[str, str]:
    cells = tables.quality(hardest(file.quality)) if isinstance(file, Measured) and file.quality else {}
    return {name: cell.text for name, cell in cells.items() if name in tables.KEY_FIGURES}


def _files(release: Release) -> Iterator[str]:
    yield "## Which file to take"
    columns = [*dict.fromkeys(name for file in release.files for name in _key_figures(file))]
    rows = []
    for file in release.models:
        kind = file.type.upper() + ", unquantized" * (file is release.unquantized)
        sizes = map(console.size, (file.size, release.memory(file)))
        figures = (_key_figures(file).get(name, "") for name in columns)
        rows.append([_links(release, file), f"**{kind}**" if file is release.lead else kind, *sizes, *figures])
    yield markdown.table(["file", "type", "size", "memory", *columns], rows)
    yield f"Memory is the RAM or VRAM that a file needs with a context of {release.overhead.context:,} tokens."
    choices = {
        f"{budget // 10**9} GB" if budget >= 10**9 else f"{budget // 10**6} MB": file.type.upper()
        for budget, file in release.by_memory().items()
    }
    if len(choices) > 1:
        yield markdown.table(["memory to spare", "best file that fits"], choices.items())
    elif choices and len(release.files) > 1:
        yield "With {} to spare, you can run the best of them, {}.".format(*choices.popitem())


def _quality(release: Release) -> Iterator[str]:
    if scores := next((file.quality for file in release.files if file.quality), None):
        yield "## Quality"
        where = " The figures are each file's worst over the texts below." * (len(scores) > 1)
        yield tables.explain_figures(hardest(scores)["text"]) + where
    if release.report:
        yield f"![Each file's distance from the unquantized model, against its size]({PLOT})"
        if not all(hardest(entry["quality"])["best_trade_off"] for entry in release.report["files"]):
            yield "A hollow point marks a file that is beaten by one of its size or less."


def _measurements(release: Release) -> Iterator[str]:
    scored = [(file, text, tables.quality(score)) for file in release.files for text, score in file.quality.items()]
    if scored:
        rows = [
            [file.type.upper(), code(text), str(file.quality[text]["text"]["tokens"]), *map(str, cells.values())]
            for file, text, cells in scored
        ]
        yield markdown.table(["type", "text", "tokens", *scored[0][2]], rows)
        yield "Each ± is one standard error."
    rows = [
        [
            file.type.upper(),
            f"{file.stats['bits_per_weight']:.2f}",
            f"{max(tensor['relative_rmse'] for tensor in file.stats['tensors']):.1%}",
            "yes" if file.record["inputs"]["imatrix"] else "no",
        ]
        for file in release.files
    ]
    yield markdown.table(["type", "bits per weight", "worst tensor's relative RMSE", "imatrix"], rows)


def _after_downloading(release: Release, ollama_notes: list[str]) -> Iterator[str]:
    if release.repository:
        yield markdown.block("\n".join(usage.from_a_copy(release)), "sh")
    if any("parts" in file.record for file in release.models):
        yield "Of a split file, download every part into one folder, and give llama.cpp the first."
    if ollama_notes:
        yield "With the Modelfile, in Ollama:"
        yield markdown.bullets(ollama_notes)


def _trials(release: Release) -> Iterator[str]:
    for file in release.files:
        yield markdown.block(summary.describe(Path(file.name), file.record, file.stats, file.smoke).rstrip())
    if projector := release.projector:
        yield markdown.block(summary.describe_projector(Path(projector.name), projector.record).rstrip())


def _provenance(release: Release) -> Iterator[str]:
    record = release.lead.record
    yield (
        f"They were made with ggufmake {record['packages']['ggufmake']} and llama.cpp "
        f"{llama_cpp_version(record['llama_cpp'])}. "
        "The `.json` beside each file is its manifest: `ggufmake verify FILE` checks the file against it, "
        "and `ggufmake rebuild MANIFEST` makes the same bytes again."
    )
    for file in release.files:
        if recipe := file.record.get("recipe"):
            yield f"{code(file.name)} is tuned by running the model. {recipe['reproducibility']}"
    if release.calibration:
        yield f"A rebuild reuses what varies with the CPU: {', '.join(map(code, release.calibration))}."


def compose(release: Release, own: Card, ollama_notes: list[str]) -> Card:
    """`own` is the publisher's text. The keys of its header replace ours, and an empty one removes ours."""
    parts = [
        *_introduction(release),
        *_start(release),
        *filter(None, [own.body]),
        *_limits(release),
        *_files(release),
        *_quality(release),
        "## Details",
        *markdown.folded("Running a downloaded file", _after_downloading(release, ollama_notes)),
        *markdown.folded("All measurements", _measurements(release)),
        *markdown.folded("Checks and smoke tests", _trials(release)),
        *markdown.folded("How the files were made", _provenance(release)),
    ]
    header = {key: value for key, value in (_header(release) | own.header).items() if value is not None}
    return Card(header, "\n\n".join(parts))
