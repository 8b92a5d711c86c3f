"""The record that lies beside each GGUF: what it was made from, with what, and how it was checked."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ggufmake
from ggufmake import digests, files, paths
from ggufmake.errors import UserError
from ggufmake.revisions import EDITIONS, REVISIONS

FORMAT = 1
PACKAGES = ("transformers", "tokenizers", "torch", "numpy")
INHERITED = ("model", "source", "adapter", "llama_cpp", "packages", "settings")


def versions() -> dict[str, str]:
    from importlib.metadata import version

    return {"ggufmake": ggufmake.__version__} | {package: version(package) for package in PACKAGES}


def made_by(rule: str, origin: dict[str, Any] | None = None) -> dict[str, Any]:
    """The revision and edition of this rule, after those in the manifest of the file that it read."""
    tables = {"revisions": REVISIONS, "editions": EDITIONS}
    return {key: (origin or {}).get(key, {}) | {rule: table[rule]} for key, table in tables.items()}


def inherited(origin: dict[str, Any]) -> dict[str, Any]:
    """What a file's manifest repeats from that of the unquantized file."""
    return {key: origin[key] for key in INHERITED if key in origin}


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
    digests.remember(target, sha256)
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
    content = load(paths.manifest_of(gguf))
    if digests.of(gguf) != content["sha256"]:
        raise UserError(f"{gguf} has changed since it was checked.", "Move it away, and run the command again.")
    return content
