"""One llama.cpp with its options. Each part is compiled into the per-user cache when it is first asked for."""

import json
import sys
from dataclasses import asdict, dataclass
from functools import cache, cached_property
from pathlib import Path

from ggufmake import console, digests, files, paths
from ggufmake.errors import UserError
from ggufmake.llama import cmake, jinja_engine, toolchain
from ggufmake.llama.bindings import Bindings
from ggufmake.llama.tree import PINNED, Tree
from ggufmake.manifest import LlamaCppIdentity, OwnBuild
lazy from ggufmake.llama import headers

LIBRARY_SUFFIX = ".dylib" if sys.platform == "darwin" else ".so"
GGML_LIBRARY = f"libggml-base{LIBRARY_SUFFIX}"
PARTS = {
    "library": ["llama"],
    "template": [jinja_engine.PROGRAM],
    "quantize": ["llama-quantize"],
    "imatrix": ["llama-imatrix"],
    "bench": ["llama-bench"],
    "perplexity": ["llama-perplexity"],
    "split": ["llama-gguf-split"],
    "multimodal": ["mtmd"],
    "server": ["llama-server", "llama-cli"],
    "tests": ["test-quantize-fns", "test-quantize-perf"],
}
OPENBLAS = ["-DGGML_BLAS=ON", "-DGGML_BLAS_VENDOR=OpenBLAS"]
LEAN_FOLDER, PLAIN_FOLDER = "cmake", "plain"
# The headers of the parts that we call in our own process.
HEADERS = {"library": ("llama.h", "gguf.h"), "multimodal": ("mtmd.h", "mtmd-helper.h")}


@dataclass(frozen=True)
class Build:
    """`path` holds a llama-quantize of the user's own, which stands in for the tree's."""

    tree: Tree = PINNED
    openblas: bool = False
    cmake_options: tuple[str, ...] = ()
    path: str | None = None
    threads: int = 1

    @property
    def argument(self) -> str:
        """As a rule's `llama_cpp` param gives it to a job."""
        fields = {"openblas": self.openblas, "cmake_options": self.cmake_options}
        further = {"path": self.path, "tree": None if self.tree.is_pinned else asdict(self.tree)}
        return json.dumps(fields | {name: value for name, value in further.items() if value})

    @classmethod
    def parse(cls, argument: str) -> Build:
        fields = json.loads(argument)
        tree = Tree(**fields["tree"]) if "tree" in fields else PINNED
        return cls(tree, fields["openblas"], tuple(fields["cmake_options"]), fields.get("path"))

    @property
    def options(self) -> list[str]:
        return [*(OPENBLAS if self.openblas else []), *self.cmake_options]

    @cached_property
    def folder(self) -> Path:
        """One for each toolchain. A machine with no compiler, as compute nodes often are, takes the fullest."""
        recipe = [cmake.OPTIONS, cmake.EXACT.read_text(), cmake.LEAN.read_text()]
        family = (
            paths.cache()
            / f"build-{files.digest(self.tree.compiled_sha256, recipe, self.options, toolchain.machine())}"
        )
        if compilers := toolchain.identity():
            return family / files.digest(compilers)
        return max(sorted(family.glob("*/")), key=lambda folder: len([*folder.glob("*.done")]), default=family / "none")

    def bin(self, part: str) -> Path:
        """The folder that holds this part's programs and libraries."""
        done = self.folder / f"{part}.done"
        if not done.exists():
            toolchain.require()
            with files.locked(self.folder / "lock", "Waiting for another job to build llama.cpp") as lock:
                if not done.exists():
                    files.write_text(done, self._compile(part, lock))
        return self.folder / done.read_text() / "bin"

    @cached_property
    def llama(self) -> Bindings:
        return _bindings(self.tree, self._declarations("library"), self.bin("library") / f"libllama{LIBRARY_SUFFIX}")

    @cached_property
    def mtmd(self) -> Bindings:
        library = self.bin("multimodal") / f"libmtmd{LIBRARY_SUFFIX}"
        return _bindings(self.tree, self._declarations("multimodal"), library)

    def ggml(self, library: Path | None = None) -> Bindings:
        return _bindings(self.tree, self._declarations("library"), library or self.bin("library") / GGML_LIBRARY)

    def quantizer(self) -> Path:
        return _own_quantizer(self.path) if self.path else self.bin("quantize") / "llama-quantize"

    def identity(self) -> LlamaCppIdentity:
        """What a manifest says of this llama.cpp."""
        tree = self.tree
        return {"commit": tree.commit, "source": tree.source, "sha256": tree.sha256, "cmake_options": self.options}

    def quantizer_identity(self) -> LlamaCppIdentity | OwnBuild:
        """What a manifest says of the llama-quantize that wrote a file."""
        if not self.path:
            return self.identity()
        programs = (self.quantizer(), self.quantizer().with_name(GGML_LIBRARY))
        return {"own_build": {path.name: digests.of(path) for path in programs if path.exists()}}

    def _declarations(self, part: str) -> Path:
        return self.folder / f"{part}.declarations.json"

    def _compile(self, part: str, lock: int) -> str:
        """Returns the name of the folder in which it worked."""
        console.say(f"Building llama.cpp ({part}) in {self.folder}")
        if part in HEADERS:
            files.write_json(self._declarations(part), headers.declarations(self.tree, HEADERS[part]))
        options = [f"-DLLAMA_BUILD_COMMIT={(self.tree.commit or 'unknown')[:8]}", *self.options]

        def attempt(name: str, *recipes: Path) -> str:
            project = cmake.Project(self.tree.folder, self.folder / name, list(recipes), options, lock)
            project.compile(PARTS[part], self.threads)
            return name

        try:
            attempt(LEAN_FOLDER, cmake.EXACT, cmake.LEAN)
            if part == "template":  # it is linked with symbols left out, so only a run shows that it needs none
                jinja_engine.try_out(self.folder / LEAN_FOLDER / "bin")
            return LEAN_FOLDER
        except cmake.CompileError, jinja_engine.TemplateError:
            console.say(f"The quick way to build llama.cpp ({part}) failed, so it is built plainly. That takes longer.")
        try:
            return attempt(PLAIN_FOLDER, cmake.EXACT)
        except cmake.CompileError as error:
            hint = " OpenBLAS needs libopenblas-dev and pkg-config." if self.openblas else ""
            raise UserError(
                f"llama.cpp did not build:\n{error}",
                f"Check llama_cpp in the config, the compiler (it needs C++17) and the free space in the cache.{hint}",
            ) from None


@cache
def _bindings(tree: Tree, declarations: Path, library: Path) -> Bindings:
    return Bindings(tree, files.read_json(declarations), library)


def _own_quantizer(path: str) -> Path:
    root = Path(path).expanduser().absolute()
    for candidate in (root, *(root / folder / "llama-quantize" for folder in (".", "bin", "build/bin"))):
        if candidate.is_file():
            return candidate
    raise UserError(f"llama_cpp.path: {path} holds no llama-quantize.", "Build that llama.cpp, or name its bin folder.")
