"""Stage: gathers all that a model's users need into one folder, which holds nothing private."""

import hashlib
import math
from pathlib import Path
from typing import Any

from ggufmake import console, digests, files, manifest, paths, records
from ggufmake.errors import UserError
from ggufmake.hub import checksums
from ggufmake.hub.card_header import Card
from ggufmake.llama import hub_choice, imatrix_file, memory, retrieval
from ggufmake.llama.build import Build
from ggufmake.llama.gguf_file import GgufFile
from ggufmake.llama.runtime import Model
from ggufmake.manifest import Manifest, Provenance
from ggufmake.source import card, selection
from ggufmake.stages.evaluate.comparison import hardest
from ggufmake.stages.publish import model_card, modelfile, parts, privacy
from ggufmake.stages.publish.release import Kind, Release, Shipped, leading, measured
from ggufmake.stages.report import charts
from ggufmake.stages.report.contents import Report
from ggufmake.text import texts


def _legal(source: Provenance) -> tuple[dict[str, Any], dict[str, bytes]]:
    """The header of a source's model card, and its licence files."""
    commit = source["commit"]
    folder = paths.snapshot_folder(source["source"], commit) if commit else Path(source["source"])
    found = {}
    for name in filter(selection.is_notice, source["files"]):
        copies = (path for path in (paths.NOTICES / source["files"][name], folder / name) if path.is_file())
        if not (copy := next((path for path in copies if digests.of(path) == source["files"][name]), None)):
            raise UserError(
                f"{folder / name} has changed or gone since the model was built.",
                "Put it back or, for a model from the Hub, run with `--forcerun download`.",
            )
        found[name] = copy
    header = card.header(found.pop("README.md")) if "README.md" in found else {}
    return header, {name: path.read_bytes() for name, path in found.items()}


def _is_public(corpus: Path) -> bool:
    """Only if its own record shows that the model wrote these very bytes."""
    record = records.load(corpus)
    is_self_written = record and record.basis and record.basis.settings["location"] == texts.SELF
    return bool(record and is_self_written and record.state(str(corpus)) is records.State.WHOLE)


def _calibration(manifests: list[Manifest], ours: list[Path], supplied: str) -> dict[str, bytes]:
    """What varies with the CPU, for a rebuild to reuse. The manifests come to name the copy that is shipped."""
    shipped = {path.name: path.read_bytes() for path in reversed(ours) if path.suffix == ".gguf" or _is_public(path)}
    if supplied and (uses := [use for each in manifests if (use := each["inputs"]["imatrix"])]):
        imatrix = imatrix_file.without_folders(Path(supplied).read_bytes())
        for use in uses:
            use["sha256"] = hashlib.sha256(imatrix).hexdigest()
        return {hub_choice.hidden(uses[0]["file"]): imatrix} | shipped
    return shipped


def _header(build: Build, gguf: Path) -> bytes:
    with gguf.open("rb") as file:
        return file.read(min(tensor.offset for tensor in GgufFile(gguf, build).tensors.values()))


def _place(build: Build, gguf: Path, name: str, record: Manifest, limit: float, folder: Path) -> Shipped:
    """Puts a file and its manifest in the folder."""
    if record["size"] > limit:
        previous = Path(paths.PUBLISH.format(model=record["model"]))
        record["split_size"] = int(limit)
        record["parts"] = parts.place(build, gguf, record["sha256"], int(limit), previous / name, folder)
    else:
        digests.link(gguf, folder / name)
    files.write_json(paths.manifest_of(folder / name), record)
    return Shipped(name, record)


def _names(model: str, manifests: dict[Path, Manifest], base: Path | None, lora: Path | None) -> dict[Path, str]:
    """Downloaders choose by the type in a file's name, and must not be given an adapter for a model."""
    names = {gguf: hub_choice.hidden(gguf.name) if gguf == lora else gguf.name for gguf in manifests}
    if base:
        typed = Path(paths.QUANT.format(model=model, quant=manifests[base]["type"]))
        if typed in manifests:  # `quants` has that very type
            del names[base]
        else:
            names[base] = typed.name
    return names


def _kind(build: Build, model: Model, gguf: Path) -> Kind:
    if retrieval.reranks(build, model, gguf):
        return "reranker"
    return "embedding" if model.embeds else "text" if model.decoder_start is None else "encoder-decoder"


def _plot(report: Report) -> bytes:
    scores = [hardest(entry["quality"]) for entry in report["files"]]
    return charts.png(charts.quality(report["files"], scores, report["recommendation"]["type"]))


def _announce(release: Release) -> None:
    name, lead = release.name, release.lead.type
    if len(release.files) > 1 and not release.report:
        report = paths.REPORT.format(model=name)
        console.say(f"{name}: the card leads with {lead}. For a measured choice and a plot, also ask for {report}")
    if not release.repository:
        console.say(f"{name}: set `publish_to`, and the card will show how to run it straight from the Hub.")


def run(
    name: str,
    quants: list[str],
    usual_bits: dict[str, float],
    base_files: list[Path],
    lora_files: list[Path],
    projector_files: list[Path],
    calibration_files: list[Path],
    report_files: list[Path],
    imatrix: str,
    split_size: int,
    context: int,
    repository: str,
    card_text: str,
    own_card: str,
    own_modelfile: str,
    build: Build,
    output: Path,
) -> None:
    """Fill the folder of `output`, its list of checksums. A publisher's own card or Modelfile is only listed."""
    folder, words = output.parent, Card.read(Path(card_text)) if card_text else Card()
    optional = (base_files, lora_files, projector_files, report_files)
    base, lora, projector, report_file = (next(iter(given), None) for given in optional)
    quantized = {Path(paths.QUANT.format(model=name, quant=quant)): quant for quant in quants}
    originals = {gguf: manifest.read(gguf) for gguf in (*quantized, *filter(None, [base, lora, projector]))}
    published = {gguf: privacy.public(record) for gguf, record in originals.items()}
    first = next(iter(quantized))
    source, adapter = originals[first]["source"], originals[lora or first].get("adapter")
    folders = [each["source"] for each in (source, adapter) if each and not each["commit"]]
    privacy.refuse_leaks({gguf.name: _header(build, gguf) for gguf in originals}, folders)

    header, licences = _legal(source)
    if adapter:
        licences |= {f"adapter-{file}": content for file, content in _legal(adapter)[1].items()}
    calibration = _calibration([published[gguf] for gguf in quantized], calibration_files, imatrix)
    shipped = {  # llama.cpp reads an adapter or a projector only whole
        gguf: _place(build, gguf, file, published[gguf], math.inf if gguf in (lora, projector) else split_size, folder)
        for gguf, file in _names(name, published, base, lora).items()
    }
    offered = [measured(name, quant, shipped[gguf], usual_bits.get(quant)) for gguf, quant in quantized.items()]
    report = files.read_json(report_file) if report_file else None

    with Model(build, first, vocab_only=True) as model:
        release = Release(
            name=name,
            kind=_kind(build, model, first),
            repository=repository,
            files=sorted(offered, key=lambda file: (file.size, file.type)),
            lead=leading(offered, report),
            unquantized=shipped.get(base) if base else None,
            lora=shipped[lora] if lora else None,
            projector=shipped[projector] if projector else None,
            report=report,
            overhead=memory.overhead(build, first, context),
            source_header={"license": model.metadata("general.license")} | header,
            licences=list(licences),
            calibration=list(calibration),
        )
        besides = (file.name if file else None for file in (release.lora, release.projector))
        ollama = modelfile.compose(build, model, release.lead.record, *besides)
    if release.runs_in_ollama:
        files.write_text(folder / modelfile.NAME, ollama.text)
    files.write_text(folder / model_card.NAME, str(model_card.compose(release, words, ollama.notes)))
    theirs = [Path(path) for path in (own_card, own_modelfile) if path]
    for path in theirs:
        (folder / path.name).unlink(missing_ok=True)
        advice = " Words in a `card_text` file would be kept in it." * (path.name == model_card.NAME)
        console.say(f"{path} has your edits, so it stays as it is. Delete it to get an up-to-date one.{advice}")
    weights = {piece for file in shipped.values() for piece in file.pieces}
    written = {path.name: path.read_bytes() for path in (*folder.iterdir(), *theirs) if path.name not in weights}
    privacy.refuse_leaks(written, folders)

    for file, content in (licences | calibration | ({model_card.PLOT: _plot(report)} if report else {})).items():
        if (folder / file).exists() or file == checksums.NAME:
            raise UserError(f"Two files to publish are both named {file}.", "Rename the imatrix.")
        (folder / file).write_bytes(content)
    checksums.write(output, [*folder.iterdir(), *theirs])
    if not own_card:
        _announce(release)
