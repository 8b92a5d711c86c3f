import subprocess
import sys

import pytest

from ggufmake.llama.build import GGML_LIBRARY

# It prints whether ggml had to build its tables, and a digest of rows that it then encodes.
ENCODE = """
import ctypes, hashlib, sys
from pathlib import Path
import numpy as np
from ggufmake.llama import ggml_tables
from ggufmake.llama.build import Build
from ggufmake.llama.ggml import Ggml
library, folder, kind = Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3]
ggml, api, built = Ggml(Build(), library), ctypes.CDLL(str(library)), []
ggml_tables.prepare(library, kind, lambda: built.append(api.ggml_quantize_init(ggml.type_id(kind))), folder)
place = ggml_tables._locate(library, ggml_tables.VARIABLES[kind[:3]])
is_set_up = bool(place) and any(ggml_tables._pointers(library, *place))
rows = np.random.default_rng(0).standard_normal((64, 256), np.float32)
digest = hashlib.sha256(ggml.quantize(kind, rows, np.ones(256, np.float32))).hexdigest()
api.ggml_quantize_free()
print("built" if built else "restored" if is_set_up else "left to ggml", digest, sep=",")
"""


@pytest.fixture
def encode(build, tmp_path):
    def run(kind, library=None):
        command = [sys.executable, "-c", ENCODE, library or build.bin("library") / GGML_LIBRARY, tmp_path, kind]
        return subprocess.check_output(command, text=True).split(",")

    return run


@pytest.mark.parametrize("kind", ["iq2_xxs", "iq3_s"])
def test_ggml_builds_its_tables_once_and_gives_the_same_bytes_ever_after(encode, kind):
    how, digest = encode(kind)
    assert how == "built"
    assert encode(kind) == ["restored", digest]


def test_damaged_tables_are_built_again(encode, tmp_path):
    expected = encode("iq3_xxs")
    (stored,) = tmp_path.glob("*.npz")
    content = stored.read_bytes()
    for damaged in content[:-100], content[:20_000] + bytes(100) + content[20_100:]:
        stored.write_bytes(damaged)
        assert encode("iq3_xxs") == expected


def test_a_stripped_library_builds_its_own(encode, build, tmp_path):
    subprocess.run(["strip", "-o", tmp_path / GGML_LIBRARY, build.bin("library") / GGML_LIBRARY], check=True)
    assert encode("iq3_xxs", tmp_path / GGML_LIBRARY) == ["left to ggml", encode("iq3_xxs")[1]]
