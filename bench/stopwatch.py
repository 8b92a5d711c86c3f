"""Runs a command, and measures its time and the peak memory and disk of all its processes."""

import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass
class Cost:
    seconds: float = 0.0
    memory: int = 0  # without mapped files, which the kernel can drop at any time
    disk: int = 0
    cpu: float = 0.0  # seconds, which other load on the machine changes far less

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {self.cpu:.1f} s of CPU, {self.memory / 1e9:.2f} GB"

    def __add__(self, later: Cost) -> Cost:
        peaks = max(self.memory, later.memory), max(self.disk, later.disk)
        return Cost(self.seconds + later.seconds, *peaks, self.cpu + later.cpu)


def _cpu_of_children() -> float:
    return os.times().children_user + os.times().children_system


def _own_memory(process: psutil.Process) -> int:
    with suppress(psutil.Error):
        usage = process.memory_info()
        return usage.rss - getattr(usage, "shared", 0)
    return 0


def measure(command: list[str | Path], folder: Path, **environment: str) -> Cost:
    os.sync()  # or this command would pay for the writes of the one before
    cost, finished, used = Cost(), threading.Event(), shutil.disk_usage(folder).used

    def watch(root: psutil.Process) -> None:
        while not finished.wait(0.25):
            with suppress(psutil.Error):
                cost.memory = max(cost.memory, sum(map(_own_memory, [root, *root.children(recursive=True)])))
            cost.disk = max(cost.disk, shutil.disk_usage(folder).used - used)

    with tempfile.TemporaryFile("w+", errors="replace") as log:
        started, spent = time.perf_counter(), _cpu_of_children()
        process = psutil.Popen(command, cwd=folder, env=os.environ | environment, stdout=log, stderr=subprocess.STDOUT)
        threading.Thread(target=watch, args=(process,), daemon=True).start()
        status = process.communicate() and process.returncode
        cost.seconds, cost.cpu = time.perf_counter() - started, _cpu_of_children() - spent
        finished.set()
        if status:
            log.seek(0)
            sys.exit(f"{command} failed:\n{log.read()[-3000:]}")
    return cost


def time_until_logged(log: Path, text: str, patience: float = 3600) -> float:
    """The seconds from a job's opening its log to its writing some text there."""
    started = called = time.perf_counter()
    while not (log.exists() and text in log.read_text(errors="replace")):
        if time.perf_counter() - called > patience:
            raise TimeoutError(f"{log} never said {text!r}")
        if not log.exists():
            started = time.perf_counter()
        time.sleep(0.03)
    return time.perf_counter() - started
