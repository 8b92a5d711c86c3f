"""The two formats of an importance matrix: GGUF, and the plain one before it."""

import struct
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ggufmake.errors import UserError
from ggufmake.llama.build import Build
from ggufmake.llama.gguf_file import GgufFile

REMEDY = "Name a file that llama-imatrix made from this model, or set `imatrix: true`."
SUMS, COUNTS, DATASETS_KEY = ".in_sum2", ".counts", b"imatrix.datasets"
# An imatrix changes some plans merely by being there, so one entry in the plain format can stand for one not yet made.
STAND_IN = struct.pack("<ii1siif", 1, 1, b"x", 1, 1, 1.0)

Importances = dict[str, NDArray[np.float32]]


def _is_gguf(path: Path) -> bool:
    with path.open("rb") as stream:
        return stream.read(4) == b"GGUF"


def _arrays(file: GgufFile, suffix: str) -> Importances:
    names = (name for name in file.tensors if name.endswith(suffix))
    return {name.removesuffix(suffix): file.data(name).view(np.float32).ravel() for name in names}


def sums(path: Path, build: Build) -> Importances:
    """Each tensor's summed squared activations."""
    if _is_gguf(path):
        return _arrays(GgufFile(path, build), SUMS)
    data, at, found = path.read_bytes(), 4, {}
    try:
        for _ in range(struct.unpack_from("<I", data)[0]):
            layout = f"<4x{struct.unpack_from('<I', data, at)[0]}s4xI"
            name, count = struct.unpack_from(layout, data, at)
            at += struct.calcsize(layout) + 4 * count
            found[name.decode()] = np.frombuffer(data, "<f4", count, at - 4 * count)
    except struct.error, ValueError:
        raise UserError(f"{path} is not an importance matrix, or is cut short.", REMEDY) from None
    return found


def means(path: Path, build: Build) -> Importances | None:
    """Their means, to the bit as llama-quantize takes them. None for the plain format, which is left to it."""
    if not _is_gguf(path):
        return None
    totals, found = _arrays(file := GgufFile(path, build), SUMS), {}
    for name, stored in _arrays(file, COUNTS).items():
        counts = np.floor(stored.astype(np.float64) + 0.5).astype(np.float32)[:, None]
        total = totals[name].reshape(len(counts), -1)
        # An expert that the text never reached weighs all its columns alike.
        found[name] = np.divide(total, counts, out=np.ones_like(total), where=counts > 0).ravel()
    return found


def _dataset_names(imatrix: bytes) -> Iterable[slice]:
    if imatrix[:4] != b"GGUF":  # the plain format ends with one name, after its length
        lengths = range(1, min(4096, len(imatrix) - 4))
        return [slice(-n, None) for n in lengths if imatrix[-n - 4 : -n] == struct.pack("<i", n)][:1]
    names, place = [], imatrix.index(DATASETS_KEY) + len(DATASETS_KEY) + 16
    for _ in range(struct.unpack_from("<Q", imatrix, place - 8)[0]):
        start = place + 8
        place = start + struct.unpack_from("<Q", imatrix, place)[0]
        names.append(slice(start, place))
    return names


def without_folders(imatrix: bytes) -> bytes:
    """llama-imatrix stores the path of its text, and llama-quantize uses only the base name.

    Slashes take the place of the folders, so no offset moves and the quantized bytes stay the same.
    """
    result = bytearray(imatrix)
    for name in _dataset_names(imatrix):
        result[name] = imatrix[name].rpartition(b"/")[2].rjust(len(imatrix[name]), b"/")
    return bytes(result)
