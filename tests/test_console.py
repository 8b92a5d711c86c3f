import fcntl
import json
import os
import pty
import re
import shutil
import struct
import subprocess
import termios
from contextlib import suppress

import pytest

import tiny_models
from ggufmake import console
from ggufmake.driver import display
from workfolder import rules_in

FILE, NEW = "models/gguf/tiny-q4_k_m.gguf", "models/gguf/tiny-q8_0.gguf"


def streams(work, *arguments):
    process = work.start(*arguments, stderr=subprocess.PIPE)
    return *process.communicate(), process.returncode


def test_a_first_run_is_short_and_gives_just_its_path_as_does_a_rerun(work, hub, tiny):
    hub.push("lab/tiny", tiny)
    work.use(hub)
    planned = streams(work, "quantize", "lab/tiny", "q4_k_m", "-n")[1]
    assert re.search(r"download tiny +3\.\d MB", planned) and not hub.downloads()
    paths, said, status = streams(work, "quantize", "lab/tiny", "q4_k_m")
    assert (paths, status) == (f"{FILE}\n", 0) and len(said.splitlines()) < 25 and "\x1b" not in said
    assert {"download", "convert", "quantize", "smoke"} <= rules_in(said) and "bits per weight" in said
    paths, said, _ = streams(work, "quantize", "lab/tiny", "q4_k_m")
    assert paths == f"{FILE}\n" and said.startswith("Nothing to be done") and said.count("\n") == 1


def test_a_target_and_a_bare_run_give_their_paths_and_verbose_is_snakemakes_own(built):
    assert streams(built)[0] == f"{FILE}\n"
    paths, said, _ = streams(built, NEW, "--verbose")
    assert paths == f"{NEW}\n" and "rule quantize:" in said and not rules_in(said)


def test_the_cause_of_a_failure_comes_last_and_once(built):
    built.configure(quants=["q4_k_m", "q8_0"])
    built.configure_model(prompts=[{"text": "word " * 3000}])
    paths, said, status = streams(built)
    assert (paths, status) == ("", 1) and "failed  smoke tiny q8_0" in said and f"built   {NEW}" in said
    assert said.count("tiny-q8_0.gguf takes 2048") == 1 and said.endswith("takes 2048.\nShorten it.\n")
    assert "Error" not in said and "Exiting" not in said


def test_a_dry_run_says_what_why_how_large_and_how_long(built, tiny, tmp_path):
    paths, said, _ = streams(built, "-n", NEW)
    assert not paths and re.search(
        r"\(not built\):\n  quantize tiny q8_0 +\d\.\d MB +1 s\nWould make:\n  \S+q8_0", said
    )
    source = shutil.copytree(tiny, tmp_path / "changed")
    tiny_models.edit_json(source / "config.json", rope_theta=1e4)
    built.configure_model(source=str(source))
    steps = {step["step"]: step for step in json.loads(streams(built, "-n", "--json")[0])["steps"]}
    assert steps["download tiny"]["certain"] and not steps["convert tiny"]["certain"]
    assert steps["convert tiny"]["reason"] == "changed: the source"
    assert steps["convert tiny"]["bytes"] == pytest.approx((built / "models/gguf/tiny.gguf").stat().st_size, rel=0.1)


def test_status_and_clean_answer_in_json(built):
    listed = json.loads(streams(built, "status", "--json")[0])["files"]
    assert {"path": FILE, "size": (built / FILE).stat().st_size, "state": "fresh"} in listed
    assert json.loads(streams(built, "clean", "--json", "-n")[0]) == {"files": [], "bytes": 0, "removed": False}


def test_a_terminal_gets_a_live_line_that_fits_and_its_cursor_back(built):
    terminal, seat = pty.openpty()
    fcntl.ioctl(seat, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    built.env = {key: value for key, value in built.env.items() if key != "COLUMNS"} | {"TERM": "xterm"}
    process, seen = built.start(NEW, stdin=seat, stderr=seat), b""
    os.close(seat)
    with suppress(OSError):
        while chunk := os.read(terminal, 4096):
            seen += chunk
    os.close(terminal)
    assert process.communicate()[0] == f"{NEW}\n" and seen.rfind(b"\x1b[?25h") > seen.rfind(b"\x1b[?25l") >= 0
    lines = re.split(r"[\r\n]+", re.sub(r"\x1b\[[\d;?]*\w", "", seen.decode()))
    assert any(line.startswith("running quantize tiny q8_0") for line in lines) and max(map(len, lines)) <= 80
    assert sum(line.startswith("done    quantize tiny q8_0") for line in lines) == 1


def test_a_jobs_progress_reaches_its_line(tmp_path, monkeypatch):
    (channel := tmp_path / "channel").touch()
    step, now = display.Running("download m", channel), [0.0]
    monkeypatch.setattr("time.monotonic", lambda: now[0])
    monkeypatch.setattr(console, "_channel", None)
    console.report_to(channel)
    progress, now[0] = console.Progress("Downloading", 400), 10.0
    progress.add(100)
    console.say("Resuming")
    assert (step.catch_up(), step.share, step.time) == (["Resuming"], 0.25, "30 s left")
    progress.add(300)
    assert (step.catch_up(), step.share) == ([], None)


def test_a_cut_has_a_mark_and_one_of_a_kind_has_no_s():
    assert [console.shortened("one\ntwo three", most) for most in (7, 13)] == ["one two […]", "one two three"]
    assert [console.counted(count, "tensor") for count in (1, 2)] == ["1 tensor", "2 tensors"]
