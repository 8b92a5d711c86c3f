"""Stage: makes the unquantized GGUF, and hands it over only when it is proved faithful."""

import shutil
import tempfile
from functools import partial
from pathlib import Path

import torch

from ggufmake import manifest
from ggufmake.llama.build import Build
from ggufmake.llama.converter import Conversion
from ggufmake.llama.converter_overrides import Exchange
from ggufmake.llama.runtime import Model
from ggufmake.manifest import Check, ConversionSettings, Description
from ggufmake.source import chat_templates, finetuned, loading, stop_tokens, support, weights
from ggufmake.source.vocabulary import Vocabulary
from ggufmake.stages.convert.checks import chat_template, logits, special_tokens, tensors, token_ids
from ggufmake.stages.convert.checks.outcome import Outcomes
from ggufmake.stages.convert.repairs import templates, token_roles, tokenizer_choice


def run(
    name: str,
    snapshot: Path,
    adapter: list[Path],
    vocab: Path,
    tokenizer: Path,
    settings: ConversionSettings,
    build: Build,
    output: Path,
) -> None:
    """Convert a snapshot, and merge the adapter if one is given, with the cheap checks before the weights are read."""
    torch.set_num_threads(build.threads)
    (source, merged), vocabulary = finetuned.load(snapshot, adapter), Vocabulary(vocab, tokenizer)
    support.require_architecture(build.tree, source.source, source.json("config.json"))
    outcomes = Outcomes(name, settings["accept"])
    stops = stop_tokens.find(source, vocabulary, settings["stop_tokens"])
    jinja = chat_templates.read(source, settings["chat_template"])

    with tempfile.TemporaryDirectory() as scratch:
        metadata, file = Path(scratch, "tokenizer.gguf"), Path(scratch, "model.gguf")
        loaded = loading.load(build.tree, source, merged, name, len(vocabulary.tokens), Path(scratch))
        if not source.has("tokenizer.json"):  # the converter's reading of the older files loses merges
            shutil.copyfile(tokenizer, loaded.view / "tokenizer.json")
        exchange = Exchange(loaded.weights, vocabulary, loaded.torch_model.is_expendable)
        conversion = Conversion(build.tree, loaded.view, exchange, weights.main_type(loaded.weights), file)

        token_roles.settle(conversion, source, vocabulary, stops)
        named = templates.variables(conversion, source, vocabulary)
        templates.settle(conversion, vocabulary, jinja, named)
        comparison = token_ids.Comparison(vocabulary)
        tokenizer_choice.settle(conversion, comparison, build, metadata)
        with Model(build, metadata, vocab_only=True) as model:
            outcomes.run("token_ids", lambda: token_ids.check(comparison, model, conversion.known_pre_tokenizer))
            outcomes.run("chat_template", lambda: chat_template.check(build, model, jinja.get("default"), named))
            if not model.embeds:
                tensors.require_head(source, conversion.has_tensor("output.weight"))
            token_roles.fill_stop_slots(conversion, model, vocabulary, stops)

        count = conversion.write(partial(tensors.require_finite, loaded.weights))
        print("The weights are written.", flush=True)
        with manifest.sealing(file) as sha256, Model(build, file) as model:
            found = Check(count=count, corrections=loaded.torch_model.corrections, left_out=conversion.dropped)
            outcomes.run("tensors", lambda: found)  # any fault in them has raised by now
            outcomes.run("special_tokens", lambda: special_tokens.check(model, vocabulary, stops))
            outcomes.run("logits", lambda: logits.check(model, loaded.torch_model, vocabulary))
        description: Description = {
            "model": name,
            "type": conversion.type,
            "source": source.provenance(),
            "llama_cpp": build.identity(),
            "packages": manifest.versions(),
            "settings": settings,
            "checks": outcomes.results,
            **manifest.made_by("convert"),
        }
        if merged:
            description["adapter"] = {**merged.provenance(), "merge": True}
        manifest.hand_over(file, sha256.result(), output, description)
