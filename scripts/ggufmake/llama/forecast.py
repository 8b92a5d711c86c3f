"""The size that a type's file will have, from llama-quantize's dry run."""

import io
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

from ggufmake.llama import imatrix_file
from ggufmake.llama.build import Build
from ggufmake.llama.gguf_file import GgufFile
from ggufmake.llama.quantizer import Quantizer, TypePlan

# The most that llama-quantize adds to the header, which is the names of an imatrix and its corpus.
ADDED_METADATA = 640


def plan(build: Build, base: Path, quant: str, with_imatrix: bool) -> TypePlan:
    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(io.StringIO()):
        imatrix = Path(scratch, "any.dat")
        imatrix.write_bytes(imatrix_file.STAND_IN)
        return Quantizer(build, quant, imatrix if with_imatrix else None).plan(base)


def size_with(base: GgufFile, types: dict[str, str]) -> int:
    """Never too low, and less than a kilobyte too high. The dry run's own figure is rounded and has no header."""
    return max(tensor.offset + tensor.size for tensor in base.retyped(types)[1].values()) + ADDED_METADATA


def size(build: Build, base: Path, quant: str, with_imatrix: bool) -> int:
    return size_with(GgufFile(base, build), plan(build, base, quant, with_imatrix).types)
