import itertools
import json
import shutil
import subprocess
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import gguf_variants
import tiny_models
from ggufmake import files
from ggufmake.errors import UserError
from ggufmake.llama import activations, calibrator, imatrix_file
from ggufmake.llama.activations import CollectingModel
from ggufmake.llama.batches import BatchedModel
from ggufmake.llama.build import Build
from ggufmake.llama.runtime import Model
from ggufmake.stages.evaluate import passages
from ggufmake.stages.imatrix import corpus, coverage, imatrix
from ggufmake.text import openings, self_sample
from workfolder import rules_in

BASE, CORPUS = "models/gguf/tiny.gguf", "models/imatrix/tiny.corpus.txt"
IMATRIX, RECORD = "models/imatrix/tiny.imatrix.gguf", "models/imatrix/tiny.imatrix.json"
NEEDY, PLAIN = "models/gguf/tiny-q2_k_s.gguf", "models/gguf/tiny-q4_k_m.gguf"


@pytest.fixture(scope="module")
def calibrated(_converted, tmp_path_factory):
    work = _converted.copy(tmp_path_factory.mktemp("calibrated") / "a private folder")
    work.configure_model(calibration_tokens=1024)
    work.ran = rules_in(work.make(NEEDY, PLAIN))
    return work


@pytest.fixture
def own_text(tmp_path):
    path = tmp_path / "my text.txt"
    path.write_text("\n".join(tiny_models.corpus()).replace("\0", "").replace("\r", "")[:4000])
    return path


def calibrate(base, text, folder):
    corpus.run(base, str(text), 512, Build(threads=2), folder / "corpus.txt")
    imatrix.run(base, folder / "corpus.txt", Build(threads=2), folder / "imatrix.gguf", folder / "record.json")
    return files.read_json(folder / "record.json")


def test_a_type_that_needs_an_imatrix_gets_one_and_others_stay_plain(calibrated, _converted, build, tmp_path):
    assert calibrated.ran == {"corpus", "imatrix", "quantize", "build_llama_cpp"}
    assert files.sha256(calibrated / PLAIN) == files.sha256(_converted / PLAIN)
    command = [build.quantizer(), "--imatrix", IMATRIX, BASE, tmp_path / "stock.gguf", "q2_k_s"]
    subprocess.run(command, cwd=calibrated.path, check=True, capture_output=True)
    assert files.sha256(calibrated / NEEDY) == files.sha256(tmp_path / "stock.gguf")


def test_the_record_names_the_corpus_and_no_file_names_the_folder(calibrated):
    record = calibrated.json(RECORD)
    assert record["sha256"] == files.sha256(calibrated / IMATRIX)
    assert record["corpus"]["sha256"] == files.sha256(calibrated / CORPUS)
    assert (record["tensors"], record["unreached_tensors"], record["unreached_experts"]) == (14, [], {})
    for name in (IMATRIX, RECORD, NEEDY):
        assert b"private" not in (calibrated / name).read_bytes() and b"models/" not in (calibrated / name).read_bytes()


def test_asking_for_the_imatrix_everywhere_reuses_the_one_there_is(calibrated, tmp_path):
    work = calibrated.copy(tmp_path / "work")
    work.configure_model(imatrix=True)
    assert work.stale(PLAIN) == {"quantize"}
    work.configure_model(calibration_tokens=2048)
    assert work.stale(PLAIN) == {"corpus", "imatrix", "quantize"}


def test_the_gathered_statistics_are_still_ours_once_the_records_are_lost(calibrated, tmp_path):
    work = calibrated.copy(tmp_path / "work")
    shutil.rmtree(work / "models/records")
    work.configure_model(calibration_tokens=512)
    assert "corpus" in work.ran(CORPUS)


def test_a_kept_copy_of_the_imatrix_gives_the_same_bytes(calibrated, built, tmp_path):
    built.configure_model(imatrix=shutil.copy(calibrated / IMATRIX, tmp_path))
    supplied = "models/imatrix/tiny.supplied.json"
    assert not {"corpus", "imatrix"} & rules_in(built.make(NEEDY, supplied))
    assert files.sha256(built / NEEDY) == files.sha256(calibrated / NEEDY)
    assert built.json(supplied) == calibrated.json(RECORD) | {"corpus": None}


def test_the_corpus_is_seeded_varied_and_goes_through_the_chat_template(calibrated, tmp_path):
    corpus.run(calibrated / BASE, "", 1024, Build(threads=1), tmp_path / "again.txt")
    text = (calibrated / CORPUS).read_bytes().decode()
    assert (tmp_path / "again.txt").read_bytes().decode() == text
    assert "<|im_start|>user\nExplain how vaccines train the immune system.<|im_end|>\n<|im_start|>assistant\n" in text
    assert all(opening in text for opening in ("日本の四季", "def merge_intervals", "Die Energiewende"))
    assert not set(openings.CALIBRATION.texts) & set(openings.EVALUATION.texts)


@pytest.mark.parametrize("has_experts", [False, True])
def test_what_is_gathered_while_a_model_reads_is_what_llama_imatrix_measures(calibrated, build, tmp_path, has_experts):
    base = calibrated / BASE
    if has_experts:
        base = gguf_variants.mixture_with_an_idle_expert(base, tmp_path / "mixture.gguf")
    text, theirs, ours = tmp_path / "text.txt", tmp_path / "theirs.gguf", tmp_path / "ours.gguf"
    text.write_text(tiny_models.words()[:600])
    with CollectingModel(build, base) as model:
        tokens = model.tokenize(text.read_text())
        chunks = [tokens[:40], tokens[40:80]]
        model.write_in_step(itertools.cycle(chunks), 2, 1, 256, 2, 0, "")
        activations.write_imatrix(build, model.collector.tensors(), text.name, 80, ours)
    command = [build.bin("imatrix") / "llama-imatrix", "-m", base, "-f", text, "-o", theirs, "--parse-special"]
    subprocess.run([*command, "-c", "40", "-b", "40", "--chunks", "2", "-t", "1"], check=True, capture_output=True)
    expected, found = (imatrix_file.means(path, build) for path in (theirs, ours))
    assert found.keys() == expected.keys()
    for name, means in expected.items():
        np.testing.assert_allclose(found[name], means, rtol=0.02, err_msg=name)


def test_llama_imatrix_runs_only_where_nothing_was_gathered_for_this_text(calibrated, build, tmp_path, monkeypatch):
    text, output, runs = tmp_path / "tiny.corpus.txt", tmp_path / "imatrix.gguf", []
    kept = shutil.copy((calibrated / CORPUS).with_suffix(".npz"), tmp_path)
    monkeypatch.setattr(calibrator, "calibrate", lambda *given: runs.append(given))

    def is_run():
        runs.clear()
        imatrix.run(calibrated / BASE, text, build, output, tmp_path / "record.json")
        return bool(runs)

    shutil.copy(calibrated / CORPUS, text)
    assert not is_run() and files.sha256(output) == files.sha256(calibrated / IMATRIX)
    text.write_text("Another text.")
    assert is_run()
    shutil.copy(calibrated / CORPUS, text)
    with Path(kept).open("r+b") as file:
        file.seek(500)
        file.write(b"damage")
    assert is_run()


def test_passages_written_side_by_side_are_those_written_alone(calibrated, build):
    with BatchedModel(build, calibrated / BASE) as model:
        starts = [model.tokenize(text) for text in openings.CALIBRATION.texts]
        together, alone = (model.write(starts, 48, 8, 256, sequences, 1, "") for sequences in (4, 1))
        other_seed = model.write(starts, 48, 8, 256, 4, 2, "")
    assert len(together) == 6 and together == alone != other_seed
    with CollectingModel(build, calibrated / BASE) as model:
        in_step = model.write_in_step(itertools.cycle(starts), 400, 8, 256, 4, 1, "")
    assert in_step[:6] == alone


@pytest.mark.parametrize("write", [self_sample.write, self_sample.write_in_step])
def test_a_model_that_stops_early_or_has_a_short_context_still_writes_enough(calibrated, build, tmp_path, write):
    def eager_to_stop(name, values):
        if name == "output.weight":
            values[2] = 8 * values[500]
        return {name: values}

    path = gguf_variants.rewrite(calibrated / BASE, tmp_path / "m.gguf", {"llama.context_length": 32}, eager_to_stop)
    with (BatchedModel if write is self_sample.write else CollectingModel)(build, path) as model:
        written = write(build, path, model, openings.CALIBRATION, 512, "")
    assert 512 <= sum(len(passage.targets) for passage in written) < 512 + self_sample.MOST_AT_ONCE
    assert max(len(passage.tokens) for passage in written) <= 32
    assert any(passage.targets[-1] == 2 for passage in written)
    assert not any(2 in passage.targets[:-1] for passage in written)


def test_a_long_text_is_sampled_throughout_and_a_short_one_stays_whole(calibrated, build, tmp_path):
    parts = [f"part {name}, " * 2000 for name in ("one", "two", "three", "four")]
    with Model(build, calibrated / BASE, vocab_only=True) as model:
        (text := tmp_path / "text.txt").write_text("".join(parts))
        kept = corpus.excerpts(model, str(text), 4096, None)
        assert 3900 < len(model.tokenize(kept)) < 4300 and all(part[:12] in kept for part in parts)
        text.write_text(parts[0][:900])
        assert corpus.excerpts(model, str(text), 4096, None) == parts[0][:900]


def test_a_huge_text_is_sampled_to_its_end_without_being_held_in_memory(calibrated, build, tmp_path):
    with (text := tmp_path / "text.txt").open("w") as file:
        file.writelines(f"part {name}, " * 10**6 for name in ["other"] * 7 + ["last"])
    with Model(build, calibrated / BASE, vocab_only=True) as model:
        tracemalloc.start()
        kept = corpus.excerpts(model, str(text), 8192, None)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert "part last" in kept and peak < text.stat().st_size / 20


def test_chats_are_calibrated_and_judged_through_the_template(calibrated, build, tmp_path):
    turns = [{"role": "user", "content": "What is 1 + 1?"}, {"role": "assistant", "content": "It is 2."}]
    rows = (json.dumps({"id": f"row-{number:032}", "messages": turns}) for number in range(200))
    (chats := tmp_path / "chats.jsonl").write_text("\n".join(rows))
    chat = "<|im_start|>user\nWhat is 1 + 1?<|im_end|>\n<|im_start|>assistant\nIt is 2.<|im_end|>\n"
    text = corpus.compose(build, calibrated / BASE, str(chats), 1024)
    assert text.count(chat) > 10 and "row-" not in text
    first = passages.compose(build, calibrated / BASE, str(chats), 0.1)["passages"][0]
    assert first["text"].startswith(chat * 2) and first["tokens"].count(2) > 10


def test_experts_that_the_text_never_reached_are_reported(calibrated, own_text, tmp_path, capfd):
    base = gguf_variants.mixture_with_an_idle_expert(calibrated / BASE, tmp_path / "mixture.gguf")
    names = [f"blk.{layer}.ffn_{kind}_exps.weight" for layer in (0, 1) for kind in ("down", "gate", "up")]
    assert calibrate(base, own_text, tmp_path)["unreached_experts"] == {name: [2] for name in names}
    assert "blk.0.ffn_down_exps.weight, experts 2" in capfd.readouterr().err


@pytest.mark.parametrize("form", ["gguf", "dat"])
def test_a_supplied_file_is_examined_in_either_format(calibrated, build, tmp_path, form):
    path = tmp_path / f"theirs.{form}"
    command = [build.bin("imatrix") / "llama-imatrix", "--in-file", calibrated / IMATRIX, "-o", path]
    subprocess.run([*command, "--output-format", form, "-m", "unused"], check=True, capture_output=True)
    path.write_bytes(path.read_bytes().replace(b"blk.1.attn_q.", b"blk.7.attn_q."))
    assert coverage.examine(build, calibrated / BASE, path)["unreached_tensors"] == ["blk.1.attn_q.weight"]

    path.write_bytes(path.read_bytes().replace(b"blk.7.attn_q.", b"blk.1.attn_q.")[:-3000])
    with pytest.raises(UserError, match="cut short"):
        coverage.examine(build, calibrated / BASE, path)


def test_another_models_imatrix_is_refused(calibrated, build, tmp_path):
    def narrower(name, values):
        return {name: values[:, :256].copy() if "ffn_down" in name else values[:256]}

    other = gguf_variants.rewrite(calibrated / BASE, tmp_path / "m.gguf", {"llama.feed_forward_length": 256}, narrower)
    with pytest.raises(UserError, match=r"512 values for blk\.0\.ffn_down\.weight, which needs 256"):
        coverage.examine(build, other, calibrated / IMATRIX)


def test_an_embedding_model_is_calibrated_on_the_users_text_and_asks_for_one(calibrated, own_text, tmp_path):
    base = gguf_variants.embedder(calibrated / BASE, tmp_path / "embedder.gguf")
    with pytest.raises(UserError, match=r"(?s)embedding model.*calibration_text"):
        corpus.run(base, "", 512, Build(threads=2), tmp_path / "corpus.txt")
    assert calibrate(base, own_text, tmp_path)["unreached_tensors"] == []


def test_a_missing_or_tiny_calibration_text_is_refused(built):
    built.configure_model(calibration_text="notes.txt")
    assert "The text notes.txt is not a file" in built.refuse(NEEDY, "--dry-run")
    (built / "notes.txt").write_text("Too short.")
    with pytest.raises(UserError, match="has only"):
        corpus.run(built / BASE, str(built / "notes.txt"), 512, Build(threads=2), built / CORPUS)
