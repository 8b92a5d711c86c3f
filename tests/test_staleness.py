import os
import shutil

import pytest

import tiny_models
from ggufmake import paths
from workfolder import rules_in

AFTER_QUANTIZE = {"stats", "smoke", "summarize_model"}
FROM_CONVERT = {"convert", "quantize", *AFTER_QUANTIZE}
FROM_DOWNLOAD = {"download", "pad_vocab", *FROM_CONVERT}


def dates(work):
    return {path.name: path.stat().st_mtime_ns for path in (work / "models/gguf").iterdir()}


@pytest.fixture
def code(built, tmp_path):
    """A copy of ggufmake that `built` runs, and that a test may edit."""
    root = tmp_path / "checkout"
    for name in ("scripts", "rules", "profiles", "envs"):
        shutil.copytree(paths.WORKFLOW / name, root / name)
    for name in ("Snakefile", "config.yaml"):
        shutil.copy(paths.WORKFLOW / name, root)
    built.env["PYTHONPATH"] = str(root / "scripts")
    return root


def test_a_new_type_builds_only_that_type(built):
    before = dates(built)
    built.configure(quants=["q4_k_m", "Q8_0"])
    output = built.make()
    assert rules_in(output) == {"quantize", *AFTER_QUANTIZE}
    assert "quant=q4_k_m" not in output
    assert dates(built).items() > before.items()


def test_a_new_prompt_reruns_only_the_smoke_test(built):
    built.configure_model(prompts=["Something else"])
    assert rules_in(built.make()) == {"smoke", "summarize_model"}
    assert built.json("models/reports/tiny/q4_k_m.smoke.json")["replies"][0]["prompt"] == "Something else"


def test_another_llama_cpp_reruns_what_depends_on_it(built, build):
    built.configure(llama_cpp={"cmake_options": ["-DGGML_OPENMP=OFF"]})
    assert built.stale() == {"build_llama_cpp", *FROM_CONVERT}
    built.configure(llama_cpp={"path": str(build.bin("quantize"))})
    assert built.stale() == {"quantize", *AFTER_QUANTIZE}


def test_turning_the_encoders_off_reruns_nothing(built):
    built.configure(fast_encoders=False)
    assert built.stale() == set()


def test_touching_our_code_reruns_nothing(built, code):
    for path in code.rglob("*"):
        os.utime(path)
    assert built.stale() == set()


@pytest.mark.parametrize(
    ("module", "expected"),
    [
        ("stats.py", {"stats", "summarize_model"}),
        ("quantize/sharing.py", {"quantize", *AFTER_QUANTIZE}),
        ("checks/logits.py", FROM_CONVERT),
    ],
)
def test_an_edit_to_one_stage_reruns_from_that_stage_on(built, code, module, expected):
    with (code / "scripts/ggufmake" / module).open("a") as file:
        file.write("EDITED = True\n")
    assert built.stale() == expected


def test_a_folder_is_never_written_to_and_is_rebuilt_when_it_changes(work, tmp_path):
    source = tiny_models.llama(tmp_path / "source")
    work.configure(models={"tiny": str(source)})
    before = {path: path.stat().st_ctime_ns for path in [source, *source.rglob("*")]}
    work.make("models/gguf/tiny.gguf")
    assert before == {path: path.stat().st_ctime_ns for path in [source, *source.rglob("*")]}

    (source / "notes.txt").write_text("Not a file of the model's.")
    assert work.stale("models/gguf/tiny.gguf") == set()
    # The same size and date, as `rsync --times` may leave them.
    weights, other = source / "model.safetensors", tiny_models.llama(tmp_path / "other", seed=1)
    stat = weights.stat()
    shutil.copyfile(other / weights.name, weights)
    os.utime(weights, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert work.stale("models/gguf/tiny.gguf") == {"download", "pad_vocab", "convert"}


def test_a_branch_stays_put_until_it_is_refreshed(work, hub, tiny, tmp_path):
    first = hub.push("lab/tiny", tiny)
    work.use(hub)
    work.configure(models={"tiny": {"source": "lab/tiny"}}, quants=["q8_0"])
    work.make()
    work.make("refresh")
    second = hub.push("lab/tiny", tiny_models.llama(tmp_path / "newer", seed=1))
    hub.requests.clear()
    assert "Nothing to be done" in work.make()
    assert not hub.requests

    work.configure_model(source="lab/tiny", revision=second)
    assert work.stale() == {"resolve_revision", *FROM_DOWNLOAD}
    work.configure_model(revision="main")
    assert work.json("models/gguf/tiny-q8_0.json")["source"]["commit"] == first
    assert second in work.make("refresh", "tiny")
    assert rules_in(work.make()) == FROM_DOWNLOAD
    assert work.json("models/gguf/tiny-q8_0.json")["source"]["commit"] == second
