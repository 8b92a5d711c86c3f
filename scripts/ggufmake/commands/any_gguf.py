"""What the commands share that take anyone's GGUF, in any folder."""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import chdir, contextmanager
from dataclasses import replace
from pathlib import Path

import psutil

from ggufmake import config, console, paths
from ggufmake.driver import configuring
from ggufmake.errors import UserError
from ggufmake.llama import gguf_metadata
from ggufmake.llama.build import Build
from ggufmake.llama.whole_gguf import WholeGguf


def work_folder(file: Path) -> Path | None:
    """The folder in which this absolute path is a target."""
    return file.parents[len(paths.GGUF.parts)] if file.parent.match(str(paths.GGUF)) else None


def build_for(file: Path, config_files: Sequence[Path], cores: int | None) -> Build:
    """Outside a work folder, a config.yaml is some other program's."""
    folder, named = work_folder(Path(os.path.abspath(file))) or Path.cwd(), [path.absolute() for path in config_files]
    own = [folder / "config.yaml"] if (folder / "config.yaml").exists() and (folder / paths.WORK).exists() else []
    with chdir(folder):  # where the config's relative paths start
        settings = configuring.load(named or own or [config.SHIPPED])
    return replace(settings.build, threads=cores or os.cpu_count() or 1)


def opened(file: Path, build: Build) -> WholeGguf:
    if not (build.folder / "library.done").exists():  # a wrong file must not wait for the compiler
        gguf_metadata.read(file)
    return WholeGguf(file, build)


@contextmanager
def quietly() -> Iterator[None]:
    """The compiler, the converter and llama.cpp all print. Only our progress is shown."""
    streams = [os.dup(1), os.dup(2)]
    with open(os.devnull, "w") as nowhere:
        console.divert_to(nowhere.fileno())
    try:
        yield
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        for number, stream in enumerate(streams, 1):
            os.dup2(stream, number)


@contextmanager
def scratch(size: float = 0) -> Iterator[Path]:
    """In the cache, because /tmp is often memory. What a killed run left there is removed."""
    root, host = paths.cache() / "scratch", os.uname().nodename
    root.mkdir(parents=True, exist_ok=True)
    for earlier in root.glob(f"{host}@*@*"):
        if not psutil.pid_exists(int(earlier.name.split("@")[1])):
            shutil.rmtree(earlier, ignore_errors=True)
    require_space(root, size, "Free some space, or set GGUFMAKE_CACHE to a folder on a larger disk.")
    with tempfile.TemporaryDirectory(prefix=f"{host}@{os.getpid()}@", dir=root) as folder:
        yield Path(folder)


def require_space(folder: Path, size: float, remedy: str) -> None:
    if size > (free := shutil.disk_usage(folder).free):
        raise UserError(
            f"This needs {console.size(size)} in {folder}, and the disk has {console.size(free)} free.", remedy
        )
