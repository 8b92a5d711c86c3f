"""Races the encoders against ggml on one core."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from tabulate import tabulate

from ggufmake import encoders
from ggufmake.encoders.formats import FORMATS
from ggufmake.llama.build import Build
from ggufmake.llama.ggml import Ggml


def _fastest(work: Callable[[], Any], repeats: int) -> tuple[float, Any]:
    seconds = []
    for _ in range(repeats):
        start = time.thread_time()
        result = work()
        seconds.append(time.thread_time() - start)
    return min(seconds), result


def measure(library: Path, weights: np.ndarray) -> list[dict[str, Any]]:
    """Nanoseconds per weight for each type, on a matrix whose width divides by 256.

    We read it as bf16. ggml is handed the same values already widened, which leaves that cost out of its time.
    """
    ggml = Ggml(Build(), library)
    source = ggml.quantize("bf16", weights, None)
    rows = ggml.dequantize("bf16", source)
    imatrix = np.random.default_rng(0).lognormal(size=rows.shape[1:]).astype(np.float32)
    results = []
    for name in sorted(encoders.TYPES):
        for importance in [imatrix] if FORMATS[name].needs_importance else [None, imatrix]:
            ggml.quantize(name, rows[:1], importance)  # its tables are not timed
            theirs, expected = _fastest(partial(ggml.quantize, name, rows, importance), 2)
            out = np.zeros_like(expected)
            ours, _ = _fastest(partial(encoders.encode, name, "bf16", source, importance, out, ggml.grid(name)), 5)
            assert np.array_equal(out, expected), f"{name} differs from ggml"
            results.append(
                {
                    "type": name,
                    "imatrix": importance is not None,
                    "ggml_ns": theirs * 1e9 / rows.size,
                    "ours_ns": ours * 1e9 / rows.size,
                    "ratio": theirs / ours,
                }
            )
    return results


def table(results: list[dict[str, Any]]) -> str:
    return tabulate(results, "keys", "github", floatfmt=".1f")
