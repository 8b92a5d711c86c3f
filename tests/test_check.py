"""`ggufmake check`, `inspect` and `compare`, on files that stock tools made or that we have broken."""

import json
import shutil
import subprocess
from functools import partial

import gguf
import numpy as np
import pytest

import families
import mutations
import stages
import tiny_models
from ggufmake import files
from ggufmake.llama import splitter
from ggufmake.llama.build import Build
from ggufmake.llama.gguf_file import GgufFile
from ggufmake.llama.tokens import CONTROL
from ggufmake.llama.whole_gguf import WholeGguf
from imatrices import write_imatrix
from known_families import saved
from mutations import finding, with_keys, with_weights
from workfolder import WorkFolder

BASE, QUANT = "models/gguf/tiny.gguf", "models/gguf/tiny-q4_k_m.gguf"
ROPE = "llama.rope.freq_base"


def failed(verdict):
    return {name for name, check in verdict["checks"].items() if check["result"] == "failed"}


def culprits(verdict):
    return {each["key"] for each in verdict["differences"] if each["fails"]}


def quantized(base, target, kind, *options):
    subprocess.run([Build().quantizer(), *options, base, target, kind], check=True, capture_output=True)
    return target


def test_our_own_file_passes_against_the_source_in_its_manifest(built, tiny):
    verdict = json.loads(built.make("check", "--json", QUANT))
    assert verdict["passed"] and verdict["source"] == str(tiny) and 0 < verdict["kl_divergence"] < 0.1
    assert {check["result"] for check in verdict["checks"].values()} == {"passed"}


def test_a_wrong_key_in_a_split_file_is_named_and_a_copy_is_repaired(built, tiny, build, tmp_path):
    changes = {ROPE: 10000.0, "tokenizer.ggml.pre": "llama-bpe", "tokenizer.chat_template": None}
    wrong, parts = with_keys(built / QUANT, tmp_path / "他の file.gguf", changes), tmp_path / "parts"
    parts.mkdir()
    last = splitter.split(build, GgufFile(wrong, build), 500_000, parts)[-1]
    assert "names no source" in built.refuse("check", last)
    status, output = built.run("check", last, "--source", tiny)
    assert status == 1 and f"fault: {ROPE} is 10000, and the source calls for 500000" in output
    assert output.count("fault:") == 3 and "--repair writes" in output

    built.make("check", last, "--source", tiny, "--repair")
    repaired, original = WholeGguf(parts / "他の file-repaired.gguf", build), WholeGguf(built / QUANT, build)
    assert repaired.fields == original.fields
    assert all(np.array_equal(repaired.data(name), original.data(name)) for name in original.tensors)
    assert "exists already" in built.refuse("check", last, "--source", tiny, "--repair")


@pytest.mark.parametrize("kind", ["iq2_xxs", "q2_k", "q8_0", "bf16"])
def test_rounding_is_no_fault_however_coarse_and_hides_none(kind, built, tiny, tmp_path):
    options = ["--imatrix", write_imatrix(built)]
    file = quantized(built / BASE, tmp_path / "stock.gguf", kind, *options)
    assert finding(file, tiny).verdict["passed"]
    verdict = finding(with_keys(file, tmp_path / "wrong.gguf", {ROPE: 490000.0}), tiny).verdict
    assert culprits(verdict) == {ROPE} and verdict["repairable"]


def test_wrong_weights_are_named_and_cannot_be_repaired(built, tiny, build, tmp_path):
    base, up, head = WholeGguf(built / BASE, build), "blk.1.ffn_up.weight", "output.weight"
    rows = base.data(head).view(np.float16).copy()
    rows[500] = rows[501]
    changes = {up: base.data(up).view(np.float16) * np.float16(1.1), head: rows}
    wrong = quantized(with_weights(built / BASE, tmp_path / "wrong.gguf", changes), tmp_path / "q.gguf", "q4_k_m")
    verdict = finding(wrong, tiny).verdict
    reason = verdict["checks"]["tensors"]["reason"]
    assert f"{up} is the source's times 1." in reason and "in row 500" in reason and not verdict["repairable"]


def test_a_head_without_its_mean_row_as_recipes_write_it_passes(built, tiny, build, tmp_path):
    head = WholeGguf(built / BASE, build).data("output.weight").view(np.float16).astype(np.float32)
    centred = {"output.weight": (head - head.mean(axis=0)).astype(np.float16)}
    assert finding(with_weights(built / BASE, tmp_path / "centred.gguf", centred), tiny).verdict["passed"]


def test_another_models_file_says_to_look_at_the_source(built, tmp_path):
    verdict = finding(built / QUANT, tiny_models.llama(tmp_path / "other", seed=1)).verdict
    assert "is this the right source?" in verdict["checks"]["tensors"]["reason"]


def test_lost_rope_factors_and_stop_tokens_are_put_back(tmp_path, build):
    built = stages.build(saved(tmp_path, "llama 3"))
    right = WholeGguf(built.gguf, build)
    right.copy(tmp_path / "old.gguf", right.fields, {"rope_freqs.weight": None})
    wrong = with_keys(tmp_path / "old.gguf", tmp_path / "wrong.gguf", {"tokenizer.ggml.eos_token_id": 400})
    found = finding(wrong, built.source)
    assert culprits(found.verdict) == {"rope_freqs.weight", "tokenizer.ggml.eos_token_id"}
    assert found.mended["rope_freqs.weight"].raw == right.data("rope_freqs.weight").tobytes()


def test_a_token_that_should_print_and_an_eos_after_prompts_are_put_right(tmp_path, build):
    tokenizer = tiny_models.byte_level_bpe(families.CHAT_TOKENS, size=600)
    tokenizer.add_tokens(["<|cite|>"])
    built = stages.build(
        families.save(tmp_path / "source", tokenizer=partial(families.byte_level, tokenizer=tokenizer))
    )
    types = [*WholeGguf(built.gguf, build).value("tokenizer.ggml.token_type")[:-1], CONTROL]
    changes = {"tokenizer.ggml.token_type": types, "tokenizer.ggml.add_eos_token": True}
    verdict = finding(with_keys(built.gguf, tmp_path / "wrong.gguf", changes), built.source).verdict
    assert culprits(verdict) == changes.keys() and verdict["repairable"]


def test_a_key_on_which_llama_cpp_crashes_is_named_too(built, tiny, tmp_path):
    verdict = finding(with_keys(built / QUANT, tmp_path / "wrong.gguf", {"llama.block_count": 10**6}), tiny).verdict
    assert failed(verdict) == {"loading"} and culprits(verdict) == {"llama.block_count"}


def test_every_sampled_mutation_that_alters_the_output_is_caught(tmp_path):
    outcomes = [each for each in mutations.study(stages.build(families.save(tmp_path / "s")), every=7) if each.alters]
    assert len(outcomes) >= 8 and [each.change for each in outcomes if not each.failed] == []


def test_a_file_names_its_repositories_and_is_checked_against_them_anywhere(work, hub, tiny, tmp_path):
    source = shutil.copytree(tiny, tmp_path / "source")
    (source / "README.md").write_text("---\nbase_model: lab/grandparent\n---\n")
    commits = hub.push("lab/base", source), hub.push("lab/lora", tiny_models.lora(tmp_path / "lora"))
    work.use(hub)
    work.configure(models={"merged": {"source": "lab/base", "adapter": "lab/lora"}})
    work.make("models/gguf/merged.gguf")
    alone = shutil.copy(work / "models/gguf/merged.gguf", tmp_path)
    metadata = json.loads(work.make("inspect", "--json", alone))["metadata"]
    assert metadata["general.source.url"] == f"https://huggingface.co/lab/base/tree/{commits[0]}"
    assert metadata["general.base_model.1.url"] == f"https://huggingface.co/lab/lora/tree/{commits[1]}"
    assert "grandparent" not in json.dumps(metadata).lower() and str(tmp_path) not in json.dumps(metadata)
    assert "The file passed" in work.make("check", alone)


def test_inspect_shows_what_another_reader_finds(built):
    reader, shown = gguf.GGUFReader(built / QUANT), json.loads(built.make("inspect", "--json", QUANT))
    assert shown["metadata"] == {key: each.contents() for key, each in reader.fields.items() if "GGUF." not in key}
    types = {each.name: each.tensor_type.name.lower() for each in reader.tensors}
    assert {each["name"]: each["type"].lower() for each in shown["tensors"]} == types
    assert f"{ROPE} = 500000\n" in (text := built.make("inspect", QUANT)) and "blk.*.attn_q.weight" in text


def test_compare_ranks_files_that_have_no_manifest(built, tmp_path):
    work = WorkFolder(tmp_path / "elsewhere")
    base = shutil.copy(built / BASE, tmp_path / "model-f16.gguf")
    coarse, fine = (quantized(base, tmp_path / f"model-{kind}.gguf", kind) for kind in ("q2_k", "q8_0"))
    report = json.loads(work.make("compare", fine, base, coarse, "--effort", "0.1", "--json"))
    divergences = {each["type"]: next(iter(each["quality"].values()))["kl"]["value"] for each in report["files"]}
    assert divergences["q2_k"] > 20 * divergences["q8_0"] > 0
    assert report["unquantized"]["sha256"] == files.sha256(base) and "q2_k" in (work / "comparison.html").read_text()

    (work / "mine.html").write_text("mine")
    assert "is not a page of this command's" in work.refuse("compare", fine, coarse, "-o", "mine.html")
    other = with_keys(base, tmp_path / "other.gguf", {"general.architecture": "qwen2"})
    assert "different architectures" in work.refuse("compare", fine, other)
