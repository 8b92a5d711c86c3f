"""Stage: compares one file's predictions with the reference."""

from pathlib import Path

import numpy as np

from ggufmake import console, files, manifest
from ggufmake.llama.batches import BatchedModel
from ggufmake.llama.build import Build
from ggufmake.measurements import SELF_WRITTEN, EvaluationText
from ggufmake.stages.evaluate import passages as passages_file
from ggufmake.stages.evaluate import reference as reference_file
from ggufmake.stages.evaluate import retrieval, statistics


def run(gguf: Path, passages: Path, reference: Path, build: Build, output: Path) -> None:
    """Score a file on one text."""
    if trial := retrieval.load(passages):
        files.write_json(output, retrieval.score(build, gguf, trial, reference))
        return
    (about, text), predictions, rows = passages_file.load(passages), reference_file.read(reference), []
    progress = console.Progress(f"Evaluating {gguf.name}", about["tokens"])
    with BatchedModel(build, gguf, for_generation=True) as model:
        for logits, passage in zip(model.logits(text, progress), text, strict=True):
            for row, target in zip(logits, passage.targets, strict=True):
                log_q, expected = reference_file.log_softmax(row), next(predictions)
                rows.append((expected.divergence(log_q), -log_q[target], expected.loss, log_q.argmax() == expected.top))
    files.write_json(output, {"text": about, **statistics.summarize(*np.array(rows, np.float64).T)})


def _title(name: str, about: EvaluationText, names: list[str]) -> str:
    """The default text's name would be untrue of a model that cannot write."""
    return "sample" if names == [SELF_WRITTEN] and "queries" in about and not about["source"] else name


def gather(gguf: Path, names: list[str], scores: list[Path], output: Path) -> None:
    """Put a file's scores on all the texts in one place."""
    found = zip(names, map(files.read_json, scores), strict=True)
    texts = {_title(name, score["text"], names): score for name, score in found}
    files.write_json(output, {"file": gguf.name, "sha256": manifest.read(gguf)["sha256"], "texts": texts})
