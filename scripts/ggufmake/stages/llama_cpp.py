"""Stages: get llama.cpp ready in the per-user cache, and leave a receipt in the work folder."""

import subprocess
from pathlib import Path
from typing import Any

from ggufmake import console, files, paths
from ggufmake.errors import UserError
from ggufmake.llama import fetch, pin
from ggufmake.llama.build import PARTS, Build


def fetch_source(output: Path) -> None:
    """Fetch llama.cpp's source."""
    fetch.package()
    files.write_json(output, {"commit": pin.COMMIT, "sha256": pin.SHA256})


def build_part(part: str, llama_cpp: dict[str, Any], threads: int, output: Path) -> None:
    """Build one part of llama.cpp."""
    build = Build(**llama_cpp, threads=threads)
    build.bin(part)
    files.write_json(output, build.identity())


def run_tests(llama_cpp: dict[str, Any], threads: int, output: Path) -> None:
    """Run llama.cpp's own quantization tests on the build."""
    folder, report = Build(**llama_cpp, threads=threads).bin("tests"), []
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
