"""Stages: get llama.cpp ready in the per-user cache, and leave a receipt in the work folder."""

import subprocess
from pathlib import Path

from ggufmake import console, files, paths
from ggufmake.errors import UserError
from ggufmake.llama.build import PARTS, Build


def fetch_source(build: Build, output: Path) -> None:
    """Fetch llama.cpp's source."""
    build.tree.read("CMakeLists.txt")
    files.write_json(output, {"commit": build.tree.commit, "sha256": build.tree.sha256})


def build_part(part: str, build: Build, output: Path) -> None:
    """Build one part of llama.cpp."""
    build.bin(part)
    files.write_json(output, build.identity())


def run_tests(build: Build, output: Path) -> None:
    """Run llama.cpp's own quantization tests on the build."""
    folder, report = build.bin("tests"), []
    for test in PARTS["tests"]:
        result = subprocess.run([folder / test], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        if result.returncode:
            raise UserError(
                f"llama.cpp's {test} failed on this build:\n{result.stdout[-1500:]}",
                "Do not quantize with it. Try without llama_cpp.cmake_options, or with another compiler.",
            )
        report.append(f"{test}: passed\n{result.stdout}")
    files.write_text(output, "\n".join(report))
    console.say(f"llama.cpp's quantization tests passed: {paths.LLAMA_CPP_TESTS}")
