import os
import shutil
import signal
import time

import psutil
import pytest

import tiny_models

TARGET = "models/gguf/tiny-q4_k_m.gguf"
KILLER = """
import os, signal, sys
def watch(event, arguments):
    if event == "os.rename" and str(arguments[1]) == "models/gguf/tiny.json":
        os.killpg(0, signal.SIGKILL)
sys.addaudithook(watch)
"""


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
    expected = built.digests()
    shutil.rmtree(built / "models")
    moments = [
        ("models/logs/tiny/download.log", control_c),
        ("models/.work/scratch/*/*/model.gguf", kill_all),
        ("models/gguf/tiny.gguf", kill_all),
        ("models/logs/tiny/quantize-*.log", kill_snakemake_alone),
        ("models/.work/scratch/*/*/tiny-q4_k_m.gguf", control_c),
        ("models/.work/scratch/*/*/tiny-q4_k_m.gguf", kill_all),
    ]
    for pattern, stop in moments:
        (built / TARGET).unlink(missing_ok=True)  # a stop can come too late to prevent it
        interrupt(built, pattern, stop)
        assert built.digests().items() <= expected.items()
    built.make(TARGET)
    assert built.digests() == expected
    assert debris(built) == []
    built.make("verify", *(built / "models/gguf").glob("*.gguf"))


def test_a_disk_that_fills_is_named_and_costs_nothing(built):
    """A limit on file sizes plays the full disk: it needs no privileges, and a write fails part-way just the same."""
    expected = built.digests()
    limited = ["bash", "-c", 'ulimit -f 400; exec "$@"', "-", *built.COMMAND]
    for fast in (True, False):
        built.configure(fast_encoders=fast)
        assert "Free some space" in built.refuse(TARGET, "--forcerun", "quantize", program=limited)
        assert built.digests() == expected
        assert debris(built) == []
    built.make(TARGET)
    assert built.digests() == expected


def test_a_failed_rebuild_keeps_the_last_good_files_and_stays_stale(built, tiny, tmp_path):
    expected, broken = built.digests(), shutil.copytree(tiny, tmp_path / "broken")
    tiny_models.edit_json(broken / "config.json", num_hidden_layers=3)
    built.configure_model(source=str(broken))
    assert "failed  convert tiny" in built.refuse()
    assert built.digests() == expected
    assert "convert" in built.stale()
    assert "stale: changed: the source" in built.make("status")


def test_two_runs_in_one_folder_both_succeed(built):
    expected = built.digests()
    (built / TARGET).unlink()
    runs = [built.start(TARGET), built.start(TARGET, "models/gguf/tiny-q8_0.gguf")]
    outputs = [run.communicate()[0] for run in runs]
    assert [run.returncode for run in runs] == [0, 0], outputs
    assert built.digests().items() > expected.items()
    assert debris(built) == []


def test_a_damaged_unquantized_file_is_not_quantized(built):
    base = built / "models/gguf/tiny.gguf"
    with base.open("r+b") as file:
        file.seek(-100, os.SEEK_END)
        file.write(b"damage")
    assert "tiny.gguf has changed since it was made" in built.refuse("models/gguf/tiny-q8_0.gguf")


def test_a_kill_between_two_renames_loses_no_work(built):
    """Python runs sitecustomize.py as it starts, and this one kills the run once the GGUF has its name."""
    (built / "site").mkdir()
    (built / "site/sitecustomize.py").write_text(KILLER)
    expected = built.digests()
    built.configure_model(stop_tokens=["<|endoftext|>"])
    built.env["PYTHONPATH"] = str(built / "site")
    assert built.run("models/gguf/tiny.gguf", start_new_session=True)[0] == -signal.SIGKILL
    assert expected["tiny.gguf"] == built.json("models/gguf/tiny.json")["sha256"] != built.digests()["tiny.gguf"]
    del built.env["PYTHONPATH"]
    assert built.ran("models/gguf/tiny.gguf") == set()
    built.make("verify", "models/gguf/tiny.gguf")


@pytest.mark.parametrize("lines", [0, 3])
def test_a_run_outlives_the_reader_of_its_output(built, lines):
    process = built.start("models/reports/tiny/q8_0.summary.txt")
    for _ in range(lines + 1):
        process.stdout.readline()
    process.stdout.close()
    assert process.wait(timeout=120) == 0 and (built / "models/reports/tiny/q8_0.summary.txt").exists()
    assert "Waiting" not in built.make()
