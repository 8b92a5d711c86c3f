"""Compiles llama.cpp in one folder, under one of our two cmake recipes."""

import os
import re
import shutil
import subprocess
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from ggufmake import console
from ggufmake.llama import gpu

# Every build includes the first. The second, which is a few times quicker to compile, knows the pinned tree's targets.
EXACT, LEAN = (Path(__file__).with_name(name) for name in ("exact.cmake", "lean.cmake"))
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
    "-DGGML_CCACHE=OFF",
    gpu.default_option(),
]
NINJA_STEP = re.compile(r"\[\d+/(\d+)\]")


class CompileError(Exception):
    """Holds the lines from the first error on."""


@dataclass(frozen=True)
class Project:
    source: Path
    folder: Path
    recipes: list[Path]
    options: list[str]
    lock: int

    def compile(self, targets: list[str], threads: int) -> None:
        folder, configured = str(self.folder), self.folder / "configured"
        if not configured.exists():
            shutil.rmtree(folder, ignore_errors=True)
            # ninja watches this file, so it must outlive any one installation of ggufmake.
            recipe = self.folder.with_suffix(".cmake")
            recipe.write_text("\n".join(path.read_text() for path in self.recipes))
            include = f"-DCMAKE_PROJECT_llama.cpp_INCLUDE={recipe}"
            self._run("-S", str(self.source), "-B", folder, "-GNinja", include, *OPTIONS, *self.options)
            configured.touch()
        elif not self._ninja().exists():  # it was in a virtual environment now deleted
            self._run("-UCMAKE_MAKE_PROGRAM", folder)
        self._run("--build", folder, "-j", str(threads), "--target", *targets)

    def _ninja(self) -> Path:
        return Path(re.findall("CMAKE_MAKE_PROGRAM:.*=(.*)", (self.folder / "CMakeCache.txt").read_text())[0])

    def _run(self, *arguments: str) -> None:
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
            pass_fds=[self.lock],  # an orphaned build keeps the lock until it ends
        ) as process:
            for line in process.stdout or ():
                print(line, end="")
                lines.append(line)
                if step := NINJA_STEP.match(line):
                    progress.total = int(step[1])
                    progress.add()
        if process.returncode:
            first = next((n for n, line in enumerate(lines) if re.search(r"\b(?i:error)\b|FAILED", line)), -20)
            raise CompileError("".join(f"{line.rstrip()[:300]}\n" for line in lines[first:][:20]).rstrip())
