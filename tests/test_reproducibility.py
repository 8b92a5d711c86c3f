import shutil

import tiny_models
from ggufmake import files
from imatrices import write_imatrix
from workfolder import WorkFolder, rules_in

FILE, MANIFEST = "models/gguf/tiny-q4_k_m.gguf", "models/gguf/tiny-q4_k_m.json"


def test_a_hub_model_rebuilds_after_its_branch_has_moved_and_cleans_without_going_stale(work, hub, tiny, tmp_path):
    hub.push("lab/tiny", tiny)
    work.use(hub)
    work.configure(models={"tiny": {"source": "lab/tiny", "stop_tokens": ["<|endoftext|>"]}}, quants=["q4_k_m"])
    work.make("-j2")
    hub.push("lab/tiny", tiny_models.llama(tmp_path / "newer", seed=1))
    empty = WorkFolder(tmp_path / "empty")
    empty.use(hub)
    assert "has the same bytes" in empty.make("rebuild", work / MANIFEST, "-j1")
    assert files.sha256(empty / FILE) == files.sha256(work / FILE)

    assert "Freed 3." in work.make("clean")
    assert not list(work.path.rglob("*.safetensors"))
    assert work.stale() == set()
    assert work.stale("models/gguf/tiny-q8_0.gguf") == {"quantize"}
    work.configure_model(stop_tokens=None)
    assert rules_in(work.make("models/gguf/tiny.gguf")) == {"download", "convert"}


def test_a_folder_rebuilds_with_its_imatrix_or_the_input_that_differs_is_named(built, tiny, tmp_path):
    imatrix = write_imatrix(built)
    built.configure_model(imatrix=imatrix.name)
    built.make(FILE)
    empty, moved = WorkFolder(tmp_path / "empty"), shutil.copytree(tiny, tmp_path / "moved")
    rebuild = ["rebuild", built / MANIFEST, "--source", moved]
    assert "an {imatrix}.gguf, which is not here" in empty.refuse(*rebuild)
    assert "The imatrix" in empty.refuse(*rebuild, "--imatrix", built / FILE)

    rebuild += ["--imatrix", imatrix.rename(tmp_path / "renamed.gguf")]
    tiny_models.edit_json(moved / "config.json", rope_theta=10000.0)
    output = empty.refuse(*rebuild).rpartition("ggufmake error")[2]
    assert "config.json" in output and "tokenizer.json" not in output
    shutil.copy(tiny / "config.json", moved)
    empty.make(*rebuild)
    assert files.sha256(empty / FILE) == files.sha256(built / FILE)

    record = built.json(MANIFEST)
    record["packages"]["transformers"], record["sha256"] = "4.0.0", "0" * 64
    files.write_json(built / MANIFEST, record)
    assert "Run the command in an empty folder" in empty.refuse(*rebuild)
    (empty / MANIFEST).unlink()
    (empty / FILE).unlink()
    assert "packages transformers: 4.0.0 in the manifest" in empty.refuse(*rebuild)


def test_verify_finds_one_changed_bit_and_a_missing_manifest(built):
    assert built.make("verify", FILE, "models/gguf/tiny.gguf").count(": OK") == 2
    content = bytearray((built / FILE).read_bytes())
    content[-5] ^= 1
    (built / FILE).write_bytes(content)
    (built / "models/gguf/tiny.json").unlink()
    status, output = built.run("verify", FILE, "models/gguf/tiny.gguf")
    assert status == 1 and "FAILED: its SHA-256" in output and "tiny.json does not exist" in output


def test_a_manifest_of_a_later_format_is_not_guessed_at(built):
    tiny_models.edit_json(built / MANIFEST, format=99)
    assert "Upgrade ggufmake" in built.refuse("rebuild", MANIFEST)


def test_status_says_what_is_stale_and_why(built):
    built.configure(quants=["q4_k_m", "q8_0"])
    built.configure_model(imatrix=str(write_imatrix(built)))
    states = {line.split()[0]: line for line in built.make("status").splitlines() if line}
    assert states["models/gguf/tiny.gguf"].endswith("fresh")
    assert states[FILE].endswith("stale: changed: the imatrix")
    assert states["models/gguf/tiny-q8_0.gguf"].endswith("not built")
    assert "MB" in states["models/gguf"]


def test_clean_never_touches_a_source_folder_even_among_the_downloads(work, tiny):
    source = shutil.copytree(tiny, work / "models/hf/lab--tiny" / ("a" * 40))
    work.configure(models={"tiny": str(source)})
    work.make("clean")
    assert (source / "model.safetensors").exists()
