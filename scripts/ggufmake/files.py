"""Durable writes, digests and locks."""

import fcntl
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ggufmake import console
from ggufmake.errors import UserError

# What a kill can leave of a file that was being written.
PARTIAL = f".{'[0-9a-f]' * 32}.partial"


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text ({error.reason}).", "Save it as UTF-8.") from None


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise UserError(f"{path} is not valid JSON: {error}.", "Repair the file, or fetch it again.") from None


def flush(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a name to write under. The file takes its own only if all goes well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield partial
        flush(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    """The file appears whole or not at all."""
    with replacing(path) as partial:
        partial.write_bytes(content)


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=1, ensure_ascii=False) + "\n")


def move(origin: Path, target: Path) -> None:
    """The target appears whole or not at all, even where its folder is a link to another disk."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if origin.stat().st_dev == target.parent.stat().st_dev:
        origin.replace(target)
    else:
        with replacing(target) as partial:
            shutil.copyfile(origin, partial)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest(*values: object) -> str:
    """A short, stable name for some JSON values."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


def disk_used(root: Path, seen: set[tuple[int, int]], sole_links: bool = False) -> int:
    """The bytes of the files not yet in `seen`. With `sole_links`, only those that deleting them would free."""
    total = 0
    for stat in (path.lstat() for path in (root, *root.rglob("*")) if path.is_file()):
        if (stat.st_dev, stat.st_ino) not in seen and not (sole_links and stat.st_nlink > 1):
            seen.add((stat.st_dev, stat.st_ino))
            total += stat.st_size
    return total


def lock(path: Path, waiting: str = "", shared: bool = False) -> int:
    """Takes a lock that the kernel drops when its holders die, so that no crash leaves it stale."""
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    kind = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        if waiting:
            console.say(waiting)
        fcntl.flock(descriptor, kind)
    return descriptor


@contextmanager
def locked(path: Path, waiting: str = "") -> Iterator[int]:
    descriptor = lock(path, waiting)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
