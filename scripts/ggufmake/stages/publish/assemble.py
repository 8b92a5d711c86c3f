"""Stage: gathers all that a model's users need into one folder, which holds nothing private."""

import hashlib
from pathlib import Path
from typing import Any

from ggufmake import console, digests, files, manifest, paths, records
from ggufmake.errors import UserError
from ggufmake.hub import checksums
from ggufmake.llama import imatrix_file
from ggufmake.llama.build import Build
from ggufmake.llama.gguf_file import GgufFile
from ggufmake.llama.runtime import Model
from ggufmake.manifest import Manifest, Provenance
from ggufmake.source import card, selection
from ggufmake.stages.publish import model_card, modelfile, parts, privacy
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
        return {uses[0]["file"]: imatrix} | shipped
    return shipped


def _header(build: Build, gguf: Path) -> bytes:
    with gguf.open("rb") as file:
        return file.read(min(tensor.offset for tensor in GgufFile(gguf, build).tensors.values()))


def run(
    name: str,
    quants: list[str],
    lora_files: list[Path],
    calibration_files: list[Path],
    imatrix: str,
    split_size: int,
    own_card: str,
    own_modelfile: str,
    build: Build,
    output: Path,
) -> None:
    """Fill the folder of `output`, its list of checksums. A publisher's own card or Modelfile is only listed."""
    build, folder, lora = build, output.parent, next(iter(lora_files), None)
    quantized = [Path(paths.QUANT.format(model=name, quant=quant)) for quant in quants]
    originals = {gguf: manifest.read(gguf) for gguf in (*quantized, *filter(None, [lora]))}
    published = {gguf: privacy.public(record) for gguf, record in originals.items()}
    origin = originals[quantized[0]]
    adapter = originals[lora or quantized[0]].get("adapter")
    folders = [source["source"] for source in (origin["source"], adapter) if source and not source["commit"]]
    privacy.refuse_leaks({gguf.name: _header(build, gguf) for gguf in originals}, folders)

    header, licences = _legal(origin["source"])
    if adapter:
        licences |= {f"adapter-{file}": content for file, content in _legal(adapter)[1].items()}
    calibration = _calibration([published[gguf] for gguf in quantized], calibration_files, imatrix)

    limit, previous = split_size, Path(paths.PUBLISH.format(model=name))
    for gguf, record in published.items():
        if record["size"] > limit and gguf != lora:  # llama.cpp reads an adapter only whole
            record["split_size"] = limit
            record["parts"] = parts.place(build, gguf, record["sha256"], limit, previous, folder)
        else:
            digests.link(gguf, folder / gguf.name)
        files.write_json(paths.manifest_of(folder / gguf.name), record)

    first = min(quantized, key=lambda gguf: "parts" in published[gguf])
    with Model(build, first, vocab_only=True) as model:
        ollama = modelfile.compose(build, model, published[first], lora.name if lora else None)
        release = model_card.Release(
            name=name,
            files=[
                model_card.measured(name, quant, published[gguf]) for quant, gguf in zip(quants, quantized, strict=True)
            ],
            lora=published[lora] if lora else None,
            source_header=header,
            licences=list(licences),
            calibration=list(calibration),
            ollama=ollama,
            embeds=model.embeds,
        )
    if ollama.text:
        files.write_text(folder / modelfile.NAME, ollama.text)
    else:
        console.say(f"{name}: {ollama.notes[0]}")
    files.write_text(folder / "README.md", model_card.compose(release))
    theirs = [Path(path) for path in (own_card, own_modelfile) if path]
    for path in theirs:
        (folder / path.name).unlink(missing_ok=True)
        console.say(f"{path} has your edits, so it stays as it is. Delete it to get an up-to-date one.")
    written = {path.name: path.read_bytes() for path in (*folder.iterdir(), *theirs) if path.suffix != ".gguf"}
    privacy.refuse_leaks(written, folders)

    for file, content in (licences | calibration).items():
        if (folder / file).exists() or file == checksums.NAME:
            raise UserError(f"Two files to publish are both named {file}.", "Rename the imatrix.")
        (folder / file).write_bytes(content)
    checksums.write(output, [*folder.iterdir(), *theirs])
