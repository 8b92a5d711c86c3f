import os
import shutil
from types import SimpleNamespace

import pytest

import tiny_models
from ggufmake import paths
from ggufmake.driver import configuring, disk
from ggufmake.driver.step import Step
from ggufmake.errors import UserError
from ggufmake.hub import repository


def test_a_run_that_cannot_fit_says_so_at_the_start(work, tiny, tmp_path):
    huge = shutil.copytree(tiny, tmp_path / "huge")
    os.truncate(huge / "model.safetensors", 2 * shutil.disk_usage(tmp_path).free)  # sparse
    work.configure(models={"huge": str(huge)})
    output = work.refuse()
    assert "This run needs about" in output and "GB free" in output
    assert not (work / "models/logs/huge").exists()


@pytest.fixture
def fits(work, build, monkeypatch):
    """Whether a source's conversion and one type of it are let through with so many bytes free."""
    build.bin("library")
    monkeypatch.chdir(work.path)
    paths.WORK.mkdir(parents=True)

    def check(source, quant, free):
        wildcards = {"model": "m", "quant": quant}
        rules = {"convert": paths.BASE, "quantize": paths.QUANT}
        steps = [Step(rule, wildcards, [pattern.format(**wildcards)]) for rule, pattern in rules.items()]
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free))
        try:
            disk.require_space(configuring.validated({"models": {"m": str(source)}}, "a test"), steps, 1)
        except UserError as error:
            assert "unquantized files" in str(error)
            return False
        return True

    return check


@pytest.mark.parametrize("width", [256, 320])
def test_the_estimate_covers_the_peak_where_types_fall_back_and_is_not_far_above_it(fits, work, tmp_path, width):
    source, quants = tiny_models.llama(tmp_path / "source", width=width), ["q2_k", "q4_k_m", "q5_k_m", "q6_k", "q8_0"]
    other = work.copy(tmp_path / "other")
    other.configure(models={"m": str(source)})
    other.make(*(f"models/gguf/m-{quant}.gguf" for quant in quants))
    for quant in quants:
        sizes = [(other / f"models/gguf/{name}.gguf").stat().st_size for name in ("m", f"m-{quant}")]
        assert not fits(source, quant, sum(sizes) - 1), quant
        assert fits(source, quant, 1.25 * sum(sizes)), quant


def test_the_135ms_q4_k_m_is_refused_the_disk_that_it_would_fill(fits, tmp_path):
    """Beside its download, it takes 271 MB unquantized, and 105 MB."""
    (source := tmp_path / "source").mkdir()
    tiny_models.write_json(source / "config.json", tiny_models.llama_config(49152, width=576))
    (source / "model.safetensors").touch()
    os.truncate(source / "model.safetensors", 269 * 10**6)
    assert not fits(source, "q4_k_m", 376 * 10**6) and fits(source, "q4_k_m", 420 * 10**6)


def test_a_small_disk_ends_with_only_the_files_asked_for(work, hub, tiny):
    hub.push("lab/tiny", tiny)
    work.use(hub)
    command = ("quantize", "lab/tiny", "q8_0", "--small-disk")
    output = work.make(*command)
    assert output.index("freed   the downloaded weights") < output.index("done    quantize")
    large = [path.name for path in work.path.rglob("*") if path.is_file() and path.stat().st_size > 500_000]
    assert large == ["tiny-q8_0.gguf"]
    assert work.ran(*command) == set() and work.states() == {"models/gguf/tiny-q8_0.gguf": "fresh"}
    assert {"download", "convert", "quantize"} <= work.stale("quantize", "lab/tiny", "q4_0", "--small-disk")


def test_it_keeps_what_is_asked_for_and_what_cannot_be_made_again(built, tiny, tmp_path):
    source, base = shutil.copytree(tiny, tmp_path / "source"), "models/gguf/tiny.gguf"
    built.configure(small_disk=True, models={"tiny": str(source)})
    built.make(base, "models/gguf/tiny-q8_0.gguf")
    assert (built / base).exists() and (source / "model.safetensors").exists()
    (source / "model.safetensors").unlink()
    built.make("models/gguf/tiny-q4_0.gguf")
    assert (built / base).exists()


@pytest.mark.parametrize(("is_small", "peak"), [(False, 33), (True, 28)])
def test_the_estimate_knows_that_a_small_disk_frees_the_download(work, build, monkeypatch, is_small, peak):
    build.bin("library")
    monkeypatch.chdir(work.path)
    commit = repository.Commit("lab/7b", "0" * 40, 7 * 10**9, {"model.safetensors": {"size": 14 * 10**9}})
    monkeypatch.setattr(repository, "resolve", lambda *_: commit)
    wildcards = {"model": "m", "quant": "q5_k_m"}
    rules = {"resolve_revision": paths.REVISION, "download": paths.SNAPSHOT, "convert": paths.BASE}
    steps = [
        Step(rule, wildcards, [path.format(**wildcards)]) for rule, path in (rules | {"quantize": paths.QUANT}).items()
    ]
    settings = configuring.validated({"models": {"m": "lab/7b"}, "small_disk": is_small}, "a test")
    assert disk.Estimate(settings, steps, 1, disk.Care.QUICK).needs.total() == pytest.approx(peak * 1e9, rel=0.01)
