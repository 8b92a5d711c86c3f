"""Runs a model over many sequences: writing them side by side, or reading them one after another."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggufmake.console import Progress
from ggufmake.errors import UserError
from ggufmake.llama.runtime import Model, finite, sample


@dataclass
class Passage:
    """Tokens of which those before `first` are only context."""

    tokens: list[int]
    first: int

    @property
    def targets(self) -> list[int]:
        return self.tokens[self.first :]


@dataclass(frozen=True)
class Scrap:
    """A few tokens, from some position on."""

    start: int
    tokens: list[int]

    @property
    def placed(self) -> list[tuple[int, int]]:
        return list(enumerate(self.tokens, self.start))


@dataclass
class _Sequence:
    passage: Passage
    random: np.random.Generator
    decoded: int = 0


class BatchedModel(Model):
    @contextmanager
    def _session(self, length: int, sequences: int, **further: object) -> Iterator[tuple[Any, Any]]:
        cells = length * sequences
        settings = {"n_seq_max": sequences, "kv_unified": True, "op_offload": True, **further}
        with self._context(cells, cells, **settings) as context:
            batch = self._api.llama_batch_init(cells, 0, 1)
            try:
                yield context, batch
            finally:
                self._api.llama_batch_free(batch)

    def _step(self, context: Any, batch: Any, rows: Sequence[tuple[int, int, int, bool]]) -> NDArray[np.float32]:
        """Each row is a sequence, a position, a token and whether its logits are wanted. The next step reuses them."""
        batch.n_tokens = len(rows)
        for index, (sequence, position, token, wanted) in enumerate(rows):
            batch.token[index], batch.pos[index], batch.logits[index] = token, position, wanted
            batch.n_seq_id[index], batch.seq_id[index][0] = 1, sequence
        if self._api.llama_decode(context, batch):
            raise self._failure("llama.cpp cannot run the model")
        shape = (sum(row[3] for row in rows), self.vocab_size)
        logits = np.ctypeslib.as_array(self._api.llama_get_logits(context), shape)
        if not finite(logits):
            raise UserError(
                "The model gives logits that are not finite.", "Use a type with more bits, or another text."
            )
        return logits

    def _forget(self, context: Any, sequence: int) -> None:
        self._api.llama_memory_seq_rm(self._api.llama_get_memory(context), sequence, -1, -1)

    def logits(self, passages: Sequence[Passage], progress: Progress) -> Iterator[NDArray[np.float32]]:
        """For each passage, the logits that predict its targets. Each array lasts until the next is asked for."""
        with self._session(max(len(passage.tokens) for passage in passages), 1) as (context, batch):
            for passage in passages:
                rows = [(0, at, token, at + 1 >= passage.first) for at, token in enumerate(passage.tokens[:-1])]
                yield self._step(context, batch, rows)
                self._forget(context, 0)
                progress.add(len(passage.targets))

    @property
    def keeps_a_state(self) -> bool:
        """Whether any layer sums up the text so far, rather than attending to its tokens."""
        return bool(self._api.llama_model_is_recurrent(self._model) or self._api.llama_model_is_hybrid(self._model))

    def logits_after(self, scraps: Sequence[Scrap], last: Scrap) -> NDArray[np.float32]:
        """The logits of `last`, which follows the final scrap and sees them all. A scrap sees only itself.

        A sequence may start anywhere but cannot have gaps, so each scrap is one of its own, and they are then joined.
        """
        cells = sum(len(scrap.tokens) for scrap in (*scraps, last))
        with self._session(cells, len(scraps), **self._exact_settings) as (context, batch):
            rows = [(number, *placed, False) for number, scrap in enumerate(scraps) for placed in scrap.placed]
            self._step(context, batch, [*rows[:-1], (*rows[-1][:3], True)])
            for number in range(1, len(scraps)):
                self._api.llama_memory_seq_cp(self._api.llama_get_memory(context), number, 0, -1, -1)
            return self._step(context, batch, [(0, *placed, True) for placed in last.placed]).copy()

    def write(
        self, openings: Iterable[list[int]], total: int, each: int, room: int, sequences: int, seed: int, label: str
    ) -> list[Passage]:
        """Continues openings until it has written `total` tokens: at most `each` after one, and `room` with it.

        A pass over the weights serves all `sequences` at once, and one that ends gives its place to the next opening.
        """
        waiting, passages, progress = iter(openings), list[Passage](), Progress(label, total)
        running: dict[int, _Sequence] = {}
        with self._session(room, sequences) as (context, batch):
            while progress.done < total:
                for place in range(sequences):
                    promised = sum(each - len(sequence.passage.targets) for sequence in running.values())
                    if place not in running and progress.done + promised < total:
                        opening = next(waiting)
                        running[place] = _Sequence(
                            Passage(list(opening), len(opening)), np.random.default_rng([seed, len(passages)])
                        )
                        passages.append(running[place].passage)
                places = sorted(running)
                rows = [
                    (place, at, tokens[at], at + 1 == len(tokens))
                    for place in places
                    for tokens in [running[place].passage.tokens]
                    for at in range(running[place].decoded, len(tokens))
                ]
                for place, logits in zip(places, self._step(context, batch, rows), strict=True):
                    sequence, tokens = running[place], running[place].passage.tokens
                    sequence.decoded = len(tokens)
                    tokens.append(sample(logits, 1.0, sequence.random))
                    if self.stops(tokens[-1]) or len(tokens) >= min(room, sequence.passage.first + each):
                        self._forget(context, place)
                        del running[place]
                progress.add(len(places))
        return passages
