"""The record of a model's files, which the download writes and the later stages read."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from ggufmake import digests, files
from ggufmake.errors import UserError
from ggufmake.manifest import Provenance
from ggufmake.source.selection import PROCESSOR_FILES

WAIT_FOR_WRITER = "Once nothing writes to it any more, run the command again."


def read_object(path: Path) -> dict[str, Any]:
    content = files.read_json(path)
    if not isinstance(content, dict):
        raise UserError(f"{path} does not hold a JSON object.", "Repair the file, or fetch it again.")
    return content


@dataclass(frozen=True)
class Snapshot:
    source: str
    commit: str | None
    folder: str
    weights: list[str]
    sha256: dict[str, str]

    @classmethod
    def read(cls, record: Path) -> Self:
        return cls(**files.read_json(record))

    @classmethod
    def load(cls, record: Path) -> Self:
        """One whose files are all still as it lists them."""
        snapshot = cls.read(record)
        for name, digest in snapshot.sha256.items():
            if not snapshot.path(name).is_file() or digests.of(snapshot.path(name)) != digest:
                raise UserError(f"{snapshot.path(name)} has changed or gone during this run.", WAIT_FOR_WRITER)
        return snapshot

    def save(self, record: Path) -> None:
        files.write_json(record, asdict(self))

    def has(self, name: str) -> bool:
        return name in self.sha256

    @property
    def has_projector(self) -> bool:
        return any(map(self.has, PROCESSOR_FILES))

    def path(self, name: str) -> Path:
        return Path(self.folder) / name

    def json(self, name: str) -> dict[str, Any]:
        """A JSON file's content, which is empty if the source has no such file."""
        return read_object(self.path(name)) if self.has(name) else {}

    def text_config(self) -> dict[str, Any]:
        """config.json, with a multimodal model's text settings at the top."""
        config = self.json("config.json")
        return config | {key: value for key, value in (config.get("text_config") or {}).items() if value is not None}

    def provenance(self) -> Provenance:
        return {"source": self.source, "commit": self.commit, "files": self.sha256}
