import os
import shutil
import signal
import time
from types import SimpleNamespace

import psutil
import pytest

import tiny_models
from ggufmake import config, files
from ggufmake.errors import UserError
from ggufmake.run import disk

TARGET = "models/gguf/tiny-q4_k_m.gguf"


def digests(work):
    return {path.name: files.sha256(path) for path in (work / "models/gguf").glob("*.gguf")}


def debris(work):
    leftovers = [*work.path.glob("models/.work/scratch/*"), *work.path.glob("models/.work/checked/*")]
    return leftovers + list(work.path.rglob("*.partial")) + list(work.path.rglob("*.incomplete"))


def heed_control_c():
    """Tests that a shell runs in the background inherit an ignored SIGINT."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def interrupt(work, pattern, stop):
    """Starts a build, and stops it as soon as a file matches."""
    process = work.start(TARGET, start_new_session=True, preexec_fn=heed_control_c)
    while process.poll() is None and not any(work.path.glob(pattern)):
        time.sleep(0.001)
    assert process.poll() is None, process.communicate()[0]
    stop(process.pid)
    process.communicate()


def kill_all(pid):
    for process in [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]:
        try:
            process.kill()
        except psutil.NoSuchProcess:
            continue


def kill_snakemake_alone(pid):
    os.kill(pid, signal.SIGKILL)


def control_c(pid):
    os.killpg(pid, signal.SIGINT)


def test_a_build_that_is_stopped_again_and_again_ends_with_the_same_bytes(built, tmp_path):
    expected = digests(built)
    shutil.rmtree(built / "models")
    moments = [
        ("models/logs/tiny/download.log", control_c),
        ("models/.work/scratch/*/*/model.gguf", kill_all),
        ("models/gguf/tiny.gguf", kill_all),
        ("models/logs/tiny/quantize-*.log", kill_snakemake_alone),
        ("models/.work/scratch/*/*/staged.gguf", control_c),
        ("models/.work/scratch/*/*/tiny-q4_k_m.gguf", kill_all),
        ("models/.work/checked/tiny-q4_k_m.gguf", kill_all),
    ]
    for pattern, stop in moments:
        interrupt(built, pattern, stop)
        assert digests(built).items() <= expected.items()
    built.make(TARGET)
    assert digests(built) == expected
    assert debris(built) == []
    built.make("verify", *(built / "models/gguf").glob("*.gguf"))


def test_a_disk_that_fills_is_named_and_costs_nothing(built):
    """A limit on file sizes plays the full disk: it needs no privileges, and a write fails part-way just the same."""
    expected = digests(built)
    limited = ["bash", "-c", 'ulimit -f 400; exec "$@"', "-", *built.COMMAND]
    for fast in (True, False):
        built.configure(fast_encoders=fast)
        assert "Free some space" in built.refuse(TARGET, "--forcerun", "quantize", program=limited)
        assert digests(built) == expected
        assert debris(built) == []
    built.make(TARGET)
    assert digests(built) == expected


def test_a_failed_rebuild_keeps_the_last_good_files_and_stays_stale(built, tiny, tmp_path):
    expected, broken = digests(built), shutil.copytree(tiny, tmp_path / "broken")
    tiny_models.edit_json(broken / "config.json", num_hidden_layers=3)
    built.configure_model(source=str(broken))
    assert "failed  convert tiny" in built.refuse()
    assert digests(built) == expected
    assert "convert" in built.stale()
    assert "stale: changed: the source" in built.make("status")


def test_two_runs_in_one_folder_both_succeed(built):
    expected = digests(built)
    (built / TARGET).unlink()
    runs = [built.start(TARGET), built.start(TARGET, "models/gguf/tiny-q8_0.gguf")]
    outputs = [run.communicate()[0] for run in runs]
    assert [run.returncode for run in runs] == [0, 0], outputs
    assert digests(built).items() > expected.items()
    assert debris(built) == []


def test_a_damaged_unquantized_file_is_not_quantized(built):
    base = built / "models/gguf/tiny.gguf"
    with base.open("r+b") as file:
        file.seek(-100, os.SEEK_END)
        file.write(b"damage")
    os.utime(base, (time.time(), time.time() + 2))
    assert "has changed since it was checked" in built.refuse("models/gguf/tiny-q8_0.gguf")


def test_a_run_that_cannot_fit_says_so_at_the_start(work, tiny, tmp_path):
    huge = shutil.copytree(tiny, tmp_path / "huge")
    os.truncate(huge / "model.safetensors", 2 * shutil.disk_usage(tmp_path).free)  # sparse
    work.configure(models={"huge": str(huge)})
    output = work.refuse()
    assert "This run needs about" in output and "GB free" in output
    assert not (work / "models/logs/huge").exists()


def test_a_run_that_fits_is_let_through_and_one_that_does_not_is_not(tiny, monkeypatch):
    settings, weights = config.Config(models={"tiny": str(tiny)}), (tiny / "model.safetensors").stat().st_size
    jobs = [SimpleNamespace(rule=SimpleNamespace(name="convert"), wildcards=SimpleNamespace(model="tiny"))]
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=weights + 1))
    disk.require_space(settings, jobs, 1)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=weights - 1))
    with pytest.raises(UserError, match="unquantized files"):
        disk.require_space(settings, jobs, 1)
