"""Stage: makes a GGUF adapter for the unquantized file, and hands it over only when it is proved faithful."""

import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

from ggufmake import console, files, manifest
from ggufmake.errors import UserError
from ggufmake.llama import adapter as llama_adapter
from ggufmake.llama.adapter import MERGE_INSTEAD, AdaptedModel
from ggufmake.llama.build import Build
from ggufmake.llama.gguf_metadata import Field
from ggufmake.llama.runtime import Model
from ggufmake.llama.whole_gguf import WholeGguf
from ggufmake.manifest import Description
from ggufmake.source import chat_templates, loading
from ggufmake.source.lora import Lora, Tensors
from ggufmake.source.senses import TOWER_TENSOR
from ggufmake.source.snapshot import Snapshot
from ggufmake.source.vocabulary import Vocabulary
from ggufmake.source.weights import EMBEDDING
from ggufmake.stages.convert import planning
from ggufmake.stages.convert.checks import logits
from ggufmake.stages.convert.checks.outcome import Outcomes
from ggufmake.stages.convert.repairs import origin as origin_keys


def _refuse_what_gguf_cannot_hold(lora: Lora, stored: Tensors) -> None:
    if any(update.lengths is not None for update in lora.updates.values()):
        raise UserError(f"{lora.source} is a DoRA (use_dora), which a GGUF adapter cannot hold.", MERGE_INSTEAD)
    if tower := next(filter(TOWER_TENSOR.search, lora.updates), None):
        raise UserError(
            f"{lora.source} adapts {tower}, and llama.cpp applies no adapter to a projector.", MERGE_INSTEAD
        )
    if lora.tied and lora.updates.keys() & lora.tied:
        raise UserError(
            f"{lora.source} adapts one of the tied {' and '.join(lora.tied)}, which llama.cpp cannot tell apart.",
            MERGE_INSTEAD,
        )
    for name, tensor in lora.replacements.items():
        original = stored[name if name in stored or not lora.tied else lora.tied[0]]
        if not torch.equal(tensor.to(original.dtype), original):  # peft also saves embeddings that it never changed
            raise UserError(f"{lora.source} replaces {name} whole, which a GGUF adapter cannot.", MERGE_INSTEAD)


def _write_plain(lora: Lora, folder: Path) -> None:
    """The same adapter as the converter can take it: llama.cpp knows one scale, alpha / rank, for every tensor."""
    alpha = lora.alpha or 1.0
    tensors: Tensors = {}
    for name, update in lora.updates.items():
        a, b = update.a.float(), update.b.float() * (update.scale / (alpha / len(update.a)))
        if update.transposed and not EMBEDDING.search(name):  # the converter transposes them, as it did the base's
            a, b = b.T, a.T
        module = name.removesuffix(".weight")
        tensors |= {f"{module}.lora_A.weight": a.contiguous(), f"{module}.lora_B.weight": b.contiguous()}
    files.write_json(folder / "adapter_config.json", {"lora_alpha": alpha})
    save_file(tensors, folder / "adapter_model.safetensors")


def run(
    snapshot: Path,
    adapter: Path,
    vocab: Path,
    tokenizer: Path,
    base: Path,
    build: Build,
    output: Path,
) -> None:
    """Convert a LoRA, and compare llama.cpp running it with transformers running the merged weights."""
    torch.set_num_threads(build.threads)
    source, trained, vocabulary = Snapshot.load(snapshot), Snapshot.load(adapter), Vocabulary(vocab, tokenizer)
    origin = manifest.read(base)
    name, settings = origin["model"], origin["settings"]
    outcomes = Outcomes(name, settings["accept"])
    template = chat_templates.read(trained, None)
    if template and template != chat_templates.read(source, settings["chat_template"]):
        console.say(f"{trained.source} has a chat template of its own. Give it to {name} as `chat_template`, or merge.")

    with tempfile.TemporaryDirectory() as scratch:
        stored = loading.parameters(build.tree, source, Path(scratch))
        _refuse_what_gguf_cannot_hold(lora := Lora.read(trained, source, stored), stored)
        folder, file = Path(scratch, "adapter", f"{name}-lora"), Path(scratch, "adapter.gguf")
        merged = loading.load(build.tree, source, trained, name, len(vocabulary.tokens), Path(scratch))
        reference = planning.reference(source, merged, len(vocabulary.tokens), settings)
        _write_plain(lora, folder)
        llama_adapter.convert(build.tree, lora.source, merged.view, folder, file)
        if not settings.get("anonymous") and (names := origin_keys.keys(trained, [source])):
            unnamed = WholeGguf(file.rename(file.with_name("unnamed.gguf")), build)
            others = {key: field for key, field in unnamed.fields.items() if not key.startswith("general.base_model.")}
            unnamed.copy(file, others | {key: Field.of(value) for key, value in names.items()})
        with manifest.sealing(file) as sha256, Model(build, base) as plain, AdaptedModel(build, base, file) as model:
            tokens = logits.prompt(model, vocabulary)
            effect = round(logits.difference(model.outputs(tokens), plain.outputs(tokens)), 5)
            outcomes.run("tensors", lambda: {"count": 2 * len(lora.updates), "effect_on_logits": effect})
            outcomes.run("logits", lambda: logits.check(model, reference, vocabulary))
        content: Description = {
            **manifest.lineage(origin),
            "type": "lora",
            "adapter": {**trained.provenance(), "merge": False},
            "inputs": {"unquantized": {"file": base.name, "sha256": origin["sha256"]}},
            "checks": outcomes.results,
            **manifest.made_by("convert_adapter", origin),
        }
        manifest.hand_over(file, sha256.result(), output, content)
