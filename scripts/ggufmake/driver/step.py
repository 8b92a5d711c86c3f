"""One job as its rule declares it, in a form that needs no Snakemake."""

import json
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from ggufmake import digests, files, paths, records
from ggufmake.errors import UserError
from ggufmake.records import Basis, Made, Record, Watched
from ggufmake.revisions import REVISIONS
from ggufmake.source import selection

# The inputs under these names are quoted in a manifest: where the model came from, and how it was checked.
ORIGINS = ("snapshot", "adapter", "origin")


@dataclass(frozen=True)
class Param:
    """A rule's param whose `argument` on the command line is not what decides the result.

    That is its `value`, if it has one, and the content of the user's file or folder that it `watches`.
    """

    argument: str
    value: Any = None
    watches: str | None = None

    def __str__(self) -> str:
        return self.argument


@dataclass(frozen=True, eq=False)
class Step:
    """The content of `inputs` decides the result. `means` are only needed: the rule marks them ancient()."""

    rule: str
    wildcards: dict[str, str]
    outputs: list[str]
    inputs: list[str] = field(default_factory=list)
    means: list[str] = field(default_factory=list)
    origins: dict[str, str] = field(default_factory=dict)
    arguments: dict[str, str] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    watched: dict[str, str] = field(default_factory=dict)
    log: str = ""

    @property
    def model(self) -> str | None:
        return self.wildcards.get("model")

    @property
    def title(self) -> str:
        return " ".join([self.rule, *self.wildcards.values()])

    @property
    def manifest(self) -> Path | None:
        gguf = Path(self.outputs[0])
        return paths.manifest_of(gguf) if gguf.parent == paths.GGUF else None

    def watched_now(self) -> dict[str, Watched]:
        return {name: Watched(path, self._digests(Path(path))) for name, path in self.watched.items()}

    def _digests(self, path: Path) -> dict[str, str]:
        if not path.is_dir():
            parts = [part for part in paths.parts_of(path) if part.is_file()]
            return {"" if part == path else part.name: digests.of(part) for part in parts}
        names = selection.read_from(path, is_adapter=self.rule == "download_adapter")
        with ThreadPoolExecutor() as pool:
            return dict(zip(names, pool.map(digests.of, (path / name for name in names)), strict=True))

    def files_read(self) -> Iterator[Path]:
        """Its inputs, the user's files that it watches, and the files that a snapshot among its inputs lists."""
        for path in map(Path, (*self.inputs, *self.means, *self.watched.values())):
            if path.is_dir():
                yield from (path / name for name in selection.candidates(path))
                continue
            yield path
            if path.name.endswith("snapshot.json"):
                snapshot = files.read_json(path)
                yield from (Path(snapshot["folder"], name) for name in snapshot["sha256"])

    def basis(self, content: Callable[[str], str] = lambda path: Made.of(Path(path)).content) -> Basis:
        inputs = {path: content(path) for path in self.inputs}
        return Basis(REVISIONS[self.rule], self.settings, inputs, self.watched_now())

    def origins_now(self) -> dict[str, str]:
        return {path: digests.of(Path(path)) for path in self.origins.values()}

    def record_of(self, staged: Path) -> Record:
        """Whatever the step has left in `staged` is an output, and goes beside the first that the rule declares."""
        folder = Path(self.outputs[0]).parent
        further = sorted({str(folder / path.name) for path in staged.iterdir()} - {*self.outputs})
        outputs = {name: Made.of(staged / Path(name).name) for name in (*self.outputs, *further)}
        return Record(self.rule, self.model, outputs, self.basis(), self.origins_now())

    def commit(self, record: Record, staged: Path) -> None:
        records.commit(record, staged)
        self._failure_note.unlink(missing_ok=True)

    @property
    def _failure_note(self) -> Path:
        return records.place_of(self.outputs[0], "failure")

    def note_failure(self, cause: str) -> None:
        with suppress(OSError, UserError):  # the disk may be full, or an input gone
            files.write_json(self._failure_note, {"basis": files.digest(asdict(self.basis())), "cause": cause})

    def failure(self, content: Callable[[str], str]) -> str | None:
        """Why its last attempt failed, unless something that decides it has changed since."""
        with suppress(OSError, UserError, KeyError):
            note = files.read_json(self._failure_note)
            return str(note["cause"]) if note["basis"] == files.digest(asdict(self.basis(content))) else None
        return None

    @staticmethod
    def _ticket(log: str) -> Path:
        return paths.TICKETS / files.digest(str(Path(log)))  # a prefix may be spelt ./out

    @classmethod
    def channel(cls, log: str | Path) -> Path:
        """The file through which a job speaks to the run's display. It exists only if there is one."""
        return cls._ticket(str(log)).with_suffix(".messages")

    def hand_to_job(self, is_displayed: bool) -> None:
        paths.TICKETS.mkdir(parents=True, exist_ok=True)
        if is_displayed:
            self.channel(self.log).touch()
        self._ticket(self.log).write_text(json.dumps(asdict(self)))

    @classmethod
    def of_job(cls, log: Path) -> Self:
        return cls(**files.read_json(cls._ticket(str(log))))
