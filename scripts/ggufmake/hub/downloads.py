"""Which files in models/hf we downloaded, so that nothing else there is ever replaced or deleted."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ggufmake import digests, files, paths, records
from ggufmake.errors import UserError
from ggufmake.records import Made, Record


def earlier(folder: Path) -> dict[str, Made]:
    record = records.read(records.place_of(folder, "downloads"))
    return record.outputs if record else {}


def note(folder: Path, verified: dict[str, str]) -> None:
    for name, digest in verified.items():
        digests.remember(folder / name, digest)
    made = earlier(folder) | {str(folder / name): Made.of(folder / name) for name in verified}
    records.save(Record("download", None, made, None), records.place_of(folder, "downloads"))


def folders() -> Iterator[Path]:
    """Each is named after its commit."""
    for digits in (40, 64):
        yield from paths.HUB.glob("*/" + "[0-9a-f]" * digits + "/")


def is_untouched(path: Path) -> bool:
    """A snapshot tells of a download that has no record, and the Hub library's note of one that was not finished."""
    known = {made.sha256 for name, made in earlier(path.parent).items() if name == str(path)}
    for snapshot in paths.HUB.glob("*snapshot.json"):
        with suppress(UserError, KeyError, TypeError):
            content = files.read_json(snapshot)
            known |= {content["sha256"][path.name]} if content["commit"] == path.parent.name else set()
    with suppress(OSError):
        known |= {*(path.parent / ".cache/huggingface/download" / f"{path.name}.metadata").read_text().split()}
    return bool(known) and digests.of(path) in known
