"""Reads an importance matrix as llama-quantize does."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ggufmake.llama.gguf_file import GgufFile


def load(path: Path, library: Path) -> dict[str, NDArray[np.float32]] | None:
    """Each tensor's mean squared activations. None for the format before GGUF, which is left to llama-quantize."""
    with path.open("rb") as stream:
        if stream.read(4) != b"GGUF":
            return None
    file, entries = GgufFile(path, library), {}
    for name in (name.removesuffix(".counts") for name in file.tensors if name.endswith(".counts")):
        stored = file.data(f"{name}.counts").view(np.float32).reshape(-1, 1)
        counts = np.floor(stored.astype(np.float64) + 0.5).astype(np.float32)
        sums = file.data(f"{name}.in_sum2").view(np.float32).reshape(len(counts), -1)
        # An expert that the text never reached weighs all its columns alike.
        entries[name] = np.divide(sums, counts, out=np.ones_like(sums), where=counts > 0).ravel()
    return entries
