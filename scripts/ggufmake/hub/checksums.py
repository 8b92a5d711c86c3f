"""A publish folder's list of files, in the format of `sha256sum`."""

from collections.abc import Iterable
from pathlib import Path

from ggufmake import digests, files
from ggufmake.errors import UserError

NAME = "SHA256SUMS"


def write(listing: Path, listed: Iterable[Path]) -> None:
    lines = [f"{digests.of(path)}  {path.name}\n" for path in sorted(listed, key=lambda path: path.name)]
    files.write_text(listing, "".join(lines))


def parse(text: str) -> dict[str, str]:
    """Each file's digest by its name."""
    return {line[66:]: line[:64] for line in text.split("\n") if line[64:66] == "  "}


def verified(folder: Path) -> dict[str, str]:
    """The digests of the listed files and of the list itself, once each file is found to match."""
    listed = parse(files.read_text(folder / NAME))
    for name, digest in listed.items():
        if Path(name).name != name or not (folder / name).is_file() or files.sha256(folder / name) != digest:
            raise UserError(
                f"{folder / name} is missing, or has changed since it was checked.",
                "Delete it and run the command again. A .gguf there is the one in models/gguf: delete that too.",
            )
    return listed | {NAME: files.sha256(folder / NAME)}
