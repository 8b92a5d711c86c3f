import re
import shutil
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest
import yaml

from ggufmake import files
from ggufmake.errors import UserError
from ggufmake.llama import imatrix_file, splitter
from ggufmake.llama.gguf_file import GgufFile
from ggufmake.llama.runtime import Model
from ggufmake.stages.publish import parts, privacy
from ggufmake.stages.report.tables import estimate
from workfolder import rules_in

FOLDER = "models/publish/tiny"
TARGET = f"{FOLDER}/SHA256SUMS"
LICENCE = b"Do as you like.\r\n\xa9"


def names(work):
    return {path.name for path in (work / FOLDER).iterdir()}


def card(work):
    _, header, body = (work / FOLDER / "README.md").read_text().split("---\n", 2)
    return yaml.safe_load(header), body


def test_a_hub_models_folder_has_files_checksums_licence_and_card(work, hub, tiny, tmp_path):
    source = shutil.copytree(tiny, tmp_path / "source")
    (source / "LICENSE").write_bytes(LICENCE)
    hub.push("someone/tiny", source)
    work.use(hub)
    entry = {"source": "someone/tiny", "prompts": ["``` <script>"], "publish_to": "someone/tiny-GGUF"}
    work.configure(models={"tiny": entry}, quants=["q8_0"])
    assert not {"evaluate", "report"} & rules_in(work.make(TARGET))

    assert names(work) == {"tiny-q8_0.gguf", "tiny-q8_0.json", "SHA256SUMS", "Modelfile", "README.md", "LICENSE"}
    listed = {f"{files.sha256(work / FOLDER / name)}  {name}" for name in names(work) - {"SHA256SUMS"}}
    assert set((work / TARGET).read_text().splitlines()) == listed
    assert (work / FOLDER / "tiny-q8_0.gguf").samefile(work / "models/gguf/tiny-q8_0.gguf")
    assert work.json(f"{FOLDER}/tiny-q8_0.json") == work.json("models/gguf/tiny-q8_0.json")
    assert (work / FOLDER / "LICENSE").read_bytes() == LICENCE
    header, body = card(work)
    assert header.items() >= {"license": "apache-2.0", "base_model": "someone/tiny"}.items()
    assert f"{work.json('models/reports/tiny/q8_0.stats.json')['bits_per_weight']:.2f}" in body
    assert re.search(r"\n(`{4,})text\n.*passed: token ids.*``` <script>.*\n\1\n", body, re.DOTALL)
    assert not [path for _, path, _ in hub.requests if "tiny-GGUF" in path]


def test_the_card_has_the_evaluations_that_were_made(built):
    built.configure(evaluation={"effort": 0.1})
    built.make("models/reports/tiny/q4_k_m.evaluation.json")
    built.make("models/publish/tiny/SHA256SUMS")
    kl = built.json("models/reports/tiny/q4_k_m.evaluation.json")["texts"]["self-written"]["kl"]
    assert f"| {estimate(kl)} " in card(built)[1]


def test_the_folder_follows_the_config_and_survives_a_failed_rebuild(built):
    built.configure(quants=["q4_k_m", "f16"], split_size="2MB")
    built.make(TARGET)
    record, before = built.json(f"{FOLDER}/tiny-f16.json"), names(built)
    assert record["sha256"] == files.sha256(built / "models/gguf/tiny-f16.gguf") and "tiny-f16.gguf" not in before
    for part in record["parts"]:
        path = built / FOLDER / part["file"]
        assert (path.stat().st_size, files.sha256(path)) == (part["size"], part["sha256"])
    assert not built.stale(TARGET)

    first = built / FOLDER / record["parts"][0]["file"]
    written = first.stat().st_mtime_ns
    built.configure(quants=["f16"])
    built.make(TARGET)
    assert names(built) == before - {"tiny-q4_k_m.gguf", "tiny-q4_k_m.json"}
    assert first.stat().st_mtime_ns == written
    assert f"\nFROM ./{first.name}\n" in (built / FOLDER / "Modelfile").read_text()

    listing = (built / TARGET).read_text()
    built.configure(quants=["f32"], split_size="1MB")
    assert "Set `split_size` to at least 2MB" in built.refuse(TARGET)
    assert (built / TARGET).read_text() == listing and first.exists()
    assert "publish" in built.stale(TARGET)


@pytest.mark.parametrize("limit", [1_000_000, 1_010_000, 2_000_000, 3_000_000])
def test_parts_keep_to_the_size_and_give_the_whole_files_logits(build, _converted, tmp_path, limit):
    whole = GgufFile(_converted / "models/gguf/tiny.gguf", build)
    written = splitter.split(build, whole, limit, tmp_path)
    assert len(written) > 1 and max(path.stat().st_size for path in written) <= limit
    with Model(build, whole.path) as one, Model(build, written[0]) as other:
        assert np.array_equal(one.outputs([5, 6, 7]), other.outputs([5, 6, 7]))


def test_a_part_with_a_wrong_byte_is_caught(build, _converted, tmp_path):
    whole = GgufFile(_converted / "models/gguf/tiny.gguf", build)
    written = splitter.split(build, whole, 2_000_000, tmp_path)
    parts.check(build, whole, written, 2_000_000)
    data = written[-1].read_bytes()
    written[-1].write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    with pytest.raises(UserError, match="do not hold"):
        parts.check(build, whole, written, 2_000_000)


def test_nothing_published_names_a_private_folder(work, tiny, build, _converted, tmp_path):
    private = tmp_path / "hush hush"
    source, text, imatrix = shutil.copytree(tiny, private / "mine"), private / "text.txt", private / "own.gguf"
    text.write_text("Some words to count. " * 100)
    base = _converted / "models/gguf/tiny.gguf"
    measure = [build.bin("imatrix") / "llama-imatrix", "-m", base, "-f", text, "-o", imatrix, "-c", "64", "-t", "1"]
    subprocess.run([*measure, "--chunks", "1"], check=True, capture_output=True)
    assert b"hush" in imatrix.read_bytes()
    work.configure(models={"tiny": {"source": str(source), "imatrix": str(imatrix)}}, quants=["q4_0"])
    work.make(TARGET)

    assert not [name for name in names(work) if b"hush" in (work / FOLDER / name).read_bytes().lower()]
    record = work.json(f"{FOLDER}/tiny-q4_0.json")
    assert record["source"]["source"] == "mine"
    assert record["inputs"]["imatrix"] == {"file": "own.gguf", "sha256": files.sha256(work / FOLDER / "own.bin")}
    shutil.copy(work / FOLDER / "own.bin", work / "own.gguf")  # its name enters the bytes
    again = [build.quantizer(), "--imatrix", "own.gguf", "models/gguf/tiny.gguf", "again.gguf", "q4_0", "1"]
    subprocess.run(again, cwd=work.path, check=True, capture_output=True)
    assert files.sha256(work / "again.gguf") == record["sha256"]


def test_a_manifest_loses_its_paths_and_keeps_the_models_text():
    record = {
        "adapter": {"source": "../secret project/lora/", "commit": None},
        "source": {"source": "owner/model", "commit": "abc"},
        "llama_cpp": {"source": "/my work/fork", "cmake_options": ["-DCMAKE_C_COMPILER=/opt/me/bin/gcc"]},
        "settings": {"chat_template": "Files are in /mnt/data/x"},
    }
    changed = {
        "adapter": {"source": "lora", "commit": None},
        "llama_cpp": {"source": "fork", "cmake_options": ["-DCMAKE_C_COMPILER=gcc"]},
    }
    assert privacy.public(record) == record | changed


def test_an_imatrix_in_the_older_format_loses_its_path_too():
    body = struct.pack("<iii", 0, 5, 14)
    assert imatrix_file.without_folders(body + b"/home/me/a.txt") == body + b"/////////a.txt"


def test_a_private_path_that_remains_stops_the_build(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match="Modelfile would publish"):
        privacy.refuse_leaks({"Modelfile": f"See {Path.cwd()}/notes".encode()}, [])
