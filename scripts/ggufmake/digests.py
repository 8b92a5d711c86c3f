"""The SHA-256 of a file's content. A large file's is noted down, so that it is hashed again only once it is touched."""

import os
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ggufmake import files, paths

ALWAYS_HASHED = 1 << 20
SECOND = 10**9


class Stamp(NamedTuple):
    """No program can set the change time, so every write gives a new stamp, even one that keeps size and date."""

    inode: int
    size: int
    modified: int
    changed: int

    @classmethod
    def of(cls, path: Path) -> Stamp:
        stat = path.stat()
        return cls(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


def _note(stamp: Stamp) -> Path:
    """Named for the inode, so that it serves every link to the file."""
    return paths.DIGESTS / f"{stamp.inode}-{stamp.size}"


def _write_note(stamp: Stamp, digest: str) -> None:
    if stamp.size > ALWAYS_HASHED:
        with suppress(OSError):  # outside a work folder, or in one that is read-only
            paths.DIGESTS.mkdir(exist_ok=True)
            _note(stamp).write_text(f"{stamp.modified} {stamp.changed} {digest}\n")


def known(path: Path) -> str | None:
    """The digest, if it can be had at once."""
    stamp = Stamp.of(path)
    if stamp.size <= ALWAYS_HASHED:
        return files.sha256(path)
    with suppress(OSError, ValueError):
        modified, changed, digest = _note(stamp).read_text().split()
        if (int(modified), int(changed), len(digest)) == (stamp.modified, stamp.changed, 64):
            return digest
    return None


def of(path: Path) -> str:
    if digest := known(path):
        return digest
    started, stamp = time.time_ns(), Stamp.of(path)
    digest = files.sha256(path)
    # A second write within one tick of the file system's clock would leave the same stamp.
    tick = SECOND // 50 if stamp.changed % SECOND else 2 * SECOND
    if Stamp.of(path) == stamp and stamp.changed < started - tick:
        _write_note(stamp, digest)
    return digest


def remember(path: Path, digest: str) -> None:
    """For a file that we have just written, renamed or linked."""
    _write_note(Stamp.of(path), digest)


def link(original: Path, target: Path) -> None:
    """A second name for a file or, where the disk has no hard links, a copy. Neither needs hashing again."""
    digest = known(original)
    try:
        os.link(original.resolve(), target)
    except OSError:
        shutil.copyfile(original, target)
    if digest:
        remember(target, digest)
