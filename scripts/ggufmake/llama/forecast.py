"""The size that a type's file will have, from llama-quantize's dry run."""

import io
import struct
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

from ggufmake.llama.build import Build
from ggufmake.llama.gguf_file import GgufFile
from ggufmake.llama.quantizer import Plan, Quantizer

# The most that llama-quantize adds to the header, which is the names of an imatrix and its corpus.
ADDED_METADATA = 640
# An imatrix changes some plans merely by being there, so one entry in the old format can stand for one not yet made.
ANY_IMATRIX = struct.pack("<ii1siif", 1, 1, b"x", 1, 1, 1.0)


def plan(build: Build, base: Path, quant: str, with_imatrix: bool) -> Plan:
    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(io.StringIO()):
        imatrix = Path(scratch, "any.dat")
        imatrix.write_bytes(ANY_IMATRIX)
        return Quantizer(build, quant, imatrix if with_imatrix else None).plan(base)


def size_with(base: GgufFile, types: dict[str, str]) -> int:
    """Never too low, and less than a kilobyte too high. The dry run's own figure is rounded and has no header."""
    return max(tensor.offset + tensor.size for tensor in base.retyped(types)[1].values()) + ADDED_METADATA


def size(build: Build, base: Path, quant: str, with_imatrix: bool) -> int:
    return size_with(GgufFile(base, build.ggml_library()), plan(build, base, quant, with_imatrix).types)
