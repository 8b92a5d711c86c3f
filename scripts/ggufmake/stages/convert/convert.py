"""Stage: makes the unquantized GGUF, and hands it over only when it is proved faithful."""

import tempfile
from functools import partial
from pathlib import Path

import torch

from ggufmake import manifest
from ggufmake.llama.build import Build
from ggufmake.llama.gguf_file import OUTPUT
from ggufmake.llama.runtime import Model
from ggufmake.manifest import Check, ConversionSettings, Description
from ggufmake.source import finetuned, prequantized, senses
from ggufmake.source.vocabulary import Vocabulary
from ggufmake.stages.convert import planning
from ggufmake.stages.convert.checks import suite, tensors
from ggufmake.stages.convert.checks.outcome import Outcomes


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
    outcomes = Outcomes(name, settings["accept"])

    with tempfile.TemporaryDirectory() as scratch:
        planned = planning.plan(name, source, merged, vocabulary, settings, build, Path(scratch))
        conversion, loaded, file = planned.conversion, planned.loaded, Path(scratch, "model.gguf")
        with Model(build, planned.metadata, vocab_only=True) as model:
            for check in suite.on_text(build, model, planned.expected, outcomes.results):
                outcomes.run(*check)
        if not conversion.embeds:
            tensors.require_head(source, loaded.weights, conversion.has_tensor(OUTPUT))

        count = conversion.write(file, partial(tensors.require_finite, loaded.weights))
        print("The weights are written.", flush=True)
        with manifest.sealing(file) as sha256, Model(build, file) as model:
            found = Check(count=count, corrections=loaded.torch_model.corrections, left_out=conversion.dropped)
            if (left_out := senses.of(source.json("config.json"))) and not source.has_projector:
                limit = f"the source's {' and '.join(left_out)} part is left out, so this file takes only text"
                found |= {"text_only": True, "limits": [limit]}
            if method := prequantized.method(source.json("config.json")):
                found["quantized_before"] = method
            outcomes.run("tensors", lambda: found)  # any fault in them has raised by now
            for check in suite.on_weights(build, file, model, planned.expected):
                outcomes.run(*check)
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
