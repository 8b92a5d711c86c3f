"""Gathers an importance matrix while a model writes, so that llama-imatrix need not run it over the same text again."""

import ctypes
import itertools
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggufmake.console import Progress
from ggufmake.errors import UserError
from ggufmake.llama import whole_gguf
from ggufmake.llama.batches import BatchedModel, Passage
from ggufmake.llama.bindings import Bindings
from ggufmake.llama.build import Build
from ggufmake.llama.calibrator import CHUNK
from ggufmake.llama.ggml import Ggml
from ggufmake.llama.gguf_file import TensorEntry
from ggufmake.llama.gguf_metadata import ARRAY, ARRAY_HEAD, STRING, Field, encode_string
from ggufmake.llama.imatrix_file import COUNTS, DATASETS_KEY, SUMS, Importances
from ggufmake.llama.runtime import finite, sample


class Collector:
    """Sums the squares of the inputs of the layers' matrices, for each expert, as llama-imatrix does."""

    def __init__(self, api: Bindings) -> None:
        self._api, self._failures = api, list[BaseException]()
        self._sums: dict[str, NDArray[np.float64]] = {}
        self._counts: dict[str, NDArray[np.int64]] = {}
        self.settings: dict[str, object] = {}
        with suppress(UserError):  # where we cannot read a tree's graphs we gather nothing, and llama-imatrix runs
            ctypes.sizeof(api.ggml_tensor)
            self._products = api.GGML_OP_MUL_MAT, api.GGML_OP_MUL_MAT_ID
            self.settings["cb_eval"] = api.ggml_backend_sched_eval_callback(self._see)

    def _see(self, pointer: Any, is_asking: bool, _: object) -> bool:
        """ggml asks about each node of its graph, and calls again once it has computed one that we want."""
        try:
            if (node := pointer.contents).op not in self._products:
                return False
            name = node.src[0].contents.name.decode()
            name = name.split("#")[1] if "#" in name else name  # a copy on a GPU
            if is_asking:
                return bool(name.startswith("blk.") and node.src[1].contents.type == self._api.GGML_TYPE_F32)
            self._add(name, node)
        except BaseException as error:  # it cannot pass through C
            self._failures.append(error)
        return True

    def _read(self, pointer: Any, kind: type[np.generic]) -> NDArray[Any]:
        data, tensor = np.empty(self._api.ggml_nbytes(pointer), np.uint8), pointer.contents
        self._api.ggml_backend_tensor_get(pointer, data.ctypes.data, 0, data.size)
        return np.ndarray(tensor.ne[::-1], kind, data, strides=tensor.nb[::-1])

    def _add(self, name: str, node: Any) -> None:
        width, _, inner, outer = node.src[0].contents.ne
        squares = np.square(self._read(node.src[1], np.float32))
        if node.op == self._api.GGML_OP_MUL_MAT_ID:
            chosen = self._read(node.src[2], np.int32)[0, 0]  # by token; its experts may all read one row
            is_chosen = chosen[..., None] == np.arange(inner)
            readers = is_chosen.reshape(len(chosen) * squares.shape[2], -1, inner).sum(axis=1, dtype=np.float32)
            # einsum uses no threads, which would vie with ggml's.
            sums, counts = np.einsum("re,rw->ew", readers, squares.reshape(-1, width)), is_chosen.sum(axis=(0, 1))
        else:
            by_matrix = squares.sum(axis=2).reshape(-1, outer, squares.shape[1] // inner, inner, width)
            sums = by_matrix.sum(axis=(0, 2)).reshape(1, -1)
            counts = np.array([squares.size // sums.size])
        self._sums[name] = self._sums.get(name, np.zeros(1)) + sums
        self._counts[name] = self._counts.get(name, 0) + counts

    def tensors(self) -> Importances:
        """As an imatrix file holds them."""
        if self._failures:
            raise self._failures[0]
        found: Importances = {}
        for name, sums in sorted(self._sums.items()):
            found[name + SUMS], found[name + COUNTS] = sums.astype(np.float32), self._counts[name][:, None].astype("f4")
            if not finite(found[name + SUMS]):
                raise UserError(f"The input of {name} is not finite.", "Name a ready-made file as `imatrix`.")
        return found


class CollectingModel(BatchedModel):
    def __init__(self, build: Build, path: Path) -> None:
        super().__init__(build, path)
        self.collector = Collector(build.llama)

    def _context(self, length: int, batch: int, **settings: object) -> AbstractContextManager[Any]:  # type: ignore[override]
        # With a cache for each sequence, no token's attention has to skip over the others' cells.
        return super()._context(length, batch, **settings | {"kv_unified": False} | self.collector.settings)

    def write_in_step(
        self, openings: Iterator[list[int]], total: int, each: int, room: int, sequences: int, seed: int, label: str
    ) -> list[Passage]:
        """As `write`, but every pass takes one token of every sequence, even of its opening, to the very end.

        So every pass is as wide as it can be, and the last passages are cut short.
        """
        passages, progress = list[Passage](), Progress(label, total)

        def begin() -> tuple[Passage, np.random.Generator, Iterator[int]]:
            opening, random = next(openings), np.random.default_rng([seed, len(passages)])
            passages.append(Passage(list(opening), len(opening)))
            return passages[-1], random, itertools.count()

        running = [begin() for _ in range(sequences)]
        with self._session(room, sequences) as (context, batch):
            while progress.done < total:
                positions = [next(counter) for _, _, counter in running]
                rows = [(place, at, running[place][0].tokens[at], True) for place, at in enumerate(positions)]
                for place, logits in enumerate(self._step(context, batch, rows)):
                    passage, random, _ = running[place]
                    if positions[place] + 1 < len(passage.tokens):
                        continue
                    passage.tokens.append(sample(logits, 1.0, random))
                    progress.add()
                    if self.stops(passage.tokens[-1]) or len(passage.tokens) >= min(room, passage.first + each):
                        self._forget(context, place)
                        running[place] = begin()
        return [passage for passage in passages if passage.targets]


def write_imatrix(build: Build, tensors: Importances, dataset: str, tokens: int, path: Path) -> None:
    """The file that llama-imatrix would write, without the further statistics that only it reads."""
    fields = {
        "general.type": Field.of("imatrix"),
        DATASETS_KEY.decode(): Field(ARRAY, ARRAY_HEAD.pack(STRING, 1) + encode_string(dataset)),
        "imatrix.chunk_count": Field.of(max(1, round(tokens / CHUNK))),
        "imatrix.chunk_size": Field.of(CHUNK),
    }
    entries = [TensorEntry(name, "f32", data.shape[::-1], 0, data.nbytes) for name, data in tensors.items()]
    with path.open("wb") as file:
        file.write(whole_gguf.header(Ggml(build), fields, entries))
        for data in tensors.values():
            whole_gguf.append(file, data.tobytes())
