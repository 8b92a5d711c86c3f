"""Chooses the tokenizer settings under which llama.cpp gives the source's token ids, or refuses."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from ggufmake.checks import probes, tokenizer_limits
from ggufmake.checks.outcome import Failure
from ggufmake.llama.build import Build
from ggufmake.llama.converter import Conversion, pre_tokenizers
from ggufmake.llama.runtime import Model
from ggufmake.vocabulary import Vocabulary

PREFIX = "tokenizer.ggml."
# llama.cpp approximates some Unicode classes, which shows on odd strings even where its pre-tokenizer is the right one.
TOLERATED_ODD_TEXTS = 0.01


class Comparison:
    """The source's ids, as they are and as llama.cpp's known limits would leave them."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._limits = tokenizer_limits.applying_to(vocabulary)
        self._limited = self._edited(list(self._limits.values())) if self._limits else vocabulary.tokenizer
        self.probes = probes.PROBES + probes.with_added_tokens(vocabulary)
        self.odd_texts = probes.from_vocabulary(vocabulary)

    def _edited(self, edits: list[Callable[..., Any]]) -> Tokenizer:
        definition = reduce(lambda result, edit: edit(result), edits, self._vocabulary.definition)
        return Tokenizer.from_str(json.dumps(definition))

    def differs(self, model: Model, text: str) -> bool:
        ids = model.tokenize(text)
        return ids != self._vocabulary.encode(text) and ids != self._limited.encode(text, add_special_tokens=False).ids

    def differences(self, model: Model, texts: list[str]) -> list[str]:
        return [text for text in texts if self.differs(model, text)]

    def smallest(self, model: Model, texts: list[str]) -> str:
        """Describes the shortest text that still differs once every needless character is taken out."""

        def shrunk(text: str) -> str:
            shorter = (text[:n] + text[n + cut :] for cut in (32, 8, 2, 1) for n in range(0, len(text), cut))
            smaller = next((option for option in shorter if option and self.differs(model, option)), None)
            return shrunk(smaller) if smaller else text

        text = min(map(shrunk, sorted(texts, key=len)[:8]), key=len)
        return f"{text!r} is {self._vocabulary.encode(text)} in the source and {model.tokenize(text)} in llama.cpp"

    def limits_met(self, model: Model) -> list[str]:
        exact = self._vocabulary.encode
        affected = [text for text in self.probes if model.tokenize(text) != exact(text)]
        met = []
        for limit, edit in self._limits.items() if affected else ():
            edited = self._edited([edit])
            if texts := [text for text in affected if edited.encode(text, add_special_tokens=False).ids != exact(text)]:
                met.append(f"{limit} (as in {min(texts, key=len)[:60]!r})")
        return met


@dataclass(frozen=True)
class _Trial:
    table: dict[str, Any]
    overrides: dict[str, Any]
    score: tuple[int, int]


def _variations(conversion: Conversion) -> Iterator[dict[str, Any]]:
    kind = conversion.get(PREFIX + "model")
    if kind == "gpt2":
        known = [conversion.known_pre_tokenizer] if conversion.known_pre_tokenizer else []
        yield from ({"pre": name} for name in dict.fromkeys(known + pre_tokenizers()))
    elif kind == "llama":
        yield from ({"add_space_prefix": choice} for choice in (True, False))
    else:
        yield {}


def _apply(conversion: Conversion, settings: dict[str, Any]) -> None:
    for key, value in settings.items():
        conversion.set(PREFIX + key, value)


def settled(conversion: Conversion, comparison: Comparison, build: Build, path: Path) -> Model:
    """Puts the best settings into the conversion, and loads them as a tokenizer. `path` is scratch space."""
    original = {key.removeprefix(PREFIX): conversion.get(key) for key in conversion.names(PREFIX)}
    tables = list(conversion.token_tables())

    def trials() -> Iterator[_Trial]:
        for table in tables:
            _apply(conversion, table)
            conversion.write_metadata(path)
            for variation in _variations(conversion):
                overrides = {PREFIX + key: value for key, value in variation.items()}
                with Model(build, path, vocab_only=True, overrides=overrides) as model:
                    wrong = len(comparison.differences(model, comparison.probes))
                    odd = 0 if wrong else len(comparison.differences(model, comparison.odd_texts))
                yield _Trial(table, variation, (wrong, odd))

    best: _Trial | None = None
    for trial in trials():
        best = trial if best is None or trial.score < best.score else best
        if best.score == (0, 0):
            break
    assert best
    _apply(conversion, {key: original.get(key) for table in tables for key in table} | best.table | best.overrides)
    conversion.write_metadata(path)
    return Model(build, path, vocab_only=True)


def check(comparison: Comparison, model: Model, known: str | None) -> dict[str, Any]:
    """`known` is the pre-tokenizer that llama.cpp's authors made for this very tokenizer, if they did."""
    wrong, odd = comparison.differences(model, comparison.probes), comparison.differences(model, comparison.odd_texts)
    pre = model.metadata(PREFIX + "pre")
    if wrong or (len(odd) > TOLERATED_ODD_TEXTS * len(comparison.odd_texts) and not known):
        raise Failure(
            f"llama.cpp cannot tokenize as this model's tokenizer does. With its closest pre-tokenizer, {pre}, "
            f"the text {comparison.smallest(model, wrong or odd)}.",
            "The model would get ids that it was not trained on, until llama.cpp implements its tokenizer.",
        )
    limits = comparison.limits_met(model)
    if odd:
        limits.append(f"llama.cpp splits {len(odd)} random texts differently: {comparison.smallest(model, odd)}")
    return {"texts": len(comparison.probes) + len(comparison.odd_texts), "pre_tokenizer": pre, "limits": limits}
