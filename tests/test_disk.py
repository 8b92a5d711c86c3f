import os
import shutil
from types import SimpleNamespace

import pytest

import tiny_models
from ggufmake import paths
from ggufmake.driver import configuring, disk
from ggufmake.driver.step import Step
from ggufmake.errors import UserError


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
        sizes = [(other / f"models/gguf/{name}.gguf").stat().st_size for name in ("m", f"m-{quant}", f"m-{quant}")]
        assert not fits(source, quant, sum(sizes) - 1), quant
        assert fits(source, quant, 1.25 * sum(sizes)), quant


def test_the_135ms_q4_k_m_is_refused_the_disk_that_it_would_fill(fits, tmp_path):
    """Beside its download, it takes 271 MB unquantized, and 105 MB twice."""
    (source := tmp_path / "source").mkdir()
    tiny_models.write_json(source / "config.json", tiny_models.llama_config(49152, width=576))
    (source / "model.safetensors").touch()
    os.truncate(source / "model.safetensors", 269 * 10**6)
    assert not fits(source, "q4_k_m", 482 * 10**6) and fits(source, "q4_k_m", 530 * 10**6)
