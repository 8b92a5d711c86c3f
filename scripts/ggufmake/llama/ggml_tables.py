"""Keeps ggml's own tables for IQ1 to IQ3 on disk. Each process that encodes a row would spend seconds on them.

For each grid ggml has three pointers to flat arrays, in a static variable, and it builds them only if those are null.
We save what it built, and put that back in later processes. A library that does not fit this builds its own each time.
"""

import ctypes
import io
import re
import subprocess
import threading
import zipfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np

from ggufmake import files

VARIABLES = {"iq1": "iq2_data", "iq2": "iq2_data", "iq3": "iq3_data"}  # by the start of a type's name
ANCHOR = "ggml_quantize_init"  # an exported function, from which a static variable lies at a fixed distance
ARRAYS, POINTER_BYTES = 3, ctypes.sizeof(ctypes.c_void_p)
SYMBOL = re.compile(r"^([0-9a-f]+) ([0-9a-f]+) \w (\w+)$", re.MULTILINE)

_lock = threading.Lock()
_ready: set[tuple[Path, str]] = set()
_libc = ctypes.CDLL(None)


def _pointers(library: Path, distance: int, count: int) -> ctypes.Array[ctypes.c_size_t]:
    anchor = ctypes.c_size_t.from_buffer(ctypes.CDLL(str(library))[ANCHOR]).value
    return (ctypes.c_size_t * count).from_address(anchor + distance)


def _locate(library: Path, variable: str) -> tuple[int, int] | None:
    """Its distance from the anchor, and the pointers that it has room for."""
    listing = subprocess.run(["nm", "--print-size", library], capture_output=True, text=True, errors="replace").stdout
    symbols = {name: (int(address, 16), int(size, 16)) for address, size, name in SYMBOL.findall(listing)}
    if not {variable, ANCHOR} <= symbols.keys() or symbols[variable][1] % (ARRAYS * POINTER_BYTES):
        return None
    return symbols[variable][0] - symbols[ANCHOR][0], symbols[variable][1] // POINTER_BYTES


def _save(library: Path, variable: str, build: Callable[[], None], path: Path) -> None:
    if not hasattr(_libc, "malloc_usable_size") or not (place := _locate(library, variable)):
        return
    distance, pointers = place[0], _pointers(library, *place)
    before = list(pointers)
    build()
    changed = [i for i, old in enumerate(before) if pointers[i] != old]
    # malloc's addresses are multiples of 16, and none lies in the first 64 KB.
    is_new_array = [not before[i] and pointers[i] % 16 == 0 and pointers[i] > 1 << 16 for i in changed]
    if is_new_array == [True] * ARRAYS and changed[-1] - changed[0] == ARRAYS - 1:
        size_of = ctypes.CFUNCTYPE(ctypes.c_size_t, ctypes.c_size_t)(("malloc_usable_size", _libc))
        arrays = [np.frombuffer(ctypes.string_at(pointers[i], size_of(pointers[i])), np.uint8) for i in changed]
        np.savez(content := io.BytesIO(), distance + POINTER_BYTES * changed[0], *arrays)
        files.write_bytes(path, content.getvalue())


def _restore(library: Path, path: Path) -> bool:
    try:
        with np.load(path) as stored:  # each member of a zip file has a checksum
            distance, *arrays = (stored[f"arr_{i}"] for i in range(1 + ARRAYS))
    except OSError, EOFError, ValueError, KeyError, zipfile.BadZipFile:
        return False
    pointers = _pointers(library, int(distance), ARRAYS)
    if not any(pointers):
        allocate = ctypes.CFUNCTYPE(ctypes.c_size_t, ctypes.c_size_t)(("malloc", _libc))  # ggml may free them
        if not all(addresses := [allocate(array.size) for array in arrays]):
            raise MemoryError
        for address, array in zip(addresses, arrays, strict=True):
            ctypes.memmove(address, array.ctypes.data, array.size)
        pointers[:] = addresses
    return True


def prepare(library: Path, grid: str, build: Callable[[], None], folder: Path) -> None:
    """Gives the library its tables for one type's grid, from `folder` if they are there. `build` has ggml make them."""
    with _lock:
        if (library, grid) in _ready:
            return
        path = folder / f"{files.sha256(library)[:16]}-{grid}.npz"
        if not _restore(library, path):
            with suppress(OSError), files.locked(path.with_suffix(".lock")):  # no nm, or a cache that is read-only
                if not _restore(library, path):
                    _save(library, VARIABLES[grid[:3]], build, path)
        _ready.add((library, grid))
