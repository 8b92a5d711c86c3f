"""The statistics of a corpus that the model wrote itself, on their way from the corpus step to the imatrix step."""

import io
import zipfile
from pathlib import Path

import numpy as np

from ggufmake import files
from ggufmake.llama.imatrix_file import Importances

SUBJECT = "subject"


def place(corpus: Path) -> Path:
    return corpus.with_suffix(".npz")


def _subject(corpus: Path, model_sha256: str) -> str:
    return files.digest(files.sha256(corpus), model_sha256)


def save(corpus: Path, model_sha256: str, tensors: Importances) -> None:
    np.savez(content := io.BytesIO(), allow_pickle=False, **tensors, **{SUBJECT: _subject(corpus, model_sha256)})
    files.write_bytes(place(corpus), content.getvalue())


def load(corpus: Path, model_sha256: str) -> Importances | None:
    """None if there are none for this very text and model, or if they are damaged."""
    try:
        with np.load(place(corpus)) as stored:  # each member of a zip file has a checksum
            tensors = dict(stored)
    except OSError, EOFError, ValueError, zipfile.BadZipFile:
        return None
    return tensors if str(tensors.pop(SUBJECT, "")) == _subject(corpus, model_sha256) else None
