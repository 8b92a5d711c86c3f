"""Stage: gathers all that a model's users need into one folder, which holds nothing private."""

import hashlib
import shutil
import tempfile
from pathlib import Path
from typing import Any

from ggufmake import console, files, manifest, paths
from ggufmake.errors import UserError
from ggufmake.gguf_file import GgufFile
from ggufmake.llama.build import Build
from ggufmake.llama.runtime import Model
from ggufmake.publish import checksums, model_card, modelfile, parts, privacy
from ggufmake.source import card, selection


def _kept(path: Path, sha256: str | None, rule: str) -> bytes:
    """A small file that an earlier stage made or read, as it was then."""
    content = path.read_bytes() if path.is_file() else None
    if content is None or sha256 not in (None, hashlib.sha256(content).hexdigest()):
        raise UserError(f"{path} has changed or gone since the model was built.", f"Run with `--forcerun {rule}`.")
    return content


def _legal(source: dict[str, Any]) -> tuple[dict[str, Any], dict[str, bytes]]:
    """The header of a source's model card, and its licence files."""
    commit = source["commit"]
    folder = paths.snapshot_folder(source["source"], commit) if commit else Path(source["source"])
    names = [name for name in source["files"] if name == "README.md" or selection.LICENCE_FILES.fullmatch(name)]
    found = {name: _kept(folder / name, source["files"][name], "download") for name in names}
    return card.header(folder / "README.md") if found.pop("README.md", None) else {}, found


def _calibration(name: str, records: list[dict[str, Any]], settings: dict[str, Any]) -> dict[str, bytes]:
    """What varies with the CPU, for a rebuild to reuse. The records come to name the copy that is shipped."""
    uses = [use for record in records if (use := record["inputs"]["imatrix"])]
    own, corpus = settings["own_imatrix"], Path(paths.CORPUS.format(model=name))
    needs_corpus = (uses and not own) or any("recipe" in record for record in records)
    sampled = {corpus.name: _kept(corpus, None, "corpus")} if needs_corpus and not settings["own_text"] else {}
    if not uses:
        return sampled
    imatrix = _kept(Path(own or paths.IMATRIX.format(model=name)), uses[0]["sha256"], "quantize")
    if own:
        imatrix = privacy.public_imatrix(imatrix)
        for use in uses:
            use["sha256"] = hashlib.sha256(imatrix).hexdigest()
    return {uses[0]["file"]: imatrix, **sampled}


def _header(build: Build, gguf: Path) -> bytes:
    with gguf.open("rb") as file:
        return file.read(min(tensor.offset for tensor in GgufFile(gguf, build.ggml_library()).tensors.values()))


def _assemble(build: Build, name: str, settings: dict[str, Any], folder: Path) -> None:
    quantized = [Path(paths.QUANT.format(model=name, quant=quant)) for quant in settings["quants"]]
    lora = Path(paths.LORA.format(model=name)) if settings["adapter"] else None
    originals = {gguf: manifest.read(gguf) for gguf in (*quantized, *filter(None, [lora]))}
    records = {gguf: privacy.public(record) for gguf, record in originals.items()}
    origin = originals[quantized[0]]
    adapter = originals[lora or quantized[0]].get("adapter")
    folders = [source["source"] for source in (origin["source"], adapter) if source and not source["commit"]]
    privacy.refuse_leaks({gguf.name: _header(build, gguf) for gguf in originals}, folders)

    header, licences = _legal(origin["source"])
    if adapter:
        licences |= {f"adapter-{file}": content for file, content in _legal(adapter)[1].items()}
    calibration = _calibration(name, [records[gguf] for gguf in quantized], settings)

    limit, previous = settings["split_size"], Path(paths.PUBLISH.format(model=name))
    for gguf, record in records.items():
        if record["size"] > limit and gguf != lora:  # llama.cpp reads an adapter only whole
            record["split_size"] = limit
            record["parts"] = parts.place(build, gguf, record["sha256"], limit, previous, folder)
        else:
            files.link(gguf, folder / gguf.name)
        files.write_json(paths.manifest_of(folder / gguf.name), record)

    first = min(quantized, key=lambda gguf: "parts" in records[gguf])
    with Model(build, first, vocab_only=True) as model:
        ollama = modelfile.compose(build, model, records[first], lora.name if lora else None)
        release = model_card.Release(
            name=name,
            files=[
                model_card.measured(name, quant, records[gguf])
                for quant, gguf in zip(settings["quants"], quantized, strict=True)
            ],
            lora=records[lora] if lora else None,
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
    written = {path.name: path.read_bytes() for path in folder.iterdir() if path.suffix != ".gguf"}
    privacy.refuse_leaks(written, folders)

    for file, content in (licences | calibration).items():
        if (folder / file).exists() or file == checksums.NAME:
            raise UserError(f"Two files to publish are both named {file}.", "Rename the imatrix.")
        (folder / file).write_bytes(content)
    shipped = [entry for record in records.values() for entry in record.get("parts", [record])]
    checksums.write(folder, {entry["file"]: entry["sha256"] for entry in shipped})


def run(name: str, settings: dict[str, Any], llama_cpp: dict[str, Any], output: Path) -> None:
    """Make the folder of `output`, its list of checksums."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, name)
        folder.mkdir()
        _assemble(Build(**llama_cpp), name, settings, folder)
        for path in folder.iterdir():
            files.flush(path)
        shutil.rmtree(output.parent, ignore_errors=True)
        folder.replace(output.parent)
