"""Runs one step: `python -m ggufmake.driver.job STAGE:FUNCTION --log FILE --PARAMETER VALUE ...`.

The stage writes in scratch space, and its outputs get their names, with their record, only once it has ended well.
It runs in a child process. The parent outlives a native crash or the OOM killer to say what happened and to remove
the scratch folder, and it ends the job when the run that started it has died.
"""

import argparse
import errno
import inspect
import json
import os
import shutil
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

lazy import psutil

from ggufmake import console, digests, files, imports, paths
from ggufmake.driver.step import Step
from ggufmake.errors import ERROR_PREFIX, UserError
from ggufmake.llama import gpu
from ggufmake.llama.build import Build
from ggufmake.source.snapshot import WAIT_FOR_WRITER

RUN_VARIABLE = "GGUFMAKE_RUN"
EXPLAINED, STOPPED = 3, 4
WAS_STOPPED, UNEXPECTED = "It was stopped.", "The job failed unexpectedly"

stopping = threading.Event()


def run_identity() -> str:
    return f"{os.uname().nodename}:{os.getpid()}"


def call(stage: Callable[..., None], arguments: list[str]) -> None:
    """Each parameter is an option. Paths, strings and numbers are typed as they are, and anything else as JSON.

    A `build` is made from --llama_cpp and --threads.
    """
    parser = argparse.ArgumentParser(stage.__name__, description=stage.__doc__, allow_abbrev=False)
    for name, parameter in inspect.signature(stage).parameters.items():
        if (kind := parameter.annotation) is Build:
            parser.add_argument("--llama_cpp", dest=name, type=Build.parse, required=True)
            parser.add_argument("--threads", type=int, default=1)
            continue
        plain: dict[str, Any] = {"type": kind if kind in (Path, int, str) else json.loads}
        parser.add_argument(
            f"--{name}", required=True, **({"type": Path, "nargs": "*"} if kind == list[Path] else plain)
        )
    values = vars(parser.parse_args(arguments))
    if "threads" in values:  # -j may exceed the machine, and ggml's threads spin while they wait for each other
        usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        values["build"] = replace(values["build"], threads=max(1, min(values.pop("threads"), usable)))
    stage(**values)


class Watch:
    """Notices a file that changes while the job reads it, as when a trainer saves again."""

    def __init__(self, step: Step) -> None:
        self._step = step
        self._stamps = self._stamps_now()
        self._digests = {path: digests.known(path) for path in self._stamps}

    def _stamps_now(self) -> dict[Path, digests.Stamp]:
        return {path: digests.Stamp.of(path) for path in self._step.files_read() if path.is_file()}

    def _is_same(self, path: Path, before: digests.Stamp | None, now: digests.Stamp | None) -> bool:
        """A new link or mode moves only the change time."""
        if before and now and before != now and before._replace(changed=now.changed) == now:
            return digests.of(path) == self._digests[path]
        return before == now

    def check(self) -> None:
        now = self._stamps_now()
        for path in sorted(now.keys() | self._stamps.keys()):
            if not self._is_same(path, self._stamps.get(path), now.get(path)):
                raise UserError(f"{path} changed while it was being read.", WAIT_FOR_WRITER)


def log_failure(cause: object) -> None:
    """The run prints it at its end."""
    print(f"\n{ERROR_PREFIX}{cause}\n", file=sys.stderr, flush=True)


def work(name: str, arguments: list[str], step: Step, watch: Watch, staged: Path) -> int:
    module, _, function = name.partition(":")
    arguments = [str(staged / Path(word).name) if word in step.outputs else word for word in arguments]
    try:
        staged.mkdir()
        call(getattr(imports.without_collecting(f"ggufmake.stages.{module}"), function), arguments)
        record = step.record_of(staged)
        watch.check()
        step.commit(record, staged)
    except KeyboardInterrupt:
        return STOPPED
    except UserError as error:
        log_failure(error)
        return EXPLAINED
    except BaseException as error:
        traceback.print_exc()
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            log_failure(f"The disk is full ({error}).\nFree some space and run the command again.")
            return EXPLAINED
        return 1
    return 0


def stop_descendants(*_: object) -> None:
    stopping.set()
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            process.kill()


def stop_if_orphaned(*_: object) -> None:
    host, _colon, run = os.environ.get(RUN_VARIABLE, "").rpartition(":")
    if host == os.uname().nodename:
        try:
            os.kill(int(run), 0)
        except ProcessLookupError:
            stop_descendants()


def _read(log: Path) -> str:
    return log.read_text(encoding="utf-8", errors="replace") if log.exists() else ""


def _with_tail(event: str, log: Path) -> str:
    return "\n".join([f"{event}. The end of {log}:", *_read(log).splitlines()[-12:]])


def cause_in(log: Path) -> str:
    """The last error that a job reported, or else its traceback."""
    if ERROR_PREFIX in (text := _read(log)):
        return text.rpartition(ERROR_PREFIX)[2].strip()
    has_crashed = "Traceback" in text and "KeyboardInterrupt" not in text
    return _with_tail(UNEXPECTED, log) if has_crashed else WAS_STOPPED


def explain(status: int, log: Path, watch: Watch) -> None:
    """Adds what the stage could not say itself."""
    if status == EXPLAINED:
        cause = cause_in(log)
    elif status == -signal.SIGKILL:
        cause = "The job was killed. Unless you stopped it, it ran out of memory: run fewer jobs at once."
    elif status < 0:
        cause = _with_tail(f"The job crashed with {signal.Signals(-status).name}", log)
    else:
        cause = _with_tail(UNEXPECTED, log)
    try:
        watch.check()
    except UserError as error:  # a half-written input can fail in any way
        cause = str(error)
    if cause != cause_in(log):
        log_failure(cause)


def needs_a_fresh_process(step: Step) -> bool:
    """A GPU's driver, and any of macOS's frameworks, may fail in a child that was only forked."""
    build = step.arguments.get("llama_cpp")
    return sys.platform == "darwin" or bool(build and gpu.is_used(Build.parse(build).options))


def work_and_exit(stage: str, arguments: list[str], step: Step, watch: Watch) -> NoReturn:
    status = 1
    try:
        if (channel := Step.channel(step.log)).exists():
            console.report_to(channel)
        status = work(stage, arguments, step, watch, Path(os.environ["TMPDIR"], paths.STAGED))
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)  # tearing down torch and the mapped files would only cost time


def main() -> NoReturn:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("stage")
    parser.add_argument("--log", type=Path, required=True)
    parser.add_argument("--as-child", action="store_true", help=argparse.SUPPRESS)
    known, arguments = parser.parse_known_args()
    files.lock(paths.JOBS_LOCK, shared=True)
    known.log.parent.mkdir(parents=True, exist_ok=True)
    emptying = 0 if known.as_child else os.O_TRUNC
    console.divert_to(os.open(known.log, os.O_WRONLY | os.O_CREAT | os.O_APPEND | emptying, 0o666))
    step = Step.of_job(known.log)
    watch = Watch(step)
    if known.as_child:
        work_and_exit(known.stage, arguments, step, watch)
    paths.SCRATCH.mkdir(parents=True, exist_ok=True)
    # Scratch space shares the outputs' disk, so that a rename gives a file its name.
    scratch = tempfile.tempdir = os.environ["TMPDIR"] = os.path.abspath(tempfile.mkdtemp(dir=paths.SCRATCH))
    os.environ["GGML_NO_BACKTRACE"] = "1"  # it would push a failed assertion out of the end of the log

    if needs_a_fresh_process(step):
        terminal = [(os.POSIX_SPAWN_DUP2, console.terminal().fileno(), 2)]
        child = os.posix_spawn(sys.executable, [*sys.orig_argv, "--as-child"], os.environ, file_actions=terminal)
    elif not (child := os.fork()):
        work_and_exit(known.stage, arguments, step, watch)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, stop_descendants)
    signal.signal(signal.SIGALRM, stop_if_orphaned)
    signal.setitimer(signal.ITIMER_REAL, 0.2, 0.2)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    signal.setitimer(signal.ITIMER_REAL, 0)
    shutil.rmtree(scratch, ignore_errors=True)
    if status not in (0, STOPPED) and not stopping.is_set():
        explain(status, known.log, watch)
        step.note_failure(cause_in(known.log))
    os._exit(1 if status else 0)


if __name__ == "__main__":
    main()
