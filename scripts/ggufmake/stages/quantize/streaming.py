"""Writes any number of files in one pass over the unquantized one, and hashes them on the way.

A piece is a run of a tensor's rows at one type. A pool of threads gets the pieces, each once. Every file that holds
a piece then takes it in order, on one thread that writes and one that hashes.
"""

import ctypes
import hashlib
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xxhash

from ggufmake import console
from ggufmake.llama.gguf_file import TensorEntry
from ggufmake.llama.whole_gguf import ALIGNMENT
from ggufmake.stages.quantize import sharing
from ggufmake.stages.quantize.supply import COPIED, ENCODED, REUSED, Bytes, Rows, Supply

PIECE_WEIGHTS = 1 << 22
MOST_PIECES = 96  # in memory at once
WRITE_BACK_BYTES = 16 << 20
SYNC_FILE_RANGE_WRITE = 2

_sync_file_range = getattr(ctypes.CDLL(None), "sync_file_range", None)  # only Linux has it


class Target:
    """A file with this header, and then these tensors at these types. One that is not `final` is not flushed early."""

    def __init__(self, path: Path, header: bytes, types: dict[str, str], final: bool = True) -> None:
        self.path, self.types, self._header, self._final = path, types, header, final
        self.is_whole, self.work = True, Counter[str]()
        self.tensors: dict[str, str] = {}
        self._sha256, self._checksum = hashlib.sha256(header), xxhash.xxh3_64()
        self._unflushed = 0

    @property
    def sha256(self) -> str:
        return self._sha256.hexdigest()

    def open(self, stack: ExitStack) -> None:
        self._file = stack.enter_context(self.path.open("wb"))
        self._file.write(self._header)
        self._writer, self._hasher = (stack.enter_context(ThreadPoolExecutor(1)) for _ in range(2))

    def take(self, piece: _Piece) -> list[Future[None]]:
        return [self._writer.submit(self._write, piece), self._hasher.submit(self._hash, piece)]

    def _write(self, piece: _Piece) -> None:
        if (data := piece.data.result()) is None:
            self.is_whole = False
            return
        self._unflushed += self._file.write(data.data) + self._file.write(piece.padding)
        if self._final and self._unflushed > WRITE_BACK_BYTES and _sync_file_range:
            # The disk starts now, so that the flush at the end has little left to wait for.
            _sync_file_range(self._file.fileno(), ctypes.c_int64(0), ctypes.c_int64(0), SYNC_FILE_RANGE_WRITE)
            self._unflushed = 0

    def _hash(self, piece: _Piece) -> None:
        if (data := piece.data.result()) is None or not self._final:
            return
        self._sha256.update(data.data)
        self._sha256.update(piece.padding)
        self._checksum.update(data.data)
        if piece.is_last:
            self.tensors[piece.tensor.name] = sharing.entry(self.types[piece.tensor.name], self._checksum.hexdigest())
            self._checksum.reset()


@dataclass(frozen=True)
class _Piece:
    tensor: TensorEntry
    data: Future[Bytes | None]
    is_last: bool
    padding: bytes


@dataclass(frozen=True)
class _Need:
    """One tensor at one type."""

    rows: Rows
    size: int
    is_encoded: bool
    targets: list[Target]


def _needs(supply: Supply, tensor: TensorEntry, targets: list[Target]) -> Iterator[_Need]:
    by_type = defaultdict(list)
    for target in targets:
        if target.is_whole:
            by_type[target.types[tensor.name]].append(target)
    for kind, (first, *others) in by_type.items():
        route, rows = supply.open(tensor, kind)
        first.work[route] += 1
        for target in others:
            target.work[COPIED if route == COPIED else REUSED] += 1
        size = tensor.rows * supply.ggml.row_bytes(kind, tensor.shape[0])
        yield _Need(rows, size, route == ENCODED, [first, *others])


class _Window:
    """The pieces in memory. The oldest lends its room to the newest, because fresh memory is slow to touch."""

    def __init__(self, size: int) -> None:
        self._size, self._held = size, deque[tuple[Bytes, list[Future[None]]]]()

    def room(self, size: int) -> tuple[Bytes, list[Future[None]]]:
        """Room for so many bytes, and a list for the tasks that use it."""
        room = self._retire() if len(self._held) == self._size else np.empty(0, np.uint8)
        if len(room) < size:
            room = np.empty(max(size, 2 * PIECE_WEIGHTS), np.uint8)  # only what is touched takes memory
        self._held.append((room, []))
        return self._held[-1]

    def _retire(self) -> Bytes:
        room, tasks = self._held.popleft()
        for task in tasks:
            task.result()
        return room

    def drain(self) -> None:
        while self._held:
            self._retire()


def write(supply: Supply, targets: list[Target], threads: int, label: str) -> None:
    """The targets must list their tensors in the same order. One that could not be supplied is not `is_whole`."""
    tensors = [supply.source.tensors[name] for name in targets[0].types]
    progress = console.Progress(label, sum(tensor.weights for tensor in tensors))
    window = _Window(min(MOST_PIECES, 3 * threads + 6 * len(targets)))
    with ExitStack() as stack:
        for target in targets:
            target.open(stack)
        pool = stack.enter_context(ThreadPoolExecutor(threads))
        releaser = stack.enter_context(ThreadPoolExecutor(1))
        for tensor in tensors:
            needs, step = list(_needs(supply, tensor, targets)), max(1, PIECE_WEIGHTS // tensor.shape[0])
            users: list[Future[None]] = []
            for start in range(0, tensor.rows, step):
                rows = slice(start, min(start + step, tensor.rows))
                for need in needs:
                    room, tasks = window.room(need.is_encoded * need.size // tensor.rows * (rows.stop - start))
                    is_last = rows.stop == tensor.rows
                    padding = bytes(-need.size % ALIGNMENT * is_last)
                    piece = _Piece(tensor, pool.submit(need.rows, rows, room), is_last, padding)
                    tasks += [task for target in need.targets for task in target.take(piece)]
                    users += tasks
                progress.add((rows.stop - start) * tensor.shape[0])
            releaser.submit(_release, supply, tensor, users)
        window.drain()


def _release(supply: Supply, tensor: TensorEntry, users: list[Future[None]]) -> None:
    wait(users)
    supply.release(tensor)
