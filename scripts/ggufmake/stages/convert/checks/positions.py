"""Proves that the GGUF treats far tokens as the source does, where a wrong rope or window first shows.

A long text would take too long. A few scraps of text are placed far apart instead, and a last one reads them all.
"""

from itertools import pairwise
from pathlib import Path
from typing import Any

import torch

from ggufmake.llama.batches import BatchedModel, Scrap
from ggufmake.llama.build import Build
from ggufmake.llama.runtime import Model
from ggufmake.manifest import Check
from ggufmake.stages.convert.checks import logits, probes
from ggufmake.stages.convert.checks.expectations import Expectations
from ggufmake.stages.convert.checks.outcome import Failure, NotRun
from ggufmake.stages.convert.checks.probes import LOGITS_TEXT

READING_TOKENS, SCRAP_TOKENS = 24, 6
# Far enough for the slow frequencies to turn. Much further, float32 angles differ by their rounding alone.
USUAL_REACH, BEYOND, SHORTEST_CONTEXT = 8192, 256, 128
# For a model that cannot skip positions.
WHOLE_TEXT_TOKENS = 256


def _rope(config: Any) -> dict[str, Any]:
    rope = getattr(config, "rope_parameters", None) or {}
    return dict(rope.get("full_attention") or rope)


def _window(config: Any) -> int | None:
    slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    return getattr(config, "sliding_window", None) if slides else None


def _limits(expected: Expectations) -> list[str]:
    """What llama.cpp does otherwise, whatever the file says."""
    limits, rope, window = [], _rope(expected.reference.config), _window(expected.reference.config)
    if window and window < expected.context_length and not expected.has_windows:
        limits.append(f"llama.cpp applies no sliding window to this architecture, so it differs after {window} tokens")
    if rope.get("rope_type") == "longrope" and rope["long_factor"] != rope["short_factor"]:
        limits.append(
            f"with a context size over {rope['original_max_position_embeddings']}, llama.cpp gives shorter texts too "
            "the rope that transformers keeps for longer ones"
        )
    return limits


def _scraps(tokens: list[int], reach: int, window: int | None) -> tuple[list[Scrap], Scrap]:
    """The last one repeats the others' tokens, which a trained model then looks back for."""
    last = Scrap(reach - READING_TOKENS, tokens[1 : 1 + READING_TOKENS])
    # The edge of a window passes over the fourth scrap while the last one is read.
    edge = last.start - window + SCRAP_TOKENS if window and 4 * SCRAP_TOKENS < window < last.start else reach * 3 // 4
    starts = sorted([0, reach // 4, reach // 2, edge])
    apart = [start for start, following in pairwise([*starts, last.start - 1]) if start + SCRAP_TOKENS <= following]
    scraps = [Scrap(start, tokens[SCRAP_TOKENS * n :][:SCRAP_TOKENS]) for n, start in enumerate(apart)]
    return [*scraps, Scrap(last.start - 1, tokens[:1])], last


def _visibility(config: Any, scraps: list[Scrap], window: int | None) -> dict[str, torch.Tensor]:
    """For each type of layer that the model has."""
    places = torch.tensor([position for scrap in scraps for position, _ in scrap.placed])
    owners = torch.tensor([number for number, scrap in enumerate(scraps) for _ in scrap.tokens])
    distance = places[:, None] - places
    full = (distance >= 0) & ((owners[:, None] == owners) | (owners[:, None] == len(scraps) - 1))
    sees = {"full_attention": full, "sliding_attention": full & (distance < window) if window else full}
    if chunk := getattr(config, "attention_chunk_size", None):
        sees["chunked_attention"] = full & (places[:, None] // chunk == places // chunk)
    kinds = {*(getattr(config, "layer_types", None) or ["sliding_attention"])}
    if not kinds <= sees.keys():
        raise NotRun(f"it has layers of the type {min(kinds - sees.keys())}")
    return {kind: sees[kind] for kind in kinds}


def applies_to(expected: Expectations) -> bool:
    """Learnt positions have nothing to get wrong, and a model with no head gives transformers no logits."""
    reference = expected.reference
    if not reference.exists or expected.context_length < SHORTEST_CONTEXT:
        return False
    return reference.model.get_output_embeddings() is not None and bool(
        _rope(reference.config) or _window(reference.config)
    )


class Probe:
    """Reads the same scraps with llama.cpp and with transformers, up to position `reach`."""

    def __init__(self, expected: Expectations, reach: int | None = None) -> None:
        self._expected, config = expected, expected.reference.config
        self._window, self._rope = _window(config) if expected.has_windows else None, _rope(config)
        original, chunk = self._rope.get("original_max_position_embeddings"), getattr(config, "attention_chunk_size", 0)
        furthest = max([USUAL_REACH, *filter(None, [original, chunk, self._window])]) + BEYOND
        self.reach = reach or min(expected.context_length, furthest)
        self._tokens = expected.vocabulary.encode(LOGITS_TEXT, add_special=True)[: logits.TOKENS]
        self._scraps, self._last = _scraps(self._tokens, self.reach, self._window)

    def in_llama_cpp(self, build: Build, file: Path, architecture: str) -> logits.Values:
        overrides = {}
        if self._rope.get("rope_type") == "longrope" and self.reach > self._rope["original_max_position_embeddings"]:
            # llama.cpp takes the long rope from the size of the context, and ours is tiny.
            overrides[f"{architecture}.rope.scaling.original_context_length"] = 1
        with BatchedModel(build, file, overrides=overrides) as far:
            if far.keeps_a_state:
                raise NotRun("its recurrent layers cannot skip from one position to another")
            return far.logits_after(self._scraps, self._last)

    def _in_transformers(self, model: Model, rounded: bool) -> logits.Values:
        reference, scraps = self._expected.reference, [*self._scraps, self._last]
        sees = _visibility(reference.config, scraps, self._window)
        positions, tokens = zip(*(placed for scrap in scraps for placed in scrap.placed), strict=True)
        try:
            values = reference.logits_at(list(tokens), list(positions), sees, rounded)[-len(self._last.tokens) :]
        except Exception as error:
            raise NotRun(f"transformers cannot skip positions in this model ({type(error).__name__})") from None
        return logits.without_spare_rows(values, model, self._expected.vocabulary)

    def agreement(self, build: Build, file: Path, model: Model) -> logits.Agreement:
        actual = self.in_llama_cpp(build, file, model.architecture)
        exact, known = self._in_transformers(model, False), self._expected.reference.tolerance
        return logits.agreement(actual, exact, lambda: self._in_transformers(model, True), known)


def _on_a_whole_text(model: Model, expected: Expectations, reach: int) -> logits.Agreement:
    tokens = expected.vocabulary.encode(probes.long_text(), add_special=True)[:reach]

    def of_source(rounded: bool) -> logits.Values:
        values = expected.reference.outputs(tokens, embeds=False, rounded=rounded)[-READING_TOKENS:]
        return logits.without_spare_rows(values, model, expected.vocabulary)

    return logits.agreement(model.outputs(tokens)[-READING_TOKENS:], of_source(False), lambda: of_source(True))


def _agreeing_length(build: Build, file: Path, model: Model, expected: Expectations, reach: int) -> int:
    """The last of some doubling lengths before the first at which the logits differ."""
    length = SHORTEST_CONTEXT
    while length < reach and Probe(expected, length).agreement(build, file, model).holds:
        length *= 2
    return length // 2


def check(build: Build, file: Path, model: Model, expected: Expectations) -> Check:
    probe, limits = Probe(expected), _limits(expected)
    reach, lost = probe.reach, expected.lost_rope
    try:
        found = probe.agreement(build, file, model)
    except NotRun as reason:
        reach, lost = min(reach, WHOLE_TEXT_TOKENS), None
        found = _on_a_whole_text(model, expected, reach)
        limits.append(f"the logits were compared only as far as token {reach}: {reason}")
    if lost and not found.holds:
        limits.append(
            f"llama.cpp cannot apply {lost.setting} to this architecture, so it differs after about "
            f"{_agreeing_length(build, file, model, expected, reach)} tokens (by {found.difference:.0%} at {reach})"
        )
        with expected.reference.with_rope(lost.applied):  # that must explain all of the difference
            found = probe.agreement(build, file, model)
    if not found.holds:
        raise Failure(
            f"Around position {reach}, llama.cpp's logits differ from transformers' {found}.",
            "llama.cpp does not apply config.json's rope or sliding-window settings to this architecture. "
            "Short texts are hardly affected.",
        )
    return Check(tokens=reach) | found.figures | {"limits": limits}
