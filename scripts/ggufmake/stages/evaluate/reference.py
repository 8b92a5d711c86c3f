"""Stage: keeps the unquantized model's predictions, so that it runs once however many files are judged.

Whole distributions would take 600 kB a token at a vocabulary of 150,000, and a top-k cut would understate the KL
divergence. So each token at least as likely as QUANTUM is kept, and the rest are drawn systematically, one for each
QUANTUM of their probability. The sum stays unbiased, and a position never holds more than 1 / QUANTUM + 1 entries.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ggufmake import console
from ggufmake.errors import UserError
from ggufmake.llama.batches import BatchedModel
from ggufmake.llama.build import Build
from ggufmake.stages.evaluate import passages as passages_file
from ggufmake.stages.evaluate import retrieval

QUANTUM = 2.0**-13
HEAD = np.dtype([("entries", "<u4"), ("top", "<u4"), ("loss", "<f4")])
ENTRY = np.dtype([("token", "<u4"), ("log_p", "<f4")])


def log_softmax(logits: NDArray[np.float32]) -> NDArray[np.float32]:
    shifted = logits - logits.max()
    return shifted - np.float32(np.log(np.exp(shifted).sum(dtype=np.float64)))


@dataclass(frozen=True)
class Prediction:
    """The reference at one position: its likeliest token, its loss on the text's token, and its distribution."""

    top: int
    loss: float
    entries: NDArray[np.void]

    @staticmethod
    def of(log_p: NDArray[np.float32], target: int, random: np.random.Generator) -> Prediction:
        chances = np.minimum(np.exp(log_p, dtype=np.float64) / QUANTUM, 1)
        marks = np.floor(np.cumsum(chances) + random.random())
        kept = np.flatnonzero(np.diff(marks, prepend=0))
        entries = np.empty(len(kept), ENTRY)
        entries["token"], entries["log_p"] = kept, log_p[kept]
        return Prediction(int(log_p.argmax()), -float(log_p[target]), entries)

    def divergence(self, log_q: NDArray[np.float32]) -> float:
        log_p = self.entries["log_p"].astype(np.float64)
        return float((np.maximum(np.exp(log_p), QUANTUM) * (log_p - log_q[self.entries["token"]])).sum())

    def __bytes__(self) -> bytes:
        return np.array((len(self.entries), self.top, self.loss), HEAD).tobytes() + self.entries.tobytes()


def read(path: Path) -> Iterator[Prediction]:
    """One position at a time. To ask for more than the file holds is an error."""
    with path.open("rb") as file:

        def take(kind: np.dtype[np.void], count: int) -> NDArray[np.void]:
            if len(data := file.read(kind.itemsize * count)) < kind.itemsize * count:
                raise UserError(f"{path} is cut short.", "Delete it and run the command again.")
            return np.frombuffer(data, kind)

        while True:
            count, top, loss = take(HEAD, 1).item()
            yield Prediction(top, loss, take(ENTRY, count))


def run(base: Path, passages: Path, build: Build, output: Path) -> None:
    """Run the unquantized model over the passages."""
    label = f"Running {base.name} for the reference"
    if trial := retrieval.load(passages):
        output.write_bytes(retrieval.outputs(build, base, trial, label, as_served=False).astype("<f4").tobytes())
        return
    (about, text), random = passages_file.load(passages), np.random.default_rng(0)
    progress = console.Progress(label, about["tokens"])
    with BatchedModel(build, base) as model, output.open("wb") as file:
        for logits, passage in zip(model.logits(text, progress), text, strict=True):
            for row, target in zip(logits, passage.targets, strict=True):
                file.write(bytes(Prediction.of(log_softmax(row), target, random)))
