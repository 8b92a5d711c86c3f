"""Stage: makes a source's projector, and hands it over only when it is proved faithful."""

import tempfile
from functools import partial
from pathlib import Path

import torch

from ggufmake import manifest
from ggufmake.errors import UserError
from ggufmake.llama.build import Build
from ggufmake.llama.converter import Conversion
from ggufmake.llama.converter_overrides import Exchange
from ggufmake.llama.multimodal import MultimodalModel
from ggufmake.manifest import Check, ConversionSettings, Description
from ggufmake.source import finetuned, senses, weights
from ggufmake.source.vocabulary import Vocabulary
from ggufmake.stages.convert import planning
from ggufmake.stages.convert.checks import tensors
from ggufmake.stages.convert.checks.outcome import Outcomes
from ggufmake.stages.convert.planning import PlannedFile
from ggufmake.stages.convert.repairs import origin
from ggufmake.stages.projector import embeddings
from ggufmake.stages.projector.reference import TowerReference


def _plan(name: str, text: PlannedFile, vocabulary: Vocabulary, build: Build) -> Conversion:
    loaded = text.loaded
    if missing := [each for each in loaded.torch_model.missing if senses.TOWER_TENSOR.search(each)]:
        raise UserError(f"The weights of {name} lack {missing[0]} ({len(missing)} missing).", senses.TEXT_ONLY)
    as_stored = {loaded.torch_model.stored_names.get(each, each): tensor for each, tensor in loaded.weights.items()}
    exchange = Exchange(as_stored, vocabulary, loaded.torch_model.is_expendable)
    try:
        return Conversion(build.tree, loaded.view, exchange, weights.main_type(loaded.weights), of_projector=True)
    except UserError as error:
        raise UserError(str(error).rpartition("\n")[0], f"That is about its projector. {senses.TEXT_ONLY}") from None


def _check(model: MultimodalModel, text: PlannedFile, sense: str) -> Check:
    return embeddings.check(model, TowerReference(text.expected.reference, text.loaded.view, sense), sense)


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
    """Convert the vision or audio part of a snapshot. The language part is only planned, for its vocabulary."""
    torch.set_num_threads(build.threads)
    (source, merged), vocabulary = finetuned.load(snapshot, adapter), Vocabulary(vocab, tokenizer)
    if not source.has_projector:
        raise UserError(
            f"{name} takes only text, so it has no projector.",
            "If its source has a vision or audio part, remove `text_only`, or run with `--forcerun download`.",
        )
    outcomes = Outcomes(name, settings["accept"])
    with tempfile.TemporaryDirectory() as scratch:
        text = planning.plan(name, source, merged, vocabulary, settings, build, Path(scratch))
        conversion, file = _plan(name, text, vocabulary, build), Path(scratch, output.name)
        if not settings.get("anonymous"):
            origin.settle(conversion, source, merged)
        count = conversion.write(file, partial(tensors.require_finite, text.loaded.weights))
        with manifest.sealing(file) as sha256, MultimodalModel(build, text.metadata, file) as model:
            lost = [sense for sense in senses.of(source.json("config.json")) if sense not in model.senses]
            limits = [f"llama.cpp has no projector for the source's {sense} part" for sense in lost]
            outcomes.run("tensors", lambda: Check(count=count, left_out=conversion.dropped, limits=limits))
            for sense in model.senses:
                outcomes.run(sense, partial(_check, model, text, sense))
        description: Description = {
            "model": name,
            "type": manifest.PROJECTOR,
            "source": source.provenance(),
            "llama_cpp": build.identity(),
            "packages": manifest.versions(),
            "settings": settings,
            "checks": outcomes.results,
            **manifest.made_by("projector"),
        }
        if merged:
            description["adapter"] = {**merged.provenance(), "merge": True}
        manifest.hand_over(file, sha256.result(), output, description)
