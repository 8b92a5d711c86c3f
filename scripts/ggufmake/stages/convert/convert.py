"""Stage: makes the unquantized GGUF, and hands it over only when it is proved faithful."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch

from ggufmake import manifest
from ggufmake.llama.build import Build
from ggufmake.llama.converter import Conversion
from ggufmake.llama.runtime import Model
from ggufmake.source import finetuned, merge, view, weights
from ggufmake.source.lora import Lora
from ggufmake.source.reference import Reference
from ggufmake.source.vocabulary import Vocabulary
from ggufmake.stages.convert.checks import chat_template, logits, special_tokens, tensors, token_ids
from ggufmake.stages.convert.checks.outcome import Outcomes


def run(
    name: str,
    snapshot: Path,
    adapter: list[Path],
    vocab: Path,
    tokenizer: Path,
    settings: dict[str, Any],
    llama_cpp: dict[str, Any],
    threads: int,
    output: Path,
) -> None:
    """Convert a snapshot, and merge the adapter if one is given, with the cheap checks before the weights are read."""
    torch.set_num_threads(threads)
    (source, merged), vocabulary = finetuned.load(snapshot, adapter), Vocabulary(vocab, tokenizer)
    build, outcomes = Build(**llama_cpp, threads=threads), Outcomes(name, settings["accept"])
    stops = special_tokens.stop_tokens(source, vocabulary, settings["stop_tokens"])
    templates = chat_template.templates(source, settings["chat_template"])

    with tempfile.TemporaryDirectory() as scratch:
        folder = view.create(source, Path(scratch, "view", name))
        metadata, file = Path(scratch, "tokenizer.gguf"), Path(scratch, "model.gguf")
        if not source.has("tokenizer.json"):  # the converter's reading of the older files loses merges
            shutil.copyfile(tokenizer, folder / "tokenizer.json")
        parameters = tensors.parameters(weights.tensors(source))
        if merged:
            parameters = merge.merged(parameters, Lora.read(merged, source, parameters), Path(scratch))
        reference = Reference(folder, parameters, len(vocabulary.tokens))
        conversion = Conversion(folder, parameters, vocabulary, reference.is_expendable, file)

        special_tokens.settle(conversion, source, vocabulary, stops)
        named = chat_template.variables(conversion, source, vocabulary)
        chat_template.settle(conversion, vocabulary, templates, named)
        comparison = token_ids.Comparison(vocabulary)
        best = token_ids.settle(conversion, comparison, build, metadata)
        with Model(build, metadata, vocab_only=True) as model:
            outcomes.run("token_ids", lambda: token_ids.check(comparison, best, model, conversion.known_pre_tokenizer))
            outcomes.run("chat_template", lambda: chat_template.check(build, model, templates.get("default"), named))
            if not model.embeds:
                tensors.require_head(source, conversion.has_tensor("output.weight"))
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
            **({"adapter": merged.provenance() | {"merge": True}} if merged else {}),
            "llama_cpp": build.identity(),
            "packages": manifest.versions(),
            "settings": settings,
            "checks": outcomes.results,
            **manifest.made_by("convert"),
        }
        manifest.hand_over(file, sha256.result(), output, content)
