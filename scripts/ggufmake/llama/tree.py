"""A llama.cpp source tree, known by its content. Jobs use a copy in the cache, which no edit can reach."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ggufmake import files, paths
from ggufmake.errors import UserError
from ggufmake.llama import pin

ANOTHER_TREE = (
    "Name a llama.cpp that has it as `llama_cpp.source` in the config: a folder, or {git: URL, revision: REF}."
)
LANDMARKS = ("CMakeLists.txt", "include/llama.h", "convert_hf_to_gguf.py")
# Only these count towards a tree's identity, so that notes, logs and results lying in it make nothing stale.
CODE_ENDINGS = (
    ".c", ".cc", ".cpp", ".cxx", ".h", ".hpp", ".inc", ".inl", ".def", ".s", ".S", ".m", ".mm", ".metal", ".cu", ".cuh",
    ".hip", ".cl", ".comp", ".glsl", ".wgsl", ".tmpl", ".in", ".cmake", "CMakeLists.txt", ".py", ".jinja",
)  # fmt: skip
CONVERTER_PATHS = ("conversion/", "convert_", "gguf-py/", "models/")
# People keep builds, environments and models in their checkouts. A folder that holds one of these is such a thing.
FOREIGN_MARKERS = {"CMakeCache.txt", "pyvenv.cfg", "conda-meta", "config.json"}
SKIPPED_FOLDERS = {"__pycache__", "node_modules", "docs"}
WEIGHT_ENDINGS = (".gguf", ".safetensors", ".bin", ".pt", ".pth")
LARGEST_COPIED_FILE = 20 * 10**6


@dataclass(frozen=True)
class Tree:
    """`source` and `commit` say where it came from. `compiled_sha256` leaves out the converter: it is Python."""

    source: str
    commit: str | None
    sha256: str
    compiled_sha256: str

    @property
    def is_pinned(self) -> bool:
        return self.sha256 == pin.SHA256

    @property
    def title(self) -> str:
        return f"llama.cpp {pin.COMMIT}" if self.is_pinned else f"the llama.cpp in {self.source}"

    @property
    def is_cached(self) -> bool:
        return _place(self.sha256).is_dir()

    @property
    def folder(self) -> Path:
        if self.is_pinned:
            return pin.package() / "vendor" / "llama.cpp"
        if not self.is_cached:
            raise UserError(f"The cache has lost its copy of {self.source}.", "Run the command again.")
        return _place(self.sha256)

    def read(self, name: str) -> str:
        if not (self.folder / name).is_file():
            raise self.unfamiliar(f"it has no {name}")
        return (self.folder / name).read_text(encoding="utf-8", errors="replace")

    def unfamiliar(self, how: str) -> UserError:
        return UserError(
            f"ggufmake cannot use {self.title}: {how}.",
            "Set `llama_cpp.source` to a version nearer to the pinned one, or upgrade ggufmake.",
        )


PINNED = Tree(pin.REQUIREMENT, pin.COMMIT, pin.SHA256, pin.COMPILED_SHA256)


def _place(sha256: str) -> Path:
    return paths.cache() / f"source-{sha256[:12]}"


def _names(root: Path) -> Iterator[str]:
    """The files that a build or the converter may read."""
    for folder, folders, names in os.walk(root):
        inner = Path(folder).relative_to(root)
        if inner.parts and not FOREIGN_MARKERS.isdisjoint([*folders, *names]):
            folders.clear()
        elif inner.parts == ("models",):
            folders[:] = {"templates"} & {*folders}
        else:
            folders[:] = [name for name in folders if name not in SKIPPED_FOLDERS and not name.startswith(".")]
            prefix = "".join(f"{part}/" for part in inner.parts)
            yield from (prefix + name for name in names if not name.startswith("."))


def identify(root: Path, source: str, commit: str | None) -> Tree:
    whole, compiled = hashlib.sha256(), hashlib.sha256()
    for name in sorted(name for name in _names(root) if name.endswith(CODE_ENDINGS)):
        if (root / name).is_file():
            line = os.fsencode(f"{hashlib.sha256((root / name).read_bytes()).hexdigest()}  {name}\n")
            whole.update(line)
            if not name.startswith(CONVERTER_PATHS):
                compiled.update(line)
    return Tree(source, commit, whole.hexdigest(), compiled.hexdigest())


def take(root: Path, source: str, commit: str | None) -> Tree:
    """Copies the tree at `root` into the cache, unless that has it already."""
    if missing := [name for name in LANDMARKS if not (root / name).is_file()]:
        raise UserError(
            f"{source} is not a llama.cpp source tree: it has no {missing[0]}.",
            "Set `llama_cpp.source` to the top folder of a llama.cpp checkout, or to {git: URL, revision: REF}.",
        )
    if (tree := identify(root, source, commit)).is_cached:
        return tree
    with files.locked(paths.cache() / "copying.lock"), tempfile.TemporaryDirectory(dir=paths.cache()) as scratch:
        copy = Path(scratch, "tree")
        for name in (name for name in _names(root) if not name.endswith(WEIGHT_ENDINGS)):
            if (root / name).is_file() and (
                name.endswith(CODE_ENDINGS) or (root / name).stat().st_size <= LARGEST_COPIED_FILE
            ):
                (copy / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(root / name, copy / name)
        if not (tree := identify(copy, source, commit)).is_cached:  # the original may have changed meanwhile
            copy.rename(_place(tree.sha256))
    return tree
