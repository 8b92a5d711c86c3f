"""A publish folder's list of files, in the format of `sha256sum`."""

from collections.abc import Mapping
from pathlib import Path

from ggufmake import files
from ggufmake.errors import UserError

NAME = "SHA256SUMS"


def write(folder: Path, known: Mapping[str, str]) -> None:
    """Lists every file, and hashes those whose digest is not known yet."""
    names = sorted(path.name for path in folder.iterdir())
    lines = [f"{known.get(name) or files.sha256(folder / name)}  {name}\n" for name in names]
    files.write_text(folder / NAME, "".join(lines))


def parse(text: str) -> dict[str, str]:
    """Each file's digest by its name."""
    return {line[66:]: line[:64] for line in text.split("\n") if line[64:66] == "  "}


def verified(folder: Path) -> dict[str, str]:
    """The digests of the listed files and of the list itself, once each file is found to match."""
    digests = parse(files.read_text(folder / NAME))
    for name, digest in digests.items():
        if Path(name).name != name or not (folder / name).is_file() or files.sha256(folder / name) != digest:
            raise UserError(
                f"{folder / name} is missing, or has changed since it was checked.",
                f"Delete {folder} and run the command again. A .gguf there is the one in models/gguf: delete that too.",
            )
    return digests | {NAME: files.sha256(folder / NAME)}
