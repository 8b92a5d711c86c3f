"""`llama_cpp.source`: an older release stands in for a future one, and a patched copy of the pin for a pull request."""

import shutil
import subprocess

import pytest

import tiny_models
from ggufmake import files, paths
from ggufmake.driver import configuring
from ggufmake.errors import UserError
from ggufmake.llama import pin, tree
from ggufmake.llama.build import LEAN_FOLDER, PLAIN_FOLDER, Build
from ggufmake.llama.tree import PINNED
from workfolder import WorkFolder

OLDER = "llama-cpp-python==0.3.35", "1139dbb54509074b70893fab8554e3b079aa9f4d312058ce4018ef0019e3de12"
FILE, MANIFEST = "models/gguf/tiny-q4_k_m.gguf", "models/gguf/tiny-q4_k_m.json"
UNWANTED = shutil.ignore_patterns("*.gguf", "docs")


def replace_in(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new, 1))


def commit(folder):
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for arguments in (["init", "-qb", "main"], ["add", "--all", "--force"], ["commit", "-qm", "A change"]):
        subprocess.run([*git, *arguments], check=True)
    return subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()


def test_an_older_tree_builds_checks_and_tries_a_type_that_only_it_has(work, tiny, tmp_path):
    package = paths.cache() / f"source-{OLDER[1][:12]}"
    if not package.exists():
        paths.cache().mkdir(parents=True, exist_ok=True)
        pin.fetch_package(*OLDER, package)
    older = shutil.copytree(package / "vendor/llama.cpp", tmp_path / "私の llama.cpp", ignore=UNWANTED)
    new_type = '{ "Q4_NEW", LLAMA_FTYPE_MOSTLY_Q4_K_M, "" },\n    { "Q4_0",'
    replace_in(older / "tools/quantize/quantize.cpp", '{ "Q4_0",', new_type)
    # As conda's compilers set them.
    work.env |= {"CFLAGS": "-fno-plt", "CXXFLAGS": "-fno-plt", "LDFLAGS": "-Wl,-z,now -Wl,--as-needed"}
    work.configure(models={"tiny": str(tiny)}, quants=["Q4_NEW"])
    assert "There is no type Q4_NEW" in work.refuse()

    work.configure(llama_cpp={"source": str(older)})
    output = work.make()
    assert "passed: token ids, chat template, special tokens, decoding, tensors, logits, positions" in output
    assert "tokens at" in output and "built plainly" not in output
    record = work.json("models/gguf/tiny-q4_new.json")
    assert record["llama_cpp"]["source"] == str(older) and record["work"]["encoded"]

    commit(older)
    work.configure(llama_cpp={"source": {"git": older.as_uri(), "revision": "main"}})
    assert work.ran() == set()


@pytest.fixture(scope="module")
def _patched(tmp_path_factory):
    folder = shutil.copytree(PINNED.folder, tmp_path_factory.mktemp("patched") / "llama.cpp", ignore=UNWANTED)
    replace_in(
        folder / "conversion/__init__.py", '"LlamaForCausalLM":', '"AcmeForCausalLM": "llama", "LlamaForCausalLM":'
    )
    replace_in(folder / "conversion/llama.py", '"LlamaForCausalLM",', '"AcmeForCausalLM", "LlamaForCausalLM",')
    commit(folder)
    return folder


@pytest.fixture
def patched(_patched, tmp_path):
    return shutil.copytree(_patched, tmp_path / "private place" / "llama.cpp")


def test_a_tree_with_one_more_architecture_builds_a_model_that_the_pin_refuses(work, tiny, _patched, tmp_path):
    source = shutil.copytree(tiny, tmp_path / "acme")
    tiny_models.edit_json(source / "config.json", architectures=["AcmeForCausalLM"])
    work.configure(models={"acme": str(source)}, quants=["q4_k_m"])
    assert "llama_cpp.source" in work.refuse()
    work.configure(llama_cpp={"source": str(_patched)})
    output = work.make()
    assert "tokens at" in output and "Building llama.cpp" not in output
    work.configure(llama_cpp={})
    assert "llama_cpp.source" in work.refuse()


def test_only_a_change_to_its_code_makes_anything_stale(built, patched):
    built.configure(llama_cpp={"source": str(patched)})
    dates = built.dates()
    assert {"convert", "quantize"} <= built.ran() and built.dates() == dates
    assert built.json(MANIFEST)["llama_cpp"]["commit"]
    for name in (
        "notes.txt",
        "build/CMakeCache.txt",
        "build/a.h",
        "models/m/a.py",
        "m/config.json",
        "m/a.py",
        ".venv/a.py",
    ):
        files.write_text(patched / name, "mine")
    assert built.ran() == set()
    (patched / "conversion/llama.py").write_text((patched / "conversion/llama.py").read_text() + "\n")
    assert "convert" in built.stale()
    shutil.rmtree(patched)
    assert built.ran() == set()


def test_a_git_source_stays_at_its_commit_until_it_is_refreshed(built, patched):
    built.configure(llama_cpp={"source": {"git": str(patched), "revision": "main"}})
    built.make("models/gguf/tiny.gguf")
    first = built.json("models/gguf/tiny.json")["llama_cpp"]["commit"]
    (patched / "conversion/new.py").write_text("")
    second = commit(patched)
    assert built.stale("models/gguf/tiny.gguf") == set()
    assert second in built.make("refresh") and "convert" in built.stale()
    built.configure(llama_cpp={"source": {"git": str(patched), "revision": first[:9]}})
    assert built.stale("models/gguf/tiny.gguf") == set()


def test_a_manifest_alone_never_makes_us_build_its_tree(built, tiny, patched, tmp_path):
    built.configure(llama_cpp={"source": patched.as_uri()})
    built.make("models/publish/tiny/SHA256SUMS")
    published = built / "models/publish/tiny/tiny-q4_k_m.json"
    assert "private" not in published.read_text()
    (built / "config.yaml").unlink()
    assert "settings of a config" in built.refuse("quantize", tiny)

    empty = WorkFolder(tmp_path / "empty")
    assert "--trust-llama-cpp" in empty.refuse("rebuild", built / MANIFEST) and not any(empty.path.iterdir())
    assert "has the same bytes" in empty.make("rebuild", built / MANIFEST, "--trust-llama-cpp")
    assert "--llama-cpp FOLDER" in empty.refuse("rebuild", published, "--source", tiny, "--trust-llama-cpp")
    assert "has the same bytes" in empty.make("rebuild", published, "--source", tiny, "--llama-cpp", patched)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{tmp}/missing", "is not a folder"),
        ("{tmp}", "not a llama.cpp source tree"),
        ({"git": "{tmp}/missing"}, "git could not fetch"),
        ({"git": "{tree}", "revision": "v9"}, "has no revision v9"),
        ({"git": "{tree}", "revision": "--all"}, "not the name of a branch"),
        ({"git": "{tree}", "revison": "main"}, "Did you mean revision?"),
        ("https://me:secret@127.0.0.1/llama.cpp", "holds a login"),
    ],
)
def test_a_mistaken_source_is_named(source, message, _patched, tmp_path):
    def filled(text):
        return text.format(tmp=tmp_path, tree=_patched)

    source = filled(source) if isinstance(source, str) else {key: filled(value) for key, value in source.items()}
    with pytest.raises(UserError) as error:
        configuring.validated({"llama_cpp": {"source": source}}, "a test")
    assert message in str(error.value) and "secret" not in str(error.value)


@pytest.fixture
def skeleton(tmp_path, monkeypatch):
    """A project with none of the targets that the lean recipe tunes, in a cache of its own."""
    monkeypatch.setenv("GGUFMAKE_CACHE", str(tmp_path / "cache"))
    project = """
        cmake_minimum_required(VERSION 3.25)
        project(llama.cpp C)
        set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)
        add_library(ggml-base main.c)
        add_executable(llama-quantize main.c)
    """
    for name, text in (dict.fromkeys(tree.LANDMARKS, project) | {"main.c": "int main(void) { return 0; }"}).items():
        files.write_text(tmp_path / "skeleton" / name, text)
    return tree.take(tmp_path / "skeleton", "skeleton", None)


def test_a_tree_that_the_lean_recipe_does_not_fit_is_built_plainly(skeleton):
    program = Build(skeleton).quantizer()
    assert program.exists() and program.parents[1].name == PLAIN_FOLDER != LEAN_FOLDER
    assert "-ffp-contract=off" in program.parents[1].joinpath("build.ninja").read_text()
    with pytest.raises(UserError, match="did not build"):
        Build(skeleton).bin("bench")


def test_each_toolchain_has_its_own_build_and_a_node_with_none_takes_one(skeleton, monkeypatch):
    first = Build(skeleton).quantizer()
    monkeypatch.setenv("CFLAGS", "-O1")
    assert not first.is_relative_to(flagged := Build(skeleton).folder)
    monkeypatch.setenv("CC", "cc -w")
    assert Build(skeleton).folder != flagged
    monkeypatch.setenv("CC", "no-such-compiler")
    assert Build(skeleton).quantizer() == first
