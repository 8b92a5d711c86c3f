"""An unquantized GGUF as a model's source."""

import shutil
import subprocess

import numpy as np
import pytest

from ggufmake import files
from ggufmake.llama import splitter
from ggufmake.llama.gguf_file import GgufFile
from mutations import with_weights
from workfolder import WorkFolder

BASE = "models/gguf/tiny.gguf"


@pytest.fixture
def work(tmp_path):
    """Apart from `built`, which supplies the files."""
    return WorkFolder(tmp_path / "elsewhere")


def test_a_local_one_is_quantized_with_stocks_bytes_and_published(built, work, build, tmp_path):
    given = shutil.copy(built / BASE, tmp_path / "モデル F16.GGUF")
    work.configure(models={"given": str(given)}, quants=["q4_k_m"], evaluation={"effort": 0.1})
    output = work.make("all", "models/reports/given/index.html", "models/publish/given/SHA256SUMS")
    subprocess.run([build.quantizer(), given, tmp_path / "stock.gguf", "q4_k_m"], check=True, capture_output=True)
    assert work.digests() == {
        "given.gguf": files.sha256(given),
        "given-q4_k_m.gguf": files.sha256(tmp_path / "stock.gguf"),
    }
    assert work.json("models/gguf/given-q4_k_m.json")["checks"]["logits"]["result"] == "not run"
    assert "no original to compare it with" in output and work.ran() == set()

    norm = {"output_norm.weight": np.full(256, np.nan, np.float32)}
    with_weights(built / BASE, given, norm)
    assert "output_norm.weight" in work.refuse()


def test_a_split_one_on_the_hub_is_fetched_alone_and_can_be_rebuilt(built, work, hub, build, tmp_path):
    (folder := tmp_path / "repository/F16").mkdir(parents=True)
    parts = splitter.split(build, GgufFile(built / BASE, build), 2 * 10**6, folder)
    shutil.copy(built / "models/gguf/tiny-q4_k_m.gguf", folder.parent)
    hub.push("lab/tiny-GGUF", folder.parent)
    work.use(hub)
    assert f"lab/tiny-GGUF/F16/{parts[0].name}" in work.refuse("quantize", "lab/tiny-GGUF", "q4_k_m")
    work.make("quantize", f"https://huggingface.co/lab/tiny-GGUF/blob/main/F16/{parts[0].name}", "q4_k_m")
    assert work.digests()["tiny-q4_k_m.gguf"] == built.digests()["tiny-q4_k_m.gguf"]
    assert {*hub.downloads()} == {part.name for part in parts}

    manifest = shutil.copy(work / "models/gguf/tiny-q4_k_m.json", tmp_path)
    shutil.rmtree(work / "models")
    assert "has the same bytes" in work.make("rebuild", manifest)


def test_a_quantized_one_is_refused(built, work):
    assert "already quantized" in work.refuse("quantize", built / "models/gguf/tiny-q4_k_m.gguf", "--name", "again")
