"""Shows a run: a live line for each step that is running, and one line for each that has ended."""

import json
import math
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

lazy from rich.console import Console
lazy from rich.live import Live
lazy from rich.progress_bar import ProgressBar
lazy from rich.table import Column, Table
lazy from rich.text import Text

from ggufmake import console

TICK = 0.1
# With no terminal, a run says how far it is after this many seconds, and again each time they have tripled.
FIRST_REPORT = 60
OVERDUE = 2
BAR_WIDTH = 12
COLOURS = {"done": "green", "failed": "red", "stopped": "yellow"}


@dataclass
class Running:
    """`channel` is the file in which the job writes its messages, of which `read` bytes are shown."""

    title: str
    channel: Path | None
    read: int = 0
    share: float | None = None
    due: float = 0
    has_spoken: bool = False
    started: float = field(default_factory=time.monotonic)

    @property
    def age(self) -> float:
        return time.monotonic() - self.started

    @property
    def time(self) -> str:
        if self.share is None:
            return console.duration(int(self.age))
        return f"{console.duration(max(1, math.ceil(self.due - time.monotonic())))} left"

    def catch_up(self) -> list[str]:
        """Returns what the job has said since the last call."""
        text, said = b"", []
        with suppress(OSError), open(self.channel or "", "rb") as file:
            file.seek(self.read)
            text = file.read()
        text = text[: text.rfind(b"\n") + 1]
        self.read += len(text)
        for line in text.splitlines():
            with suppress(ValueError):  # a full disk can cut one short
                if "say" in (message := json.loads(line)):
                    said.append(message["say"])
                else:
                    self.share, self.due = message["share"], time.monotonic() + (message["left"] or 0)
        if time.monotonic() > self.due + OVERDUE:  # it has gone on to work that it does not count
            self.share = None
        self.has_spoken |= bool(said)
        return said


class _Terminal:
    """The live lines, which rich keeps below whatever else is printed."""

    def __init__(self, has_colour: bool) -> None:
        self._console = Console(file=console.terminal(), no_color=None if has_colour else True, highlight=False)
        self._live = Live(console=self._console, auto_refresh=False, transient=True, redirect_stdout=False)
        self._live.start()

    def draw(self, steps: list[Running]) -> None:
        columns = [Column(width=7), Column(ratio=1, no_wrap=True), Column(width=BAR_WIDTH)]
        columns += [Column(width=4, justify="right"), Column(width=11, justify="right", no_wrap=True)]
        table = Table.grid(*columns, padding=(0, 1, 0, 0), expand=True)
        table.width = min(self._console.width - 3, 100)  # the echo of Ctrl-C must not start a new line
        for step in steps:
            bar = ProgressBar(
                1, step.share or 0, BAR_WIDTH, step.share is None, complete_style="cyan", pulse_style="cyan"
            )
            share = "" if step.share is None else f"{step.share:.0%}"
            table.add_row(Text("running", "cyan"), Text(console.inert(step.title)), bar, share, Text(step.time, "dim"))
        self._live.update(table, refresh=True)

    def ended(self, outcome: str, title: str, detail: str) -> None:
        line = Text.assemble((f"{outcome:8}", COLOURS[outcome]), console.inert(title), (f" ({detail})", "dim"))
        self._console.print(line, soft_wrap=True)

    def close(self) -> None:
        self._live.stop()


class Display:
    def __init__(self, has_colour: bool) -> None:
        self._has_colour = has_colour
        self._started, self._next_report = time.monotonic(), FIRST_REPORT
        self._running: dict[Any, Running] = {}
        self._read: dict[Path | None, int] = {}
        self._terminal: _Terminal | None = None
        self._lock, self._closed = threading.RLock(), threading.Event()
        self._ticker = threading.Thread(target=self._tick, daemon=True)

    def start(self, key: Any, title: str, channel: Path | None) -> None:
        with self._lock:
            if not self._ticker.is_alive():
                self._terminal = _Terminal(self._has_colour) if console.is_interactive() else None
                self._ticker.start()
            # A job that is tried again writes on in the same file.
            self._running[key] = Running(title, channel, self._read.get(channel, 0))

    def end(self, key: Any) -> Running | None:
        """Takes a step's live line away, once all that it has said is shown."""
        with self._lock:
            self._follow()
            if step := self._running.pop(key, None):
                self._read[step.channel] = step.read
                self._follow()
            return step

    def note(self, outcome: str, title: str, detail: str) -> None:
        with self._lock:
            if self._terminal:
                self._terminal.ended(outcome, title, console.inert(detail))
            else:
                console.say(f"{outcome:8}{title} ({detail})")

    def close(self) -> None:
        if self._ticker.is_alive():
            self._closed.set()
            self._ticker.join()
            self._follow()
            if self._terminal:
                self._terminal.close()

    def _tick(self) -> None:
        while not self._closed.wait(TICK):
            with self._lock:
                self._follow()

    def _follow(self) -> None:
        for step in self._running.values():
            for text in step.catch_up():
                console.say(text)
            if not self._terminal and time.monotonic() - self._started > self._next_report:
                self._next_report *= 3
                share = "" if step.share is None else f"{step.share:.0%}, "
                console.say(f"running {step.title} ({share}{step.time})")
        if self._terminal:
            self._terminal.draw(list(self._running.values()))
