import shutil
import subprocess

import gguf
import numpy as np
import pytest

from ggufmake import encoders, files
from ggufmake.errors import UserError
from ggufmake.llama import pin
from ggufmake.llama.build import Build
from ggufmake.stages.quantize import certification, quantize
from imatrices import write_imatrix

BASE = "models/gguf/tiny.gguf"
TYPES = ["q2_k", "q3_k_s", "q3_k_m", "q3_k_l", "q4_k_s", "q4_k_m", "q5_k_s", "q5_k_m", "q6_k", "q8_0"]
TYPES += ["q4_0", "q4_1", "q5_0", "q5_1", "iq4_nl", "iq4_xs", "tq2_0", "f16", "bf16"]


@pytest.fixture
def ours(built, monkeypatch):
    """Runs the stage in this process, and returns the file's manifest."""
    monkeypatch.chdir(built.path)
    for path in (built / "models/gguf").glob("tiny-*"):
        path.unlink()

    def make(quant, imatrix=None, fast=True):
        output = built / f"models/gguf/tiny-{quant}.gguf"
        quantize.run(built / BASE, quant, [], str(imatrix or ""), fast, True, Build(threads=2), output)
        record = files.read_json(output.with_suffix(".json"))
        assert record["sha256"] == files.sha256(output)
        return record

    return make


@pytest.fixture
def stock(built, build):
    def digest(quant, imatrix=None):
        options = ["--imatrix", imatrix] if imatrix else []
        command = [build.quantizer(), *options, built / BASE, built / "stock.gguf", quant, "1"]
        subprocess.run(command, check=True, capture_output=True)
        return files.sha256(built / "stock.gguf")

    return digest


@pytest.mark.parametrize("weighted", [False, True], ids=["plain", "imatrix"])
def test_every_file_has_stocks_bytes_and_no_encoding_is_computed_twice(built, ours, stock, weighted):
    imatrix, known = write_imatrix(built) if weighted else None, set()
    for quant in TYPES + ["q2_k_s"] * weighted:
        record = ours(quant, imatrix)
        assert record["sha256"] == stock(quant, imatrix), quant
        needed = {(name, entry.split()[0]) for name, entry in record["tensors"].items()}
        fast = {(name, kind) for name, kind in needed if kind in encoders.TYPES}
        assert record["work"]["encoded"] == len(fast - known), quant
        known |= needed
    assert len(known) > 100


def test_jobs_that_overlap_still_compute_each_encoding_once(built, stock):
    quants = ["q3_k_m", "q4_k_s", "q5_k_s", "q5_k_m", "q6_k"]
    built.make("-j4", *(f"models/gguf/tiny-{quant}.gguf" for quant in quants))
    records = {quant: built.json(f"models/gguf/tiny-{quant}.json") for quant in ["q4_k_m", *quants]}
    distinct = {item for record in records.values() for item in record["tensors"].items() if "_K" in item[1]}
    assert sum(record["work"]["encoded"] for record in records.values()) == len(distinct)
    assert all(record["sha256"] == stock(quant) for quant, record in records.items())


def test_the_encoders_can_be_turned_off(ours, stock):
    record = ours("q5_k_m", fast=False)
    assert record["sha256"] == stock("q5_k_m")
    assert record["work"]["encoded"] == record["work"]["reused"] == 0


def test_encodings_are_not_shared_across_imatrices_or_from_a_damaged_file(built, ours, stock):
    ours("q4_k_s", write_imatrix(built))
    assert ours("q4_k_m")["work"]["reused"] == 0
    with (built / "models/gguf/tiny-q4_k_m.gguf").open("r+b") as file:
        file.seek(-200_000, 2)
        file.write(bytes(200_000))
    record = ours("q4_k_s")
    assert record["sha256"] == stock("q4_k_s")
    assert record["work"]["reused"] and record["work"]["encoded"]


@pytest.mark.parametrize("certified", [True, False], ids=["caught by sampling", "caught on hard rows"])
def test_where_an_encoder_differs_ggml_does_the_work(built, ours, stock, monkeypatch, certified):
    ours("q4_0")
    (built / "models/gguf/tiny-q4_0.gguf").unlink()
    if certified:
        right = encoders.encode

        def wrong(name, source, rows, importance, out):
            result = right(name, source, rows, importance, out)
            out[:, -1] ^= name == "q4_0"
            return result

        monkeypatch.setattr(encoders, "encode", wrong)
    else:
        monkeypatch.setattr("ggufmake.stages.quantize.certification._verdicts", lambda: built / "verdicts")
        monkeypatch.setattr(certification, "agrees_with", lambda _, kind: kind != "q4_0")
    record = ours("q4_0")
    assert record["sha256"] == stock("q4_0")
    assert record["work"]["encoded"] == 1  # the output layer, at q6_K


@pytest.mark.parametrize(("quant", "fault"), [("q4_k_m", "stretched"), ("q2_k_s", "without")])
def test_an_imatrix_that_stock_refuses_is_still_refused(built, ours, stock, quant, fault):
    imatrix = write_imatrix(built, **{fault: ["blk.1.ffn_up.weight"]})
    with pytest.raises(subprocess.CalledProcessError):
        stock(quant, imatrix)
    with pytest.raises(UserError, match=r"blk\.1\.ffn_up\.weight"):
        ours(quant, imatrix)
    assert not (built / f"models/gguf/tiny-{quant}.gguf").exists()


def test_our_table_of_types_is_llama_quantizes(built, build):
    usage = subprocess.run([build.quantizer(), "--help"], capture_output=True, text=True).stdout
    listed = {
        line.split(":")[0].split()[-1].lower()
        for line in usage.partition("quantization types")[2].splitlines()
        if " : " in line
    }
    assert listed == set(pin.TYPES.files)
    dry_run = [build.quantizer(), "--dry-run", built / BASE]
    said = {
        quant: subprocess.run([*dry_run, quant], capture_output=True, text=True).stderr for quant in pin.TYPES.files
    }
    assert {quant for quant in said if "will require an imatrix" in said[quant]} == {*pin.TYPES.need_imatrix}


def test_the_users_own_llama_cpp_does_the_quantizing(built, build, stock, tmp_path):
    own = tmp_path / "my llama.cpp" / "build" / "bin"
    own.mkdir(parents=True)
    for pattern in ("llama-quantize", "libllama.*", "libllama-quantize*", "libggml*"):
        for path in build.bin("quantize").glob(pattern):
            shutil.copy(path, own, follow_symlinks=False)
    built.configure(llama_cpp={"path": str(own.parent.parent)})
    built.make("models/gguf/tiny-Q6_K.gguf")
    record = built.json("models/gguf/tiny-Q6_K.json")
    assert record["sha256"] == stock("q6_k")
    assert record["inputs"]["quantizer"]["own_build"]["llama-quantize"] == files.sha256(own / "llama-quantize")


def test_stats_agree_with_an_independent_reader(built):
    before = {tensor.name: tensor for tensor in gguf.GGUFReader(built / BASE).tensors}
    after = {tensor.name: tensor for tensor in gguf.GGUFReader(built / "models/gguf/tiny-q4_k_m.gguf").tensors}
    stats = built.json("models/reports/tiny/q4_k_m.stats.json")["tensors"]
    assert [row["name"] for row in stats] == list(after)
    for row in stats:
        tensor = after[row["name"]]
        error = gguf.dequantize(tensor.data, tensor.tensor_type).astype(float) - before[row["name"]].data
        assert row["type"].upper() == tensor.tensor_type.name and row["shape"] == tensor.shape.tolist()
        assert row["bits_per_weight"] == 8 * tensor.n_bytes / tensor.n_elements
        assert row["rmse"] == pytest.approx(np.sqrt(np.mean(error**2)), rel=1e-4)
        assert row["max_error"] == pytest.approx(np.abs(error).max(), rel=1e-4)
