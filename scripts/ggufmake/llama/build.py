"""Builds llama.cpp with cmake in the per-user cache, one part at a time."""

import json
import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from ggufmake import console, digests, files, paths
from ggufmake.errors import UserError
from ggufmake.llama import fetch, pin

RECIPE = Path(__file__).with_name("lean.cmake")
LIBRARY_SUFFIX = ".dylib" if sys.platform == "darwin" else ".so"
PARTS = {
    "library": ["llama"],
    "template": ["test-chat-template"],
    "quantize": ["llama-quantize"],
    "imatrix": ["llama-imatrix"],
    "bench": ["llama-bench"],
    "perplexity": ["llama-perplexity"],
    "split": ["llama-gguf-split"],
    "server": ["llama-server", "llama-cli"],
    "tests": ["test-quantize-fns", "test-quantize-perf"],
}
OPTIONS = [
    "-DCMAKE_BUILD_TYPE=Release",
    "-DBUILD_SHARED_LIBS=ON",
    "-DCMAKE_BUILD_RPATH_USE_ORIGIN=ON",
    "-DLLAMA_ALL_WARNINGS=OFF",
    "-DLLAMA_OPENSSL=OFF",
    "-DLLAMA_BUILD_APP=OFF",
    "-DLLAMA_BUILD_EXAMPLES=OFF",
    "-DLLAMA_USE_PREBUILT_UI=OFF",
    "-DLLAMA_BUILD_NUMBER=0",
    f"-DLLAMA_BUILD_COMMIT={pin.COMMIT}",
    "-DGGML_CCACHE=OFF",
    "-DGGML_METAL=OFF",
]
OPENBLAS = ["-DGGML_BLAS=ON", "-DGGML_BLAS_VENDOR=OpenBLAS"]


@cache
def cpu() -> str:
    """The instructions that a native build may use."""
    if sys.platform == "darwin":
        return subprocess.check_output(["sysctl", "-n", "machdep.cpu.brand_string"], text=True)
    features = re.search(r"^(?:flags|Features)\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return f"{platform.machine()} {features[1] if features else ''}"


def require_compiler() -> None:
    for variable, default in (("CC", "cc"), ("CXX", "c++")):
        compiler = (os.environ.get(variable) or default).split()[0]
        if not shutil.which(compiler):
            raise UserError(
                f"llama.cpp needs a C and a C++ compiler, and {compiler} was not found.",
                "Install them: `sudo apt install build-essential` on Debian or Ubuntu, "
                "`sudo dnf install gcc gcc-c++` on Fedora, `xcode-select --install` on macOS.",
            )


@dataclass(frozen=True)
class Build:
    """The config's `llama_cpp` section. A part that this machine lacks is built when it is first asked for."""

    openblas: bool = False
    cmake_options: tuple[str, ...] = ()
    path: str | None = None
    threads: int = 1

    @classmethod
    def of(cls, argument: str) -> "Build":
        """From a rule's `llama_cpp` param."""
        return cls(**json.loads(argument))

    @property
    def options(self) -> list[str]:
        return [*(OPENBLAS if self.openblas else []), *self.cmake_options]

    @cached_property
    def folder(self) -> Path:
        key = files.digest(pin.SHA256, OPTIONS, self.options, RECIPE.read_text(), cpu(), platform.libc_ver())
        return paths.cache() / f"build-{key}"

    def bin(self, part: str) -> Path:
        """The folder that holds this part's programs and libraries."""
        done = self.folder / f"{part}.done"
        if not done.exists():
            require_compiler()
            with files.locked(self.folder / "lock", "Waiting for another job to build llama.cpp") as lock:
                if not done.exists():
                    self._compile(part, lock)
                    done.touch()
        return self.folder / "cmake" / "bin"

    def ggml_library(self) -> Path:
        return self.bin("library") / f"libggml-base{LIBRARY_SUFFIX}"

    def quantizer(self) -> Path:
        return own_quantizer(self.path) if self.path else self.bin("quantize") / "llama-quantize"

    def identity(self) -> dict[str, Any]:
        """What a manifest says of this llama.cpp."""
        return {"commit": pin.COMMIT, "source": pin.REQUIREMENT, "sha256": pin.SHA256, "cmake_options": self.options}

    def quantizer_identity(self) -> dict[str, Any]:
        """What a manifest says of the llama-quantize that wrote a file."""
        if not self.path:
            return self.identity()
        programs = (self.quantizer(), self.quantizer().with_name(f"libggml-base{LIBRARY_SUFFIX}"))
        return {"own_build": {path.name: digests.of(path) for path in programs if path.exists()}}

    def _compile(self, part: str, lock: int) -> None:
        console.say(f"Building llama.cpp ({part}) in {self.folder}")
        folder, configured = self.folder / "cmake", self.folder / "configured"
        if not configured.exists():
            shutil.rmtree(folder, ignore_errors=True)
            # ninja watches this file, so it must outlive any one installation of ggufmake.
            recipe = shutil.copyfile(RECIPE, self.folder / RECIPE.name)
            include = f"-DCMAKE_PROJECT_llama.cpp_INCLUDE={recipe}"
            self._cmake(["-S", str(fetch.tree()), "-B", str(folder), "-GNinja", include, *OPTIONS, *self.options], lock)
            configured.touch()
        elif not Path(re.findall("CMAKE_MAKE_PROGRAM:.*=(.*)", (folder / "CMakeCache.txt").read_text())[0]).exists():
            self._cmake(["-UCMAKE_MAKE_PROGRAM", str(folder)], lock)  # it was in a virtual environment now deleted
        self._cmake(["--build", str(folder), "-j", str(self.threads), "--target", *PARTS[part]], lock)

    def _cmake(self, arguments: list[str], lock: int) -> None:
        # cmake and ninja come with ggufmake, whose environment may not be activated.
        environment = {**os.environ, "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])}
        progress, lines = console.Progress("Building llama.cpp", 0), []
        with subprocess.Popen(
            ["cmake", *arguments],
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            pass_fds=[lock],  # an orphaned build keeps the lock until it ends
        ) as process:
            for line in process.stdout or ():
                print(line, end="")
                lines.append(line)
                if step := re.match(r"\[\d+/(\d+)\]", line):
                    progress.total = int(step[1])
                    progress.add()
        if process.returncode:
            first = next((n for n, line in enumerate(lines) if re.search("error|FAILED", line, re.IGNORECASE)), -20)
            hint = " OpenBLAS needs libopenblas-dev and pkg-config." if self.openblas else ""
            raise UserError(
                "llama.cpp did not build:\n" + "".join(line[:300] for line in lines[first:][:20]),
                f"Check llama_cpp in the config, the compiler (it needs C++17) and the free space in the cache.{hint}",
            )


def own_quantizer(path: str) -> Path:
    root = Path(path).expanduser().absolute()
    for candidate in (root, *(root / folder / "llama-quantize" for folder in (".", "bin", "build/bin"))):
        if candidate.is_file():
            return candidate
    raise UserError(f"llama_cpp.path: {path} holds no llama-quantize.", "Build that llama.cpp, or name its bin folder.")
