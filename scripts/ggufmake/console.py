"""What a person sees. In a job the standard streams go to its log, and only this module reaches the terminal."""

import json
import os
import sys
import time
import unicodedata
from typing import TextIO

_terminal: TextIO | None = None


def divert_to(log: int) -> None:
    global _terminal
    _terminal = os.fdopen(os.dup(2), "w", encoding="utf-8", errors="backslashreplace")
    os.dup2(log, 1)
    os.dup2(log, 2)


def terminal() -> TextIO:
    return _terminal or sys.stderr


def inert(text: str) -> str:
    """Spells out control characters, so that a model's text cannot steer a terminal."""
    return "".join(repr(c)[1:-1] if unicodedata.category(c) == "Cc" and c not in "\n\t" else c for c in text)


def silence(stream: TextIO) -> None:
    """Its reader has gone, as `head` does. That is no reason to stop the work."""
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


def say(text: str) -> None:
    try:
        print(inert(text), file=terminal(), flush=True)
    except BrokenPipeError:
        silence(terminal())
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


class Progress:
    """One line every few seconds: parallel jobs share the terminal, where redrawn bars would garble each other."""

    INTERVAL = 5.0

    def __init__(self, label: str, total: float) -> None:
        self.label, self.total, self.done = label, total, 0.0
        self._started = self._shown = time.monotonic()

    def add(self, amount: float = 1) -> None:
        self.done += amount
        now = time.monotonic()
        if now - self._shown >= self.INTERVAL and 0 < self.done < self.total:
            self._shown = now
            left = (now - self._started) * (self.total / self.done - 1)
            say(f"{self.label}: {self.done / self.total:.0%}, about {left:.0f} s left")
