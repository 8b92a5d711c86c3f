"""Writes a copy of the unquantized file with each tensor that we can supply already at its planned type.

llama-quantize passes such a tensor through untouched, and encodes the rest itself.
"""

import os
import zlib
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from pathlib import Path
from threading import local

import numpy as np
from numpy.typing import NDArray

from ggufmake import console, encoders
from ggufmake.llama import imatrix_file
from ggufmake.llama.ggml import Ggml
from ggufmake.llama.gguf_file import EMBEDDING, OUTPUT, GgufFile, TensorEntry
from ggufmake.llama.quantizer import Quantizer, TypePlan
from ggufmake.stages.quantize import certification
from ggufmake.stages.quantize.sharing import Siblings

ENCODED, REUSED = "encoded", "reused"
SAMPLED_ROWS = 2


class _Stager:
    def __init__(
        self, source: GgufFile, ggml: Ggml, imatrix: dict[str, NDArray[np.float32]], siblings: Siblings
    ) -> None:
        self._source, self._ggml, self._imatrix, self._siblings = source, ggml, imatrix, siblings
        self._buffers = local()

    def _importance(self, tensor: TensorEntry, row: int) -> NDArray[np.float32] | None:
        entry = self._imatrix.get(tensor.name)
        return None if entry is None else entry.reshape(-1, tensor.shape[0])[row // tensor.shape[1]]

    def fits_imatrix(self, tensor: TensorEntry, kind: str) -> bool:
        """False wherever llama-quantize might refuse the imatrix, so that it still gets the chance to."""
        entry = self._imatrix.get(tensor.name)
        if entry is None:
            return not (self._imatrix and kind == "q2_K") or tensor.name in (EMBEDDING, OUTPUT)
        return entry.size == tensor.weights // tensor.shape[1]

    def _encode(self, file: int, target: TensorEntry, rows: slice, is_sampled: bool) -> bool:
        tensor, row_bytes = self._source.tensors[target.name], target.size // target.rows
        data, weights = self._source.data(tensor.name)[rows], self._importance(tensor, rows.start)
        size = len(data) * row_bytes
        if len(getattr(self._buffers, "out", ())) < size:  # fresh memory is slow to touch
            self._buffers.out = np.empty(size, np.uint8)
        out = self._buffers.out[:size].reshape(len(data), row_bytes)
        if not encoders.encode(target.type, tensor.type, data, weights, out):
            return False
        if is_sampled:
            row = zlib.crc32(tensor.name.encode()) % len(data)
            original = self._ggml.dequantize(tensor.type, data[row : row + 1])
            if not np.array_equal(self._ggml.quantize(target.type, original, weights)[0], out[row]):
                return False
        _write(file, out, target.offset + rows.start * row_bytes)
        return True

    def _copy(self, file: int, target: TensorEntry, route: str | None) -> bool:
        data = self._siblings.find(target.name, target.type) if route else self._source.data(target.name)
        if data is not None:
            _write(file, data, target.offset)
        return data is not None

    def write(self, path: Path, types: dict[str, str], routes: dict[str, str], threads: int) -> set[str]:
        """Returns the tensors that could not be supplied after all."""
        layout = self._source.lay_out(path, {name: types[name] for name in routes})
        total = sum(layout[name].weights for name, route in routes.items() if route == ENCODED)
        progress, failed = console.Progress(f"Encoding {self._source.path.stem}", total), set()
        with path.open("r+b", buffering=0) as stream, ThreadPoolExecutor(threads) as pool:
            file, tasks = stream.fileno(), []
            for name, target in layout.items():
                if routes.get(name) != ENCODED:
                    tasks.append((name, 0, pool.submit(self._copy, file, target, routes.get(name))))
                    continue
                slabs = list(target.slabs(1 << 22))
                for number, rows in enumerate(slabs):
                    is_sampled = number % max(1, len(slabs) // SAMPLED_ROWS) == 0
                    weights = (rows.stop - rows.start) * target.shape[0]
                    tasks.append((name, weights, pool.submit(self._encode, file, target, rows, is_sampled)))
            for name, pieces in groupby(tasks, key=lambda task: task[0]):
                for _, weights, task in pieces:
                    if not task.result():
                        failed.add(name)
                    progress.add(weights)
                self._source.release(name)
        return failed


def _write(file: int, data: NDArray[np.uint8], offset: int) -> None:
    rest = data.reshape(-1)
    while len(rest):
        written = os.pwrite(file, rest[: 1 << 30].data, offset)
        rest, offset = rest[written:], offset + written


def prepare(source: GgufFile, plan: TypePlan, quantizer: Quantizer, siblings: Siblings, path: Path) -> dict[str, str]:
    """Writes the staged file, if there is anything to put in it. Returns how each supplied tensor was got."""
    library = quantizer.ggml_library()
    imatrix = imatrix_file.means(quantizer.imatrix, quantizer.build) if quantizer.imatrix else {}
    if library is None or imatrix is None:
        return {}
    ggml = Ggml(quantizer.build, library)
    stager = _Stager(source, ggml, imatrix, siblings)
    changed = {name: kind for name, kind in plan.types.items() if kind != source.tensors[name].type}
    usable = {name: kind for name, kind in changed.items() if stager.fits_imatrix(source.tensors[name], kind)}
    ours = {kind for kind in set(usable.values()) & encoders.TYPES if certification.is_certified(library, ggml, kind)}
    routes = {name: ENCODED for name, kind in usable.items() if kind in ours}
    routes |= {name: REUSED for name, kind in usable.items() if siblings.offers(name, kind)}

    while routes and (failed := stager.write(path, plan.types, routes, quantizer.build.threads)):
        for name in failed:
            if routes.pop(name) == REUSED:
                routes |= {name: ENCODED} if plan.types[name] in ours else {}
            else:  # one difference is enough to distrust the whole type
                console.say(f"The fast {plan.types[name]} encoder differs from ggml on {name}, so ggml encodes it.")
                ours.discard(plan.types[name])
        routes = {name: route for name, route in routes.items() if route == REUSED or plan.types[name] in ours}
    return routes
