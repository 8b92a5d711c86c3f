"""ggufmake changes only what it made and nobody has edited."""

import shutil

import pytest

import tiny_models
from ggufmake import files
from ggufmake.hub import checksums
from workfolder import rules_in

FILE, FOLDER = "models/gguf/tiny-q4_k_m.gguf", "models/publish/tiny"
LISTING = f"{FOLDER}/SHA256SUMS"


@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("models/gguf/tiny-q8_0.gguf", None),
        ("models/gguf/tiny-q8_0.json", "models/gguf/tiny-q8_0.gguf"),
        ("models/imatrix/tiny.corpus.txt", "models/gguf/tiny-iq2_xs.gguf"),
        ("models/imatrix/tiny.imatrix.gguf", "models/gguf/tiny-iq2_xs.gguf"),
        ("models/reports/tiny/index.html", None),
        (LISTING, None),
    ],
)
def test_a_file_of_the_users_in_the_way_stops_the_run_at_the_start(built, name, target):
    files.write_text(built / name, "Mine.")
    output = built.refuse(target or name)
    assert f"{name} was not made by ggufmake" in output and not rules_in(output)
    assert (built / name).read_text() == "Mine."


def test_a_shorter_file_in_the_place_of_ours_is_not_taken_for_one_cut_short(built):
    built.make("models/gguf/tiny-q2_k.gguf")
    theirs = (built / "models/gguf/tiny-q2_k.gguf").rename(built / FILE).read_bytes()
    summary = built / "models/reports/tiny/summary.txt"
    summary.write_text(edited := summary.read_text().replace(" bits per weight", ""))
    output = built.refuse()
    assert f"{FILE} has changed since it was made" in output and "summary.txt has changed" in output
    assert (built / FILE).read_bytes() == theirs and summary.read_text() == edited


def test_a_publish_folder_keeps_notes_git_and_an_edited_card(built):
    built.make(LISTING)
    mine = {"notes.txt": "Notes.", ".git/HEAD": "ref", "extra.gguf": "Mine.", "README.md": "My own words."}
    for name, text in mine.items():
        files.write_text(built / FOLDER / name, text)
    built.configure(quants=["q8_0"])
    assert "README.md has your edits" in built.make(LISTING)
    assert {name: (built / FOLDER / name).read_text() for name in mine} == mine
    listed = checksums.verified(built / FOLDER).keys()
    assert listed == {"tiny-q8_0.gguf", "tiny-q8_0.json", "README.md", "Modelfile", "SHA256SUMS"}
    assert not (built / FOLDER / "tiny-q4_k_m.gguf").exists() and built.ran(LISTING) == set()

    for name in ("README.md", "tiny-q8_0.gguf"):
        (built / FOLDER / name).unlink()
        assert built.ran(LISTING) == {"publish"} and (built / FOLDER / name).exists()
    assert "tiny-q8_0.gguf" in (built / FOLDER / "README.md").read_text()


@pytest.mark.parametrize("place", ["models/vocab/tiny", FOLDER, "models/reports/tiny"])
def test_a_source_where_outputs_would_go_is_left_alone(work, tiny, place):
    source = shutil.copytree(tiny, work / place)
    work.configure(models={"tiny": place})
    assert "would be written into a source folder" in work.refuse(LISTING)
    assert {path.name for path in source.iterdir()} == {path.name for path in tiny.iterdir()}


def test_clean_frees_only_untouched_downloads_and_its_dry_run_nothing(work, hub, tiny):
    hub.push("lab/tiny", tiny)
    work.use(hub)
    work.configure(models={"tiny": "lab/tiny"})
    work.make(snapshot := "models/hf/tiny.snapshot.json")
    folder = work / work.json(snapshot)["folder"]
    mine = [work / "models/hf/x.weights", folder / "mine.safetensors", work / "models/.my.partial"]
    for path in (*mine, scratch := work / "models/.work/scratch/left/over"):
        files.write_text(path, "Mine.")
    assert "Would remove" in work.make("clean", "-n")
    assert scratch.exists() and (folder / "model.safetensors").exists()
    work.make("clean")
    assert all(path.exists() for path in mine) and not scratch.exists() and not (folder / "model.safetensors").exists()

    tiny_models.edit_json(folder / "config.json", rope_theta=1.0)
    assert "config.json has changed since it was made" in work.refuse("models/vocab/tiny/vocab.json")
    (folder / "config.json").write_text("")
    work.make("models/vocab/tiny/vocab.json")


def test_quantize_never_replaces_the_files_of_another_source(work, tiny, tmp_path):
    first = shutil.copytree(tiny, work / "runA/m")
    second, lookalike = tiny_models.llama(work / "runB/m", seed=1), shutil.copytree(tiny, work / "m-q8_0")
    work.make("quantize", "runA/m", "q8_0")
    before = work.dates()
    for source in (second, lookalike, shutil.copytree(tiny, work / "M")):
        assert "--name" in work.refuse("quantize", source, "q8_0")
    assert work.states() == {"models/gguf/m.gguf": "fresh", "models/gguf/m-q8_0.gguf": "fresh"}
    assert work.ran("quantize", first.rename(work / "m"), "q8_0") == {"download", "summarize_model"}
    assert work.dates() == before

    work.configure(models={"m-q8_0": str(second)})
    assert "belongs to the model m" in work.refuse()
    assert work.dates() == before


def test_quantize_uses_the_folders_settings(built, tiny, tmp_path, build):
    built.configure_model(stop_tokens=["<|endoftext|>"])
    built.configure(llama_cpp={"path": str(build.bin("quantize"))})
    built.make()
    assert built.ran("quantize", tiny, "q4_k_m") == {"summarize_file"}
    assert "--name" in built.refuse("quantize", tiny_models.llama(tmp_path / "tiny", seed=1))
    built.make("quantize", tiny, "q8_0", "--name", "plain")
    assert "own_build" in built.json("models/gguf/plain-q8_0.json")["inputs"]["quantizer"]
    assert built.stale() == set() and set(built.states().values()) == {"fresh"}

    (built / "config.yaml").rename(built / "other.yaml")
    assert "--configfile" in built.refuse("quantize", tiny, "q4_k_m")
    assert built.ran("quantize", tiny, "q4_k_m", "--configfile", "other.yaml") == set()


def test_another_programs_config_does_not_hinder_quantize(work, tiny):
    (work / "config.yaml").write_text("learning_rate: 0.001\nmodels: [a, b]\n")
    assert "convert" in work.stale("quantize", tiny)
