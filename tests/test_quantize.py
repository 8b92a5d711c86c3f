import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import gguf_variants
import tiny_models
from ggufmake import encoders, files, paths
from ggufmake.driver import configuring
from ggufmake.errors import UserError
from ggufmake.llama import pin
from ggufmake.llama.build import Build
from ggufmake.llama.ggml import Ggml
from ggufmake.llama.gguf_file import GgufFile
from ggufmake.llama.quantizer import Quantizer
from ggufmake.stages.quantize import certification, quantize, sharing, streaming
from ggufmake.stages.quantize.orders import Order
from imatrices import write_imatrix
from workfolder import WorkFolder

BASE = "models/gguf/tiny.gguf"
LARGE_HEADS = ["--token-embedding-type", "q8_0", "--output-tensor-type", "q8_0"]
TYPES = ["q2_k", "q3_k_s", "q3_k_m", "q3_k_l", "q4_k_s", "q4_k_m", "q5_k_s", "q5_k_m", "q6_k", "q8_0"]
TYPES += ["q4_0", "q4_1", "q5_0", "q5_1", "iq4_nl", "iq4_xs", "tq2_0", "f16", "bf16"]
IQ_TYPES = ["iq2_xxs", "iq3_xxs", "iq3_m"]  # stock spends seconds on the tables of the others


@pytest.fixture
def ours(built, monkeypatch):
    """Runs the stage in this process, and returns the file's manifest."""
    monkeypatch.chdir(built.path)
    for path in (built / "models/gguf").glob("tiny-*"):
        path.unlink()

    def make(quant, imatrix=None, fast=True, in_turn=True, variant=None):
        output = built / f"models/gguf/tiny-{quant}.gguf"
        quantize.run(built / BASE, quant, [], str(imatrix or ""), fast, in_turn, Build(threads=2), output, variant)
        record = files.read_json(output.with_suffix(".json"))
        assert record["sha256"] == files.sha256(output)
        return record

    return make


@pytest.fixture
def stock(built, build):
    def digest(quant, imatrix=None, options=()):
        options = [*options, *(["--imatrix", imatrix] if imatrix else [])]
        command = [build.quantizer(), *options, built / BASE, built / "stock.gguf", quant, "1"]
        subprocess.run(command, check=True, capture_output=True)
        return files.sha256(built / "stock.gguf")

    return digest


@pytest.mark.parametrize("weighted", [False, True], ids=["plain", "imatrix"])
def test_every_file_has_stocks_bytes_and_no_encoding_is_computed_twice(built, ours, stock, weighted):
    imatrix, known = write_imatrix(built) if weighted else None, set()
    for quant in TYPES + ["q2_k_s", *IQ_TYPES] * weighted:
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


@pytest.fixture
def varied(ours):
    """Makes a variant, built in or defined by its arguments."""

    def make(quant="mine", **definition):
        variants = {quant: {"start": "q4_k_m", **definition}} if definition else {}
        variant = configuring.validated({"variants": variants}, "a test").variant(quant)
        return ours(quant, variant=variant.model_dump())

    return make


def test_the_large_head_types_have_stocks_bytes(varied, stock):
    starts = {"q2_k_l": "q2_k", "q3_k_xl": "q3_k_l", "q4_k_l": "q4_k_m", "q5_k_l": "q5_k_m", "q6_k_l": "q6_k"}
    for quant, start in starts.items():
        record = varied(quant)
        assert (record["type"], record["sha256"]) == (quant, stock(start, options=LARGE_HEADS))


def test_so_does_one_whose_head_is_tied(built, stock, tmp_path):
    source = tiny_models.llama(tmp_path / "tied", tie_word_embeddings=True)
    weights = load_file(source / "model.safetensors")
    weights.pop("lm_head.weight", None)
    save_file(weights, source / "model.safetensors")
    built.configure_model(source=str(source))
    built.make("models/gguf/tiny-Q4_K_L.gguf")
    record = built.json("models/gguf/tiny-Q4_K_L.json")
    assert record["sha256"] == stock("q4_k_m", options=LARGE_HEADS) and "output.weight" not in record["tensors"]


def test_a_variant_changes_only_the_tensors_that_it_names(ours, varied, stock):
    def types(record):
        return {name: entry.split()[0] for name, entry in record["tensors"].items()}

    assert varied(pin={"*.attn_q": "Q8_0"})["sha256"] == stock("q4_k_m", options=["--tensor-type", "attn_q=q8_0"])
    changed = {"blk.0.attn_v.weight": "q5_K", "output.weight": "f16"}
    assert types(varied(pin={"blk.0.attn_v": "q5_k"}, output="f16")) == types(ours("q4_k_m")) | changed
    with pytest.raises(UserError, match="matches no tensor"):
        varied(pin={"attn_x": "q8_0"})
    with pytest.raises(UserError, match="takes no pins with f16"):
        varied(start="f16", pin={"*.attn_v": "q8_0"})


def test_a_variant_is_rebuilt_from_its_manifest_and_goes_stale_with_its_definition(built, tmp_path):
    target = "models/gguf/tiny-mine.gguf"
    built.configure(variants={"Mine": {"start": "q4_0", "pin": {"*.attn_v": "q8_0"}}})
    built.make(target)
    assert "same bytes" in WorkFolder(tmp_path / "elsewhere").make("rebuild", built / target)
    built.configure(variants={"mine": {"start": "q4_0", "pin": {"*.attn_v": "q6_k"}}})
    assert built.stale(target) == {"quantize"}
    shutil.rmtree(built / "models/records")
    assert "quantize" in built.stale(target)


def test_so_do_cluster_jobs_of_one_main_type_that_start_together(built, ours, stock, monkeypatch):
    (built / paths.SCRATCH / "job").mkdir(parents=True)
    monkeypatch.setattr("tempfile.tempdir", str(built / paths.SCRATCH / "job"))
    quants = ["q5_k_s", "q5_k_m"]
    with ThreadPoolExecutor() as pool:
        records = list(pool.map(lambda quant: ours(quant, in_turn=False), quants))
    distinct = {item for record in records for item in record["tensors"].items() if "_K" in item[1]}
    assert sum(record["work"]["encoded"] for record in records) == len(distinct)
    assert [record["sha256"] for record in records] == list(map(stock, quants))


def vouch_for_the_base(work):
    origin = work / "models/gguf/tiny.json"
    files.write_json(origin, files.read_json(origin) | {"sha256": files.sha256(work / BASE)})


@pytest.fixture
def ordered(built):
    """Places orders as a run would, and returns where their files will wait."""

    def place(*quants):
        orders = [Order(f"tiny-{quant}.gguf", str(built / BASE), None, quant, None) for quant in quants]
        for order in orders:
            order.place()
        return [order.ready for order in orders]

    return place


def test_one_pass_makes_a_whole_set_and_llama_quantize_copies_none_of_it(built, ours, stock, ordered, monkeypatch):
    waiting = ordered("q3_k_m", "q4_k_s", "q8_0", "f16", "no_such_type")
    with monkeypatch.context() as patch:
        patch.delattr(Quantizer, "write")
        patch.setattr(streaming, "PIECE_WEIGHTS", 9000)
        records = {"q4_k_m": ours("q4_k_m")}
        assert [path.exists() for path in waiting] == [True, True, True, False, False]
        patch.delattr(streaming, "write")
        records |= {quant: ours(quant) for quant in ("q3_k_m", "q4_k_s", "q8_0")}
    for quant, record in records.items():
        assert record["sha256"] == stock(quant), quant
        assert record["tensors"] == sharing.entries(GgufFile(built / f"models/gguf/tiny-{quant}.gguf", Build()))
    assert not any(paths.SCRATCH.iterdir())


def test_each_expert_is_weighted_by_its_own_importances(built, ours, stock, monkeypatch):
    gguf_variants.mixture_with_an_idle_expert(built / BASE, built / "mixture.gguf").replace(built / BASE)
    vouch_for_the_base(built)
    monkeypatch.setattr(streaming, "PIECE_WEIGHTS", 100_000)  # so that pieces begin and end inside experts
    record = ours("q4_k_m", imatrix := write_imatrix(built))
    assert record["sha256"] == stock("q4_k_m", imatrix)
    assert record["work"]["left_to_llama_quantize"] == 0


def test_a_waiting_file_of_other_inputs_is_not_taken(built, ours, stock, ordered):
    (waiting,) = ordered("q4_k_s")
    ours("q8_0")
    assert waiting.exists()
    imatrix = write_imatrix(built)
    assert ours("q4_k_s", imatrix)["sha256"] == stock("q4_k_s", imatrix)
    assert not waiting.exists()


def test_a_llama_quantize_that_adds_a_key_of_its_own_writes_the_file_itself(built, ours, stock, monkeypatch):
    monkeypatch.setattr("ggufmake.llama.quantizer.ADDED_KEY", re.compile("general.file_type"))
    sources, write = [], Quantizer.write
    monkeypatch.setattr(Quantizer, "write", lambda *given: (sources.append(given[1].name), write(*given)))
    record = ours("q4_k_m", imatrix := write_imatrix(built))
    assert record["sha256"] == stock("q4_k_m", imatrix)
    assert sources == ["staged.gguf"] and record["work"]["left_to_llama_quantize"] == 0


@pytest.mark.parametrize(
    ("tensor", "value"),
    [("blk.1.ffn_up.weight", np.nan), ("blk.1.ffn_up.weight", 1e30), ("blk.1.ffn_norm.weight", np.inf)],
)
def test_numbers_that_stock_refuses_are_still_refused(built, ours, stock, build, tensor, value):
    entry = GgufFile(built / BASE, build).tensors[tensor]
    with (built / BASE).open("r+b") as file:
        file.seek(entry.offset)
        file.write(Ggml(build).quantize(entry.type, np.full((1, 1), value, np.float32)))
    vouch_for_the_base(built)
    with pytest.raises(subprocess.CalledProcessError):
        stock("q8_0")
    with pytest.raises(UserError, match="llama-quantize could not make q8_0"):
        ours("q8_0")


def test_a_ggml_that_aborts_on_hard_rows_is_not_certified(build, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import os; os.abort()")
    monkeypatch.setattr(certification, "_verdicts", lambda: tmp_path)
    library = Quantizer(build, "q8_0").ggml_library()
    assert certification.is_certified(build, library, "iq3_xxs")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.chdir(tmp_path)  # for the core dump
    assert not certification.is_certified(build, library, "iq3_s")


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

        def wrong(name, source, rows, importance, out, grid):
            result = right(name, source, rows, importance, out, grid)
            out[:, -1] ^= name == "q4_0"
            return result

        monkeypatch.setattr(encoders, "encode", wrong)
    else:
        monkeypatch.setattr("ggufmake.stages.quantize.certification._verdicts", lambda: built / "verdicts")
        monkeypatch.setattr(certification, "agrees_with", lambda _, kind: kind != "q4_0")
    record = ours("q4_0")
    assert record["sha256"] == stock("q4_0")
    assert record["work"]["encoded"] == 1  # the output layer, at q6_K


@pytest.mark.parametrize(("quant", "fault"), [("q4_k_m", "stretched"), ("q2_k_s", "without"), ("iq3_xxs", "without")])
def test_an_imatrix_that_stock_refuses_is_still_refused(built, ours, stock, quant, fault):
    imatrix = write_imatrix(built, **{fault: ["blk.0.attn_q.weight"]})
    with pytest.raises(subprocess.CalledProcessError):
        stock(quant, imatrix)
    with pytest.raises(UserError, match=r"blk\.0\.attn_q\.weight"):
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
