"""Works out the right file for a source, without writing its weights."""

import re
import shutil
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ggufmake.llama import abilities
from ggufmake.llama.build import Build
from ggufmake.llama.converter import Conversion
from ggufmake.llama.converter_overrides import Exchange
from ggufmake.llama.converter_settings import RANK_POOLING
from ggufmake.llama.runtime import Model
from ggufmake.manifest import ConversionSettings
from ggufmake.source import card, chat_templates, loading, own_code, stop_tokens, support, weights
from ggufmake.source.loading import LoadedSource
from ggufmake.source.snapshot import Snapshot
from ggufmake.source.vocabulary import Vocabulary
from ggufmake.stages.convert.checks import token_ids
from ggufmake.stages.convert.checks.expectations import Expectations
from ggufmake.stages.convert.checks.reference import Reference
from ggufmake.stages.convert.repairs import attention, head, origin, routing, templates, token_roles, tokenizer_choice


@dataclass(frozen=True)
class PlannedFile:
    """`metadata` is a GGUF with all of its keys and no tensors."""

    conversion: Conversion
    metadata: Path
    loaded: LoadedSource
    expected: Expectations


def reference(source: Snapshot, loaded: LoadedSource, rows: int, settings: ConversionSettings) -> Reference:
    is_trusted = settings.get("trust_remote_code")
    return Reference(loaded.torch_model, partial(own_code.load, source, loaded.weights, rows) if is_trusted else None)


def _answers_yes_or_no(source: Snapshot) -> bool:
    """Qwen3's rerankers are saved as language models. Only their cards and names tell them apart."""
    text = source.path("README.md").read_text("utf-8-sig", errors="replace") if source.has("README.md") else ""
    header = card.header(source.path("README.md")) if text else {}
    names = [source.source if source.commit else "", *re.findall(r"(?m)^# .*", text)[:1], str(header.get("base_model"))]
    return header.get("pipeline_tag") == "text-ranking" or bool(re.search("(?i)qwen3(-vl)?-reranker", " ".join(names)))


def plan(
    name: str,
    source: Snapshot,
    merged: Snapshot | None,
    vocabulary: Vocabulary,
    settings: ConversionSettings,
    build: Build,
    scratch: Path,
) -> PlannedFile:
    support.require_architecture(build.tree, source.source, source.json("config.json"))
    stops = stop_tokens.find(source, vocabulary, settings["stop_tokens"])
    jinja = chat_templates.read(source, settings["chat_template"])
    loaded = loading.load(build.tree, source, merged, name, len(vocabulary.tokens), scratch)
    if not source.has("tokenizer.json"):  # the converter's reading of the older files loses merges
        shutil.copyfile(vocabulary.tokenizer_file, loaded.view / "tokenizer.json")
    exchange = Exchange(
        head.with_output_scale(loaded.weights, loaded.torch_model),
        vocabulary,
        loaded.torch_model.is_expendable,
        answers_yes_or_no=_answers_yes_or_no(source),
        has_dense_layers=bool(loaded.torch_model.dense_layers),
    )
    conversion = Conversion(build.tree, loaded.view, exchange, weights.main_type(loaded.weights))

    family = abilities.family(build.tree, architecture := conversion.architecture)
    attention.settle_windows(conversion, family, loaded.torch_model)
    lost_rope = attention.settle_rope(conversion, family, loaded.torch_model)
    attention.settle_rope_sections(conversion, loaded.torch_model)
    routing.settle(conversion, family)
    head.settle(conversion, family, loaded.weights)
    if not settings.get("anonymous"):
        origin.settle(conversion, source, merged)
    token_roles.settle(conversion, source, vocabulary, stops)
    named = templates.variables(conversion, source, vocabulary)
    templates.settle(build, conversion, vocabulary, jinja, named)
    comparison, metadata = token_ids.Comparison(vocabulary), scratch / "metadata.gguf"
    tokenizer_choice.settle(conversion, comparison, build, metadata)
    with Model(build, metadata, vocab_only=True) as model:
        token_roles.mark_added_tokens(conversion, vocabulary, stops)
        token_roles.fill_stop_slots(conversion, model, vocabulary, stops)
    conversion.write_metadata(metadata)
    with Model(build, metadata, vocab_only=True) as model:
        control, ending = ({*filter(test, range(model.vocab_size))} for test in (model.is_control, model.stops))

    expected = Expectations(
        vocabulary=vocabulary,
        comparison=comparison,
        known_pre_tokenizer=conversion.known_pre_tokenizer,
        stops=stops,
        templates=jinja,
        named_tokens=named,
        reference=reference(source, loaded, len(vocabulary.tokens), settings),
        context_length=conversion.get(f"{architecture}.context_length") or 0,
        is_reranker=conversion.get(f"{architecture}.pooling_type") == RANK_POOLING,
        control_tokens=control,
        ending_tokens=ending,
        # llama.cpp reads Phi-3's window, and then turns it off.
        has_windows=bool(conversion.get(f"{architecture}.attention.sliding_window")) and architecture != "phi3",
        lost_rope=lost_rope,
    )
    return PlannedFile(conversion, metadata, loaded, expected)
