"""What a build for a GPU changes. None of it needs one."""

from types import SimpleNamespace

import pytest

from ggufmake.driver.sizing import Sizing
from ggufmake.llama import gpu
from ggufmake.llama.build import Build

NOTE_FORKS = """
import sys
sys.addaudithook(lambda event, _: event == "os.fork" and open("forked", "w").close())
"""


@pytest.mark.parametrize(
    ("system", "machine", "options", "expected"),
    [
        ("darwin", "arm64", [], True),
        ("darwin", "arm64", ["-DGGML_METAL=OFF"], False),
        ("darwin", "x86_64", [], False),
        ("linux", "aarch64", ["-DGGML_BLAS=ON"], False),
        ("linux", "x86_64", ["-DGGML_CUDA:BOOL=1"], True),
    ],
)
def test_metal_is_the_default_on_apple_silicon_alone(monkeypatch, system, machine, options, expected):
    monkeypatch.setattr(gpu, "sys", SimpleNamespace(platform=system))
    monkeypatch.setattr("platform.machine", lambda: machine)
    assert gpu.is_used(options) == expected


def test_a_job_that_may_use_a_gpu_is_never_a_bare_fork(work):
    (work / "sitecustomize.py").write_text(NOTE_FORKS)
    work.env["PYTHONPATH"] = str(work.path)
    for switch, forks in (("ON", False), ("OFF", True)):
        work.configure(llama_cpp={"cmake_options": [f"-DGGML_CUDA={switch}"]})
        work.make("models/llama.cpp/source.json")
        assert (work / "forked").exists() == forks


def test_on_a_cluster_it_asks_for_one():
    workflow = SimpleNamespace(on_cluster=False)
    sizing = Sizing(workflow, Build(cmake_options=("-DGGML_CUDA=ON",)))
    gpus = sizing.resources("run briefly")["gpu"]
    assert gpus(None) == 0
    workflow.on_cluster = True
    assert gpus(None) == 1 and "gpu" not in sizing.resources("download")
    assert "gpu" not in Sizing(workflow, Build(cmake_options=("-DGGML_METAL=OFF",))).resources("run briefly")
