"""Stage: makes the unquantized GGUF, and hands it over only when it is proved faithful."""

import tempfile
from pathlib import Path
from typing import Any

import torch

from ggufmake import manifest
from ggufmake.checks import chat_template, logits, special_tokens, tensors, token_ids
from ggufmake.checks.outcome import Outcomes
from ggufmake.checks.reference import Reference
from ggufmake.llama.build import Build
from ggufmake.llama.converter import Conversion
from ggufmake.llama.runtime import Model
from ggufmake.source import view, weights
from ggufmake.source.snapshot import Snapshot
from ggufmake.vocabulary import Vocabulary


def run(
    name: str,
    snapshot: Path,
    vocab: Path,
    tokenizer: Path,
    settings: dict[str, Any],
    llama_cpp: dict[str, Any],
    threads: int,
    output: Path,
) -> None:
    """Convert a snapshot, with the cheap checks before the weights are read."""
    torch.set_num_threads(threads)
    source, vocabulary = Snapshot.load(snapshot), Vocabulary(vocab, tokenizer)
    build, outcomes = Build(**llama_cpp, threads=threads), Outcomes(name, settings["accept"])
    stops = special_tokens.stop_tokens(source, vocabulary, settings["stop_tokens"])
    templates = chat_template.templates(source, settings["chat_template"])

    with tempfile.TemporaryDirectory() as scratch:
        folder = view.create(source, Path(scratch, "view", name))
        metadata, file = Path(scratch, "tokenizer.gguf"), Path(scratch, "model.gguf")
        parameters = tensors.parameters(weights.tensors(source))
        reference = Reference(folder, parameters, len(vocabulary.tokens))
        conversion = Conversion(folder, parameters, vocabulary, reference.is_expendable, file)

        special_tokens.settle(conversion, source, vocabulary, stops)
        chat_template.settle(conversion, source, vocabulary, templates)
        comparison = token_ids.Comparison(vocabulary)
        with token_ids.settled(conversion, comparison, build, metadata) as model:
            outcomes.run("token_ids", lambda: token_ids.check(comparison, model, conversion.known_pre_tokenizer))
            outcomes.run("chat_template", lambda: chat_template.check(build, model, source, templates.get("default")))
            special_tokens.fill_stop_slots(conversion, model, vocabulary, stops)

        count = conversion.write()
        print("The weights are written.", flush=True)
        with manifest.sealing(file) as sha256, Model(build, file) as model:
            found = {"count": count, "corrections": reference.corrections, "left_out": conversion.dropped}
            outcomes.run("tensors", lambda: found)  # any fault in them has raised by now
            outcomes.run("special_tokens", lambda: special_tokens.check(model, vocabulary, stops))
            outcomes.run("logits", lambda: logits.check(model, reference, vocabulary))
        content = {
            "model": name,
            "type": conversion.type.lower(),
            "source": source.provenance(),
            "llama_cpp": build.identity(),
            "packages": manifest.versions("transformers", "tokenizers", "torch", "numpy"),
            "settings": settings,
            "checks": outcomes.results,
        }
        manifest.hand_over(file, sha256.result(), output, content)
