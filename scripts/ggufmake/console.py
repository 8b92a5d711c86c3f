"""What a person sees. In a job the standard streams go to its log, and only this module reaches the terminal."""

import json
import math
import os
import shutil
import sys
import time
import unicodedata
from contextlib import suppress
from pathlib import Path
from typing import TextIO

ERASE_LINE = "\r\x1b[K"

_terminal: TextIO | None = None
_channel: int | None = None
_has_open_line = False


def divert_to(log: int) -> None:
    global _terminal
    _terminal = os.fdopen(os.dup(2), "w", encoding="utf-8", errors="backslashreplace")
    os.dup2(log, 1)
    os.dup2(log, 2)


def report_to(channel: Path) -> None:
    """From now on messages and progress go to the run's display, as lines of JSON in a file that it follows."""
    global _channel
    _channel = os.open(channel, os.O_WRONLY | os.O_APPEND)


def _send(**message: object) -> None:
    assert _channel
    with suppress(OSError):  # a full disk is for the work itself to report
        os.write(_channel, f"{json.dumps(message)}\n".encode())


def is_interactive() -> bool:
    return terminal().isatty() and os.environ.get("TERM") != "dumb"


def terminal() -> TextIO:
    return _terminal or sys.stderr


def inert(text: str) -> str:
    """Spells out control characters, so that a model's text cannot steer a terminal."""
    return "".join(repr(c)[1:-1] if unicodedata.category(c) == "Cc" and c not in "\n\t" else c for c in text)


def silence(stream: TextIO) -> None:
    """Its reader has gone, as `head` does. That is no reason to stop the work."""
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


def _show(text: str, stays: bool = True) -> None:
    """A line that does not stay is replaced by the next."""
    global _has_open_line
    try:
        print(ERASE_LINE * _has_open_line + inert(text), end="\n" * stays, file=terminal(), flush=True)
    except BrokenPipeError:
        silence(terminal())
    _has_open_line = not stays


def say(text: str) -> None:
    if _channel:
        _send(say=text)
    else:
        _show(text)
    if _terminal:
        print(text, file=sys.stderr, flush=True)


def print_json(value: object) -> None:
    """The whole of a command's standard output under --json."""
    print(json.dumps(value, indent=1, default=os.fspath), flush=True)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def shortened(text: str, most: int) -> str:
    """On one line, with a mark where it is cut."""
    line = " ".join(text.split())
    return line if len(line) <= most else f"{line[:most].rstrip()} […]"


def size(count: float) -> str:
    return f"{count / 1e9:.2f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"


def duration(seconds: float) -> str:
    """A whole number stays one."""
    if seconds < 100:
        return f"{seconds:.1f} s" if isinstance(seconds, float) and seconds < 9.95 else f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


class Progress:
    """How far some work has come. The run's display draws it. Outside one, it is a line of text."""

    QUICK, SLOW = 0.2, 5.0

    def __init__(self, label: str, total: float) -> None:
        self.label, self.total, self.done = label, total, 0.0
        self._started = self._shown = time.monotonic()
        # Jobs that no display follows share the terminal, where lines that are redrawn would garble each other.
        self._is_redrawn = not _channel and not _terminal and is_interactive()

    def add(self, amount: float = 1) -> None:
        self.done += amount
        now = time.monotonic()
        if self.done >= self.total:
            self._end()
        elif self.done and now - self._shown >= (self.QUICK if _channel or self._is_redrawn else self.SLOW):
            self._shown = now
            share, left = self.done / self.total, (now - self._started) * (self.total / self.done - 1)
            line = f"{self.label}: {share:.0%}, about {duration(math.ceil(left))} left"
            if _channel:
                _send(share=share, left=left)
            elif self._is_redrawn:
                _show(line[: shutil.get_terminal_size().columns - 1], stays=False)
            else:
                say(line)

    def _end(self) -> None:
        if self._shown > self._started:
            if _channel:
                _send(share=None, left=None)
            elif self._is_redrawn:
                _show("", stays=False)
