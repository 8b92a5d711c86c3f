"""The record that lies beside each GGUF: what it was made from, with what, and how it was checked."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ggufmake
from ggufmake import files, paths
from ggufmake.errors import UserError

FORMAT = 1


def versions(*packages: str) -> dict[str, str]:
    from importlib.metadata import version

    return {"ggufmake": ggufmake.__version__} | {package: version(package) for package in packages}


@contextmanager
def sealing(file: Path) -> Iterator[Future[str]]:
    """Hashes the file and flushes it to the disk while the caller checks it."""
    with ThreadPoolExecutor() as pool:
        flushed = pool.submit(files.flush, file)
        yield pool.submit(files.sha256, file)
        flushed.result()


def hand_over(file: Path, sha256: str, target: Path, content: dict[str, Any]) -> None:
    """Moves a checked file out of scratch space, and writes its manifest."""
    head = {"format": FORMAT, "file": target.name, "size": file.stat().st_size, "sha256": sha256}
    file.replace(target)
    files.write_json(paths.manifest_of(target), head | content)


def load(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise UserError(
            f"The manifest {path} does not exist.", "ggufmake writes one beside each GGUF: keep the two together."
        )
    content = files.read_json(path)
    if not isinstance(content, dict) or not {"format", "file", "size", "sha256", "model"} <= content.keys():
        raise UserError(f"{path} is not a manifest of ggufmake's.", "Give the .json that lies beside the GGUF.")
    if content["format"] != FORMAT:
        raise UserError(
            f"{path} has format {content['format']}, and this ggufmake reads {FORMAT}.", "Upgrade ggufmake."
        )
    return content


def read(gguf: Path) -> dict[str, Any]:
    """The manifest of a file that must still be the one that it describes."""
    path = paths.manifest_of(gguf)
    content, stat = load(path), gguf.stat()
    touched = stat.st_mtime > path.stat().st_mtime + 1
    if stat.st_size != content["size"] or (touched and files.sha256(gguf) != content["sha256"]):
        raise UserError(f"{gguf} has changed since it was checked.", "Delete it and run the command again.")
    return content
