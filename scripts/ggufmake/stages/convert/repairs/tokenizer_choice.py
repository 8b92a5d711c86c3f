"""Chooses by evidence the tokenizer settings under which llama.cpp comes nearest to the source's token ids."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, product
from pathlib import Path
from typing import Any

from ggufmake.llama import abilities
from ggufmake.llama.build import Build
from ggufmake.llama.converter import Conversion
from ggufmake.llama.runtime import Model
from ggufmake.llama.tokens import PREFIX
from ggufmake.source.vocabulary import Vocabulary
from ggufmake.stages.convert.checks.token_ids import Comparison
from ggufmake.stages.convert.repairs import token_tables


@dataclass(frozen=True)
class Trial:
    """Some settings, and the texts that llama.cpp gets wrong under them."""

    settings: dict[str, Any]
    wrong: list[str]
    odd: list[str]
    hopeless: bool

    @property
    def score(self) -> tuple[bool, int, int]:
        return self.hopeless, len(self.wrong), len(self.odd)


def _variations(build: Build, conversion: Conversion, vocabulary: Vocabulary) -> list[dict[str, Any]]:
    kind = conversion.get(PREFIX + "model")
    if kind == "gpt2":
        known = [conversion.known_pre_tokenizer] if conversion.known_pre_tokenizer else []
        others = abilities.byte_level_pre_tokenizers(
            build.tree, whole_words=bool(vocabulary.definition["model"].get("ignore_merges"))
        )
        return [{"pre": name} for name in dict.fromkeys(known + others)]
    if kind == "llama":
        return [{"add_space_prefix": prefix} for prefix in (True, False)]
    if kind == "t5":
        choices = product((True, False), repeat=2)
        return [{"add_space_prefix": prefix, "remove_extra_whitespaces": extra} for prefix, extra in choices]
    return [{}]


def _apply(conversion: Conversion, settings: dict[str, Any]) -> None:
    for key, value in settings.items():
        conversion.set(PREFIX + key, value)


def settle(conversion: Conversion, comparison: Comparison, build: Build, path: Path) -> None:
    """Puts the best settings into the conversion, and leaves them at `path` as a file that is only a tokenizer."""
    tables = token_tables.candidates(conversion, comparison.vocabulary)
    original = {key: conversion.get(PREFIX + key) for table in tables for key in table}

    def attempts() -> Iterator[tuple[dict[str, Any], Model]]:
        for table in tables:
            _apply(conversion, original | table)
            conversion.write_metadata(path)
            for variation in _variations(build, conversion, comparison.vocabulary):
                overrides = {PREFIX + key: value for key, value in variation.items()}
                with Model(build, path, vocab_only=True, overrides=overrides) as model:
                    yield original | table | variation, model

    best: Trial | None = None
    for settings, model in attempts():
        # Counting stops where this trial can no longer win.
        wrong = list(islice(comparison.wrong_probes(model), len(best.wrong) + 1 if best else None))
        hopeless = bool(best and len(wrong) > len(best.wrong)) or bool(comparison.beyond_wide_spaces(model, wrong))
        most = len(best.odd) + 1 if best and best.score[:2] == (False, len(wrong)) else None
        odd = [] if hopeless else list(islice(comparison.wrong_odd_texts(model), most))
        trial = Trial(settings, wrong, odd, hopeless)
        best = trial if best is None or trial.score < best.score else best
        if not any(best.score):
            break
    assert best
    _apply(conversion, best.settings)
    conversion.write_metadata(path)
