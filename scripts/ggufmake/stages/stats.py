"""Stage: measures how far each tensor of a quantized file lies from the unquantized one."""

import math
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import local

import numpy as np
from tabulate import tabulate

from ggufmake import console, encoders, files, manifest
from ggufmake.llama.build import Build
from ggufmake.llama.ggml import Ggml
from ggufmake.llama.gguf_file import GgufFile
from ggufmake.measurements import Stats, TensorStats

CACHED_WEIGHTS = 1 << 17


def measure(
    original: GgufFile, quantized: GgufFile, ggml: Ggml, fallbacks: dict[str, str], threads: int
) -> list[TensorStats]:
    buffers = local()

    def one(name: str) -> TensorStats:
        tensor, source_type = quantized.tensors[name], original.tensors[name].type
        before, after, width = original.data(name), quantized.data(name), tensor.shape[0]
        squared = largest = energy = 0.0
        if len(getattr(buffers, "floats", ())) < width:
            buffers.floats = np.empty(max(CACHED_WEIGHTS, width), np.float32)
        # Integer tables are copied, and have no error to measure.
        for rows in tensor.slabs(CACHED_WEIGHTS) if source_type in ("f32", "f16", "bf16") else ():
            out = buffers.floats[: (rows.stop - rows.start) * width].reshape(-1, width)
            error, peak, power = encoders.error_sums(
                source_type, before[rows], ggml.dequantize(tensor.type, after[rows], out)
            )
            squared, largest, energy = squared + error, max(largest, peak), energy + power
        original.release(name)
        quantized.release(name)
        return {
            "name": name,
            "type": tensor.type,
            "shape": list(tensor.shape),
            "bits_per_weight": 8 * tensor.size / tensor.weights,
            "rmse": math.sqrt(squared / tensor.weights),
            "relative_rmse": math.sqrt(squared / energy) if energy else 0.0,
            "max_error": largest,
            "fallback": fallbacks.get(name),
        }

    progress, results = console.Progress(f"Inspecting {quantized.path.name}", len(quantized.tensors)), []
    with ThreadPoolExecutor(threads) as pool:
        for result in pool.map(one, quantized.tensors):
            results.append(result)
            progress.add()
    return results


def table(stats: Stats) -> str:
    rows = [
        [
            *(tensor["name"], tensor["type"], "x".join(map(str, tensor["shape"]))),
            *(tensor["bits_per_weight"], tensor["rmse"], tensor["relative_rmse"], tensor["max_error"]),
            tensor["fallback"] or "",
        ]
        for tensor in stats["tensors"]
    ]
    headers = ["tensor", "type", "shape", "bits", "RMSE", "relative", "max error", "fell back because"]
    types = ", ".join(f"{count} {kind}" for kind, count in stats["types"].items())
    heading = f"{stats['file']}: {console.size(stats['size'])}, {stats['bits_per_weight']:.2f} bits per weight; {types}"
    return f"{heading}\n\n{tabulate(rows, headers, floatfmt=('', '', '', '.2f', '.2e', '.2%', '.2e'))}\n"


def run(base: Path, gguf: Path, build: Build, output: Path, text: Path) -> None:
    """Write each tensor's type and error, as JSON and as a table."""
    record, quantized = manifest.read(gguf), GgufFile(gguf, build)
    tensors = measure(GgufFile(base, build), quantized, Ggml(build), record["fallbacks"], build.threads)
    layout = quantized.tensors.values()
    stats: Stats = {
        "file": gguf.name,
        "size": record["size"],
        "bits_per_weight": 8 * sum(tensor.size for tensor in layout) / sum(tensor.weights for tensor in layout),
        "types": dict(Counter(tensor.type for tensor in layout).most_common()),
        "tensors": tensors,
    }
    files.write_json(output, stats)
    files.write_text(text, table(stats))
