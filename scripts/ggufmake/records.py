"""What each step made, and from what. These records, in models/records, alone decide what is stale and what is ours."""

import enum
import json
import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from ggufmake import digests, files, paths
from ggufmake.errors import UserError

FORMAT = 1
SAMPLE_BYTES = 8
MANIFEST_START = b'{\n "format"'
WAITING_RECORD = ".record.json"


class State(enum.Enum):
    WHOLE = "is whole"
    MISSING = "is missing"
    CUT_SHORT = "is cut short"
    EDITED = "has changed since it was made"
    FOREIGN = "was not made by ggufmake"

    @property
    def is_the_users(self) -> bool:
        return self in (State.EDITED, State.FOREIGN)


def _samples(path: Path, size: int) -> list[str]:
    """A few bytes from all through a file of this size, and more of them near its start."""
    places = {size * step // 32 for step in range(32)} | {4**power for power in range(20) if 4**power < size}
    with path.open("rb") as file:
        return [os.pread(file.fileno(), SAMPLE_BYTES, place).hex() for place in sorted(places)]


def _meaning(path: Path) -> str | None:
    """Of some files, later steps depend on only a part: not on where a source lies, or on who encoded a tensor."""
    if path.name.endswith("revision.json"):
        return str(files.read_json(path)["commit"])
    if path.name.endswith("snapshot.json"):
        return files.digest(files.read_json(path)["sha256"])
    with path.open("rb") as file:
        is_manifest = file.read(len(MANIFEST_START)) == MANIFEST_START and path.suffix == ".json"
    return files.digest(files.read_json(path) | {"work": None}) if is_manifest else None


@dataclass(frozen=True)
class Made:
    """A file as we left it. Later steps compare its `content`, which is its SHA-256 unless only a part matters."""

    size: int
    sha256: str
    content: str
    samples: str

    @classmethod
    def of(cls, path: Path) -> Self:
        size, sha256 = path.stat().st_size, digests.of(path)
        return cls(size, sha256, _meaning(path) or sha256, " ".join(_samples(path, size)))

    def state(self, path: Path) -> State:
        if not path.exists():
            return State.MISSING
        if not path.is_file():
            return State.FOREIGN
        if (size := path.stat().st_size) == self.size:
            return State.WHOLE if digests.of(path) == self.sha256 else State.EDITED
        # What is left of our file holds nothing of the user's, but a shorter file in its place does.
        pairs = zip(self.samples.split(), _samples(path, self.size), strict=False)
        is_start = size < self.size and all(ours.startswith(found) for ours, found in pairs)
        return State.CUT_SHORT if is_start else State.EDITED


@dataclass(frozen=True)
class Watched:
    """A file or folder of the user's: where it lay, and the digest of each file of it that counts."""

    path: str
    files: dict[str, str]


@dataclass(frozen=True)
class Basis:
    """All that decides a step's result."""

    revision: int
    settings: dict[str, Any]
    inputs: dict[str, str]
    watched: dict[str, Watched]


@dataclass(frozen=True)
class Record:
    """With no `basis`, it says only that the outputs are ours. `origins` are the inputs that a manifest quotes."""

    rule: str
    model: str | None
    outputs: dict[str, Made]
    basis: Basis | None
    origins: dict[str, str] = field(default_factory=dict)
    adopted: bool = False

    @property
    def name(self) -> str:
        """Its first output."""
        return next(iter(self.outputs))

    def state(self, path: str) -> State:
        return state(self.outputs.get(path), Path(path))


def state(made: Made | None, path: Path) -> State:
    return made.state(path) if made else State.FOREIGN if path.exists() else State.MISSING


def refusal(found: Iterable[tuple[str | Path, State]]) -> UserError:
    return UserError(
        "\n".join(f"{path} {condition.value}." for path, condition in found),
        "ggufmake changes only files that it made and nobody has edited. Move yours elsewhere, or delete it.",
    )


def place_of(output: str | Path, kind: str = "record") -> Path:
    return paths.RECORDS / f"{Path(output).relative_to(paths.ROOT)}.{kind}"


def read(path: Path) -> Record | None:
    """A damaged record is as good as none."""
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        content = json.loads(path.read_bytes())
        if (found := content.pop("format")) != FORMAT:
            raise UserError(f"{path} has format {found}, and this ggufmake reads {FORMAT}.", "Upgrade ggufmake.")
        outputs = {name: Made(**made) for name, made in content["outputs"].items()}
        if basis := content["basis"]:
            basis = Basis(**basis | {"watched": {name: Watched(**seen) for name, seen in basis["watched"].items()}})
        return Record(**content | {"outputs": outputs, "basis": basis})
    return None


def load(first_output: str | Path) -> Record | None:
    return read(place_of(first_output))


def save(record: Record, path: Path | None = None) -> None:
    files.write_json(path or place_of(record.name), {"format": FORMAT, **asdict(record)})


def commit(record: Record, folder: Path) -> None:
    """Gives the checked files in `folder` their final names. If a kill interrupts that, the next run finishes it."""
    for path in folder.iterdir():
        files.flush(path)
    save(record, folder / WAITING_RECORD)
    waiting = paths.CHECKED / files.digest(record.name)
    shutil.rmtree(waiting, ignore_errors=True)
    waiting.parent.mkdir(parents=True, exist_ok=True)
    _finish(record, folder.rename(waiting))


def _finish(new: Record, waiting: Path) -> None:
    old = earlier.outputs if (earlier := load(new.name)) else {}
    arriving = [Path(path) for path in new.outputs if (waiting / Path(path).name).exists()]
    # A file that already has the right bytes stays as it is, with its date and its links.
    changing = [path for path in arriving if new.outputs[str(path)].state(path) is not State.WHOLE]
    found = [(path, state(old.get(str(path)), path)) for path in changing]
    if in_the_way := [(path, condition) for path, condition in found if condition.is_the_users]:
        raise refusal(in_the_way)
    for path in changing:
        files.move(waiting / path.name, path)
    for name in old.keys() - new.outputs.keys():
        if old[name].state(Path(name)) is State.WHOLE:
            os.unlink(name)
    save(new)
    shutil.rmtree(waiting)
    for path in arriving:
        digests.remember(path, new.outputs[str(path)].sha256)


def finish_interrupted() -> None:
    for waiting in paths.CHECKED.glob("*"):
        if record := read(waiting / WAITING_RECORD):
            with suppress(UserError):  # it goes on waiting until the user's file has moved
                _finish(record, waiting)
        else:
            files.remove(waiting)
