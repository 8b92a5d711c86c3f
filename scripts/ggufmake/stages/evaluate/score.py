"""Stage: compares one file's predictions with the reference."""

from pathlib import Path

import numpy as np

from ggufmake import console, files, manifest
from ggufmake.llama.batches import BatchedModel
from ggufmake.llama.build import Build
from ggufmake.stages.evaluate import passages as passages_file
from ggufmake.stages.evaluate import reference as reference_file
from ggufmake.stages.evaluate import statistics


def run(gguf: Path, passages: Path, reference: Path, build: Build, output: Path) -> None:
    """Score a file on one text."""
    (about, text), predictions, rows = passages_file.load(passages), reference_file.read(reference), []
    progress = console.Progress(f"Evaluating {manifest.read(gguf)['file']}", about["tokens"])
    with BatchedModel(build, gguf, for_generation=True) as model:
        for logits, passage in zip(model.logits(text, progress), text, strict=True):
            for row, target in zip(logits, passage.targets, strict=True):
                log_q, expected = reference_file.log_softmax(row), next(predictions)
                rows.append((expected.divergence(log_q), -log_q[target], expected.loss, log_q.argmax() == expected.top))
    files.write_json(output, {"text": about, **statistics.summarize(*np.array(rows, np.float64).T)})


def gather(gguf: Path, names: list[str], scores: list[Path], output: Path) -> None:
    """Put a file's scores on all the texts in one place."""
    texts = dict(zip(names, map(files.read_json, scores), strict=True))
    files.write_json(output, {"file": gguf.name, "sha256": manifest.read(gguf)["sha256"], "texts": texts})
