"""Finds the tensors and experts of a model that an importance matrix says nothing about."""

from pathlib import Path

import numpy as np

from ggufmake.errors import UserError
from ggufmake.llama import imatrix_file
from ggufmake.llama.build import Build
from ggufmake.llama.gguf_file import GgufFile
from ggufmake.llama.imatrix_file import REMEDY
from ggufmake.llama.quantizer import Quantizer
from ggufmake.measurements import Coverage


def examine(build: Build, base: Path, imatrix: Path) -> Coverage:
    """Covers the layers' quantized tensors. llama-imatrix leaves out the embedding and the output by design."""
    tensors, sums = GgufFile(base, build).tensors, imatrix_file.sums(imatrix, build)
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


def describe(record: Coverage) -> list[str]:
    """One line for each gap."""
    experts = record["unreached_experts"].items()
    return [*record["unreached_tensors"], *(f"{name}, experts {', '.join(map(str, ids))}" for name, ids in experts)]
