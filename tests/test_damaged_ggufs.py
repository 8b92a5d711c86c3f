"""Whatever a file holds, our readers give its content or an error of ours."""

import random
import struct
from contextlib import suppress

import pytest

from ggufmake.commands import inspect
from ggufmake.errors import UserError
from ggufmake.llama import gguf_metadata, whole_gguf
from ggufmake.llama.gguf_file import TensorEntry
from ggufmake.llama.gguf_metadata import ARRAY, STRING, Field
from ggufmake.llama.whole_gguf import WholeGguf
from mutations import field

EDGES = (0, 1, 2, 8, 9, 13, 255, 2**31, 2**32 - 1, 2**40, 2**63 - 1, 2**63, 2**64 - 1)
FIELDS = {
    "general.architecture": Field.of("llama"),
    "general.alignment": Field.of(32),
    "split.count": Field.of(1),
    "words": field(ARRAY, ["a", "京都"], STRING),
    "numbers": field(ARRAY, [1.5, float("nan")], 6),
}
TENSORS = [TensorEntry("blk.0.w", "q8_0", (32, 2), 0, 68), TensorEntry("norm", "f32", (8,), 0, 32)]


@pytest.fixture
def content(ggml):
    return whole_gguf.header(ggml, FIELDS, TENSORS) + bytes(128)


def damaged(content, chooser):
    result = bytearray(content)
    for _ in range(chooser.randint(1, 3)):
        place, number = chooser.randrange(len(content) - 128), struct.pack("<Q", chooser.choice(EDGES))
        new = chooser.choice([number, number[:4], number[:1], chooser.randbytes(1)])
        result[place : place + len(new)] = new
    return result[: chooser.randrange(len(result))] if chooser.random() < 0.1 else result


def test_random_damage(content, build, tmp_path):
    chooser, opened = random.Random(0), 0
    for number in range(3000):
        (path := tmp_path / f"{number}.gguf").write_bytes(damaged(content, chooser))
        with suppress(UserError):
            gguf = WholeGguf(path, build)
            inspect._describe(gguf, every_layer=False)
            inspect._contents(gguf)
            gguf.copy(tmp_path / "copy.gguf", gguf.fields)
            assert gguf_metadata.read(tmp_path / "copy.gguf") == gguf.fields
            opened += 1
    assert 100 < opened < 2900


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda content: b"", "is not a GGUF file"),
        (lambda content: b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (lambda content: content[:60], "ends inside its metadata"),
        (lambda content: content[:-40], "cut short"),
        (lambda content: b"GGUF" + struct.pack(">I", 3) + content[8:], "little-endian"),
        (lambda content: content[:16] + struct.pack("<Q", 2**60) + content[24:], "over the 10000"),
    ],
)
def test_the_error_names_the_cause(change, cause, content, build, tmp_path):
    (tmp_path / "file.gguf").write_bytes(change(content))
    with pytest.raises(UserError, match=cause):
        WholeGguf(tmp_path / "file.gguf", build)


def test_a_files_text_cannot_steer_the_terminal(ggml, work):
    (work / "file.gguf").write_bytes(whole_gguf.header(ggml, {"\x1b[2J": Field.of("\x1b[2J")}, []))
    assert "\x1b" not in work.make("inspect", "file.gguf")
    assert "holds no model's weights" in work.refuse("check", "file.gguf")
