"""Runs one stage: `python -m ggufmake.job MODULE:FUNCTION --log FILE --PARAMETER VALUE ...`.

The stage runs in a child process. The parent outlives a native crash or the OOM killer to say what happened and to
remove the scratch folder, and it ends the job when the run that started it has died.
"""

import argparse
import errno
import importlib
import inspect
import json
import os
import shutil
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from ggufmake import console, files, paths
from ggufmake.errors import UserError

RUN_VARIABLE = "GGUFMAKE_RUN"
EXPLAINED = 3
ERROR_PREFIX = "ggufmake error: "


def run_identity() -> str:
    return f"{os.uname().nodename}:{os.getpid()}"


def call(stage: Callable[..., None], arguments: list[str]) -> None:
    """Each parameter is an option. Paths, strings and numbers are typed as they are, and anything else as JSON."""
    parser = argparse.ArgumentParser(stage.__name__, description=stage.__doc__, allow_abbrev=False)
    for name, parameter in inspect.signature(stage).parameters.items():
        kind = parameter.annotation
        plain: dict[str, Any] = {"type": kind if kind in (Path, int, str) else json.loads}
        parser.add_argument(
            f"--{name}", required=True, **({"type": Path, "nargs": "*"} if kind == list[Path] else plain)
        )
    values = vars(parser.parse_args(arguments))
    if "threads" in values:  # -j may exceed the machine, and ggml's threads spin while they wait for each other
        usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        values["threads"] = max(1, min(values["threads"], usable))
    stage(**values)


def work(name: str, arguments: list[str]) -> int:
    module, _, function = name.partition(":")
    try:
        call(getattr(importlib.import_module(f"ggufmake.{module}"), function), arguments)
    except KeyboardInterrupt:
        return EXPLAINED
    except UserError as error:
        console.say(f"\n{ERROR_PREFIX}{error}\n")
        return EXPLAINED
    except BaseException as error:
        traceback.print_exc()
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            console.say(f"\n{ERROR_PREFIX}The disk is full ({error}).\nFree some space and run the command again.\n")
            return EXPLAINED
        return 1
    return 0


def stop_descendants(*_: object) -> None:
    import psutil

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


def explain(status: int, log: Path) -> None:
    tail = "\n".join(log.read_text(encoding="utf-8", errors="replace").splitlines()[-12:])
    if status == -signal.SIGKILL:
        cause = "The job was killed. Unless you stopped it, it ran out of memory: run fewer jobs at once."
    elif status < 0:
        cause = f"The job crashed with {signal.Signals(-status).name}. The end of {log}:\n{tail}"
    else:
        cause = f"The job failed unexpectedly. The end of {log}:\n{tail}"
    console.say(f"\n{ERROR_PREFIX}{cause}\n")


def main() -> NoReturn:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("stage")
    parser.add_argument("--log", type=Path, required=True)
    known, arguments = parser.parse_known_args()
    files.lock(paths.JOBS_LOCK, shared=True)
    known.log.parent.mkdir(parents=True, exist_ok=True)
    console.divert_to(os.open(known.log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND, 0o666))
    paths.SCRATCH.mkdir(parents=True, exist_ok=True)
    # Scratch space shares the outputs' disk, so that a rename gives a file its name.
    scratch = tempfile.tempdir = os.environ["TMPDIR"] = os.path.abspath(tempfile.mkdtemp(dir=paths.SCRATCH))

    child = os.fork()
    if not child:
        status = 1
        try:
            status = work(known.stage, arguments)
            sys.stdout.flush()
            sys.stderr.flush()
        finally:
            os._exit(status)  # tearing down torch and the mapped files would only cost time
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, stop_descendants)
    signal.signal(signal.SIGALRM, stop_if_orphaned)
    signal.setitimer(signal.ITIMER_REAL, 0.2, 0.2)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    signal.setitimer(signal.ITIMER_REAL, 0)
    shutil.rmtree(scratch, ignore_errors=True)
    if status not in (0, EXPLAINED):
        explain(status, known.log)
    os._exit(1 if status else 0)


if __name__ == "__main__":
    main()
