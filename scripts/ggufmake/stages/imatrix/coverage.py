"""Finds the tensors and experts of a model that an importance matrix says nothing about."""

import struct
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggufmake.errors import UserError
from ggufmake.llama.build import Build
from ggufmake.llama.gguf_file import GgufFile
from ggufmake.llama.quantizer import Quantizer

REMEDY = "Name a file that llama-imatrix made from this model, or set `imatrix: true`."


def _sums(path: Path, library: Path) -> dict[str, NDArray[np.float32]]:
    """Each tensor's squared activations, from a GGUF or from the format before it."""
    with path.open("rb") as stream:
        if (head := stream.read(4)) == b"GGUF":
            file = GgufFile(path, library)
            names = [name for name in file.tensors if name.endswith(".in_sum2")]
            return {name.removesuffix(".in_sum2"): file.data(name).view(np.float32).ravel() for name in names}
        data, at, sums = head + stream.read(), 4, {}
    try:
        for _ in range(struct.unpack_from("<I", data)[0]):
            layout = f"<4x{struct.unpack_from('<I', data, at)[0]}s4xI"
            name, count = struct.unpack_from(layout, data, at)
            at += struct.calcsize(layout) + 4 * count
            sums[name.decode()] = np.frombuffer(data, "<f4", count, at - 4 * count)
    except (struct.error, ValueError):
        raise UserError(f"{path} is not an importance matrix, or is cut short.", REMEDY) from None
    return sums


def examine(build: Build, base: Path, imatrix: Path) -> dict[str, Any]:
    """Covers the layers' quantized tensors. llama-imatrix leaves out the embedding and the output by design."""
    tensors, sums = GgufFile(base, build.ggml_library()).tensors, _sums(imatrix, build.ggml_library())
    planned = Quantizer(build, "q8_0").plan(base).types
    wanted = [name for name in tensors if name.startswith("blk.") and planned[name] == "q8_0"]
    missing, experts = [], {}
    for name in wanted:
        width, _, count, *_ = (*tensors[name].shape, 1)
        values = sums.get(name, np.zeros(width * count))
        if values.size != width * count:
            raise UserError(f"{imatrix} has {values.size} values for {name}, which needs {width * count}.", REMEDY)
        reached = values.reshape(count, width).any(axis=1)
        if not reached.any():
            missing.append(name)
        elif not reached.all():
            experts[name] = np.flatnonzero(~reached).tolist()
    if wanted and missing == wanted:
        raise UserError(f"{imatrix} covers no tensor of {base.name}.", REMEDY)
    return {"tensors": len(wanted), "unreached_tensors": missing, "unreached_experts": experts}


def describe(record: dict[str, Any]) -> list[str]:
    """One line for each gap."""
    experts = record["unreached_experts"].items()
    return [*record["unreached_tensors"], *(f"{name}, experts {', '.join(map(str, ids))}" for name, ids in experts)]
