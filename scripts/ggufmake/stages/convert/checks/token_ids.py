"""Proves that llama.cpp gives the source's token ids."""

import json
import re
from collections.abc import Callable, Iterator
from functools import cache, reduce
from typing import Any

from tokenizers import Tokenizer

from ggufmake.llama.runtime import Model
from ggufmake.llama.tokens import PREFIX
from ggufmake.manifest import Check
from ggufmake.source.vocabulary import Vocabulary
from ggufmake.stages.convert.checks import probes, tokenizer_limits
from ggufmake.stages.convert.checks.outcome import Failure

# llama.cpp approximates some Unicode classes, which shows on odd strings even where its pre-tokenizer is the right one.
TOLERATED_ODD_TEXTS = 0.01
BATCH = 20
WIDE_SPACE = re.compile(r"[^\S\x00-\x7f]")


class Comparison:
    """The source's ids, as they are and as llama.cpp's known limits would leave them."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary, self._exact = vocabulary, cache(vocabulary.encode)
        self._limits = tokenizer_limits.applying_to(vocabulary)
        self._limited = self._edited(list(self._limits.values())) if self._limits else vocabulary.tokenizer
        self.probes = probes.PROBES + probes.with_added_tokens(vocabulary)
        self.odd_texts = probes.from_vocabulary(vocabulary)

    def _edited(self, edits: list[Callable[..., Any]]) -> Tokenizer:
        definition = reduce(lambda result, edit: edit(result), edits, self.vocabulary.definition)
        return Tokenizer.from_str(json.dumps(definition))

    def differs(self, model: Model, text: str) -> bool:
        ids = self._key(model.tokenize(text))
        return ids != self._key(self._exact(text)) and ids != self._key(self._limited_ids(text))

    def _limited_ids(self, text: str) -> list[int]:
        return list(self._limited.encode(text, add_special_tokens=False).ids)

    def _key(self, ids: list[int]) -> list[int]:
        """To a Unigram, the same pieces in another order are a tie, which only the rounding of a sum breaks."""
        return sorted(ids) if self.vocabulary.is_unigram else ids

    def wrong_probes(self, model: Model) -> Iterator[str]:
        return (text for text in self.probes if self.differs(model, text))

    def wrong_odd_texts(self, model: Model) -> Iterator[str]:
        """Tried a batch at a time, because llama.cpp compiles its regexes anew for every text."""
        for start in range(0, len(self.odd_texts), BATCH):
            batch = self.odd_texts[start : start + BATCH]
            if self.differs(model, joined := "".join(batch)):
                yield from [text for text in batch if self.differs(model, text)] or [joined]

    def beyond_wide_spaces(self, model: Model, texts: list[str]) -> list[str]:
        """llama.cpp takes a space such as U+3000 out of any range of characters that a pre-tokenizer has it in."""
        return [text for text in texts if self.differs(model, WIDE_SPACE.sub(" ", text))]

    def shrunk(self, model: Model, text: str) -> str:
        """What still differs once every needless character is taken out."""
        shorter = (text[:n] + text[n + cut :] for cut in (32, 8, 2, 1) for n in range(0, len(text), cut))
        smaller = next((option for option in shorter if option and self.differs(model, option)), None)
        return self.shrunk(model, smaller) if smaller else text

    def smallest(self, model: Model, texts: list[str]) -> str:
        text = min((self.shrunk(model, text) for text in sorted(texts, key=len)[:8]), key=len)
        return f"{text!r} is {self._exact(text)} in the source and {model.tokenize(text)} in llama.cpp"

    def limits_met(self, model: Model) -> list[str]:
        exact = self._exact
        affected = [text for text in self.probes if model.tokenize(text) != exact(text)]
        met = []
        for limit, edit in self._limits.items() if affected else ():
            edited = self._edited([edit])
            if texts := [text for text in affected if edited.encode(text, add_special_tokens=False).ids != exact(text)]:
                met.append(f"{limit} (as in {min(texts, key=len)[:60]!r})")
        tied = [text for text in affected if model.tokenize(text) != self._limited_ids(text)]
        if tied := [text for text in tied if not self.differs(model, text)]:
            met.append(f"llama.cpp breaks a Unigram's ties in another order (as in {min(tied, key=len)[:60]!r})")
        return met


def check(comparison: Comparison, model: Model, known: str | None) -> Check:
    """`known` is the pre-tokenizer that llama.cpp's authors made for this very tokenizer, if they did."""
    differing, pre = list(comparison.wrong_probes(model)), model.metadata(PREFIX + "pre")
    wrong = comparison.beyond_wide_spaces(model, differing)
    odd = [] if wrong else list(comparison.wrong_odd_texts(model))
    if odd and not wrong and pre != known:
        too_many = len(odd) > TOLERATED_ODD_TEXTS * len(comparison.odd_texts)
        wrong = odd if too_many else [text for text in odd if comparison.shrunk(model, text).isascii()]
    if wrong:
        closest = f"With its closest pre-tokenizer, {pre}, the" if model.metadata(PREFIX + "model") == "gpt2" else "The"
        raise Failure(
            "llama.cpp cannot tokenize as this model's tokenizer does. "
            f"{closest} text {comparison.smallest(model, wrong)}.",
            "The model would get ids that it was not trained on, until llama.cpp implements its tokenizer.",
        )
    limits = comparison.limits_met(model)
    if differing:
        limits.append(f"llama.cpp splits at non-ASCII spaces differently: {comparison.smallest(model, differing)}")
    if odd:
        limits.append(f"llama.cpp splits {len(odd)} random texts differently: {comparison.smallest(model, odd)}")
    return {"texts": len(comparison.probes) + len(comparison.odd_texts), "pre_tokenizer": pre, "limits": limits}
