"""A work folder that the released ggufmake 0.1 made, under today's code."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import tiny_models
from ggufmake import paths
from ggufmake.llama import pin
from stand_in_hub import StandInHub
from workfolder import WorkFolder

RELEASE = "327428e"
REPORT, LISTING = "models/reports/tiny/index.html", "models/publish/tiny/SHA256SUMS"
TUNED, IMATRIX = "models/gguf/tiny-best.gguf", "models/imatrix/tiny.imatrix.gguf"
COSTLY = {"convert", "convert_adapter", "imatrix", "quantize", "sensitivity", "tune"}


def lend_build(work, build):
    """Saves the release the minutes of compiling the same source under a cache key of its own."""
    for part in ("library", "template", "quantize", "imatrix", "bench", "split"):
        build.bin(part)
    ask = [sys.executable, "-P", "-c", "from ggufmake.llama.build import Build; print(Build().folder)"]
    folder = Path(work.make(program=ask).strip())
    folder.parent.mkdir()
    folder.symlink_to(build.folder)
    folder.with_name(pin.package().name).symlink_to(pin.package())


@pytest.fixture(scope="module")
def released(tmp_path_factory, tiny, build):
    """A Hub model with an imatrix, a recipe and a report, and a folder with an adapter and a text of its own."""
    root = tmp_path_factory.mktemp("released")
    archive = subprocess.run(["git", "archive", RELEASE], cwd=paths.WORKFLOW, capture_output=True)
    if archive.returncode:
        pytest.skip("This copy of the repository has no history.")
    subprocess.run(["tar", "-x", "-C", root], input=archive.stdout, check=True)
    work, calibrated = WorkFolder(root / "work"), {"imatrix": True, "calibration_tokens": 1024}
    shutil.copytree(tiny, work / "source")
    (work / "words.txt").write_text(tiny_models.words())
    own = {"source": "source/", "calibration_text": "words.txt", **calibrated}
    own["adapter"] = {"source": str(tiny_models.lora(root / "adapter")), "merge": False}
    models = {"tiny": {"source": "lab/tiny", "recipes": {"best": "1.2MB"}, **calibrated}, "own": own}
    evaluation = {"effort": 0.1, "texts": {"self": "self", "words": "words.txt"}}
    work.configure(models=models, quants=["q4_k_m", "best"], evaluation=evaluation)
    with StandInHub() as hub:
        hub.push("lab/tiny", tiny)
        work.use(hub)
        work.use_code(root)
        work.env["GGUFMAKE_CACHE"] = str(root / "cache")
        lend_build(work, build)
        assert work.make("--version").startswith("0.1.0")
        work.make("all", REPORT, LISTING)
        work.hub = hub
        yield work


@pytest.fixture
def upgraded(released, tmp_path):
    work = released.copy(tmp_path / "work")
    work.use(released.hub)
    return work


def test_all_of_it_stays_fresh_and_its_manifests_verify(upgraded):
    before = upgraded.dates("models/*/*.gguf")
    states = upgraded.states()
    assert states.pop(LISTING).startswith("stale") and set(states.values()) == {"fresh"}
    assert not (upgraded / "models/records").exists()
    assert upgraded.ran("all", REPORT) == set()
    assert upgraded.ran(LISTING) - {"build_llama_cpp"} == {"publish"}
    shutil.rmtree(upgraded / ".snakemake")
    assert upgraded.ran("all", REPORT, LISTING) == set()
    assert upgraded.dates("models/*/*.gguf") == before
    upgraded.make("verify", *upgraded.path.glob("models/**/*.gguf"))


@pytest.mark.parametrize("lost", [[".snakemake", "models/logs"], ["models/hf", "models/vocab", "models/recipes"]])
def test_no_gguf_is_made_again_where_other_files_have_gone(upgraded, lost):
    for name in lost:
        shutil.rmtree(upgraded / name)
    upgraded.env["HF_HUB_OFFLINE"] = "1"
    assert upgraded.ran() <= {"build_llama_cpp", "fetch_llama_cpp", "stats", "smoke", "summarize_model"}


@pytest.mark.parametrize(
    ("model", "change", "first"),
    [
        ("tiny", {"stop_tokens": ["<|endoftext|>"]}, "convert"),
        ("tiny", {"calibration_tokens": 2048}, "corpus"),
        ("tiny", {"imatrix": False}, "quantize"),
        ("tiny", {"recipes": {"best": "1.1MB"}}, "recipe_options"),
        ("tiny", {"prompts": ["Another"]}, "smoke"),
        ("tiny", {"revision": "v2"}, "resolve_revision"),
        ("own", {"calibration_text": None}, "corpus"),
    ],
)
def test_a_change_that_comes_with_the_upgrade_is_not_missed(upgraded, model, change, first):
    upgraded.configure_model(model, **change)
    stale = upgraded.stale()
    assert first in stale and ("convert" in stale) == (first in ("convert", "resolve_revision"))


def test_nor_is_a_change_to_a_text_or_a_source(upgraded):
    (upgraded / "words.txt").write_text(tiny_models.words(seed=1))
    assert {"corpus", "passages"} <= upgraded.stale("all", REPORT)
    tiny_models.edit_json(upgraded / "source/config.json", rope_theta=1e4)
    assert "convert" in upgraded.stale()


def test_what_comes_from_running_the_model_has_the_releases_bytes(upgraded):
    """But for a corpus that the model writes anew, which it now does in another order."""
    patterns = ("gguf/*.gguf", "imatrix/*", "recipes/*", "evaluation/*/*/*")
    before = [upgraded.dates(f"models/{pattern}") for pattern in patterns]
    upgraded.make("clean")
    upgraded.configure_model(anonymous=True)  # the release named no source in a file
    assert upgraded.ran(REPORT, "--forcerun", "passages", "reference", "score", *COSTLY) >= {"tune"}
    assert [upgraded.dates(f"models/{pattern}") for pattern in patterns] == before


def test_after_clean_a_new_size_needs_only_the_weights_again(upgraded):
    assert "Freed 3." in upgraded.make("clean")
    upgraded.configure_model(recipes={"best": "1.1MB"})
    assert upgraded.ran(TUNED) == {"download", "recipe_options", "tune"}


def test_rebuild_gives_its_bytes_or_says_beforehand_which_version_would(released, code, tmp_path):
    manifest, empty = released / "models/gguf/tiny-q4_k_m.json", WorkFolder(tmp_path / "empty")
    empty.use(released.hub)
    empty.use_code(code)
    table = code / "scripts/ggufmake/revisions.py"
    today = table.read_text()
    table.write_text(today + 'EDITIONS["convert"] += 1\n')
    output = empty.refuse("rebuild", manifest)
    assert "would give other bytes" in output and "ggufmake 0.1.0, which made the file, would give the same" in output
    assert not (empty / "models/hf").exists()
    table.write_text(today + 'EDITIONS["tune"] += 1\n')
    assert "has the same bytes" in empty.make("rebuild", manifest)
