"""Stage: makes a GGUF adapter for the unquantized file, and hands it over only when it is proved faithful."""

import tempfile
from pathlib import Path
from typing import Any

import torch

from ggufmake import console, manifest
from ggufmake.errors import UserError
from ggufmake.llama import adapter as llama_adapter
from ggufmake.llama.adapter import MERGE_INSTEAD, AdaptedModel
from ggufmake.llama.build import Build
from ggufmake.llama.runtime import Model
from ggufmake.source import merge, view, weights
from ggufmake.source.lora import Lora, Tensors
from ggufmake.source.reference import Reference
from ggufmake.source.snapshot import Snapshot
from ggufmake.source.vocabulary import Vocabulary
from ggufmake.stages.convert.checks import chat_template, logits, tensors
from ggufmake.stages.convert.checks.outcome import Outcomes


def _refuse_what_gguf_cannot_hold(lora: Lora, stored: Tensors) -> None:
    if any(update.lengths is not None for update in lora.updates.values()):
        raise UserError(f"{lora.source} is a DoRA (use_dora), which a GGUF adapter cannot hold.", MERGE_INSTEAD)
    if lora.tied and lora.updates.keys() & lora.tied:
        raise UserError(
            f"{lora.source} adapts one of the tied {' and '.join(lora.tied)}, which llama.cpp cannot tell apart.",
            MERGE_INSTEAD,
        )
    for name, tensor in lora.replacements.items():
        original = stored[name if name in stored or not lora.tied else lora.tied[0]]
        if not torch.equal(tensor.to(original.dtype), original):  # peft also saves embeddings that it never changed
            raise UserError(f"{lora.source} replaces {name} whole, which a GGUF adapter cannot.", MERGE_INSTEAD)


def run(
    snapshot: Path,
    adapter: Path,
    vocab: Path,
    tokenizer: Path,
    base: Path,
    llama_cpp: dict[str, Any],
    threads: int,
    output: Path,
) -> None:
    """Convert a LoRA, and compare llama.cpp running it with transformers running the merged weights."""
    torch.set_num_threads(threads)
    source, trained, vocabulary = Snapshot.load(snapshot), Snapshot.load(adapter), Vocabulary(vocab, tokenizer)
    build, origin = Build(**llama_cpp, threads=threads), manifest.read(base)
    name, settings = origin["model"], origin["settings"]
    outcomes, stored = Outcomes(name, settings["accept"]), tensors.parameters(weights.tensors(source))
    lora = Lora.read(trained, source, stored)
    _refuse_what_gguf_cannot_hold(lora, stored)
    template = chat_template.templates(trained, None)
    if template and template != chat_template.templates(source, settings["chat_template"]):
        console.say(f"{lora.source} has a chat template of its own. Give it to {name} as `chat_template`, or merge.")

    with tempfile.TemporaryDirectory() as scratch:
        folder, file = view.create(source, Path(scratch, "view", name)), Path(scratch, "adapter.gguf")
        reference = Reference(folder, merge.merged(stored, lora, Path(scratch)), len(vocabulary.tokens))
        llama_adapter.convert(lora, folder, Path(scratch, "adapter", f"{name}-lora"), file)
        with manifest.sealing(file) as sha256, Model(build, base) as plain, AdaptedModel(build, base, file) as model:
            tokens = logits.prompt(model, vocabulary)
            effect = round(logits.difference(model.outputs(tokens), plain.outputs(tokens)), 5)
            outcomes.run("tensors", lambda: {"count": 2 * len(lora.updates), "effect_on_logits": effect})
            outcomes.run("logits", lambda: logits.check(model, reference, vocabulary))
        content = {
            **manifest.inherited(origin),
            "type": "lora",
            "adapter": trained.provenance() | {"merge": False},
            "inputs": {"unquantized": {"file": base.name, "sha256": origin["sha256"]}},
            "checks": outcomes.results,
            **manifest.made_by("convert_adapter", origin),
        }
        manifest.hand_over(file, sha256.result(), output, content)
