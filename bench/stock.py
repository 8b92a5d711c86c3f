"""llama.cpp's own tools, built and run as its README says."""

import os
import shutil
import sys
from pathlib import Path

from ggufmake.llama.tree import PINNED
from stopwatch import Cost, measure

THREADS = str(os.cpu_count())
# These only leave out programs that the comparison does not need.
OPTIONS = ["-DLLAMA_OPENSSL=OFF", "-DLLAMA_BUILD_SERVER=OFF", "-DLLAMA_BUILD_APP=OFF", "-DGGML_CCACHE=OFF"]


class Stock:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def build_from_cold(self) -> Cost:
        shutil.rmtree(self._folder, ignore_errors=True)
        self._folder.mkdir(parents=True)
        configuring = measure(["cmake", "-S", PINNED.folder, "-B", ".", "-GNinja", *OPTIONS], self._folder)
        return configuring + self._compile("llama-quantize")

    def _compile(self, target: str) -> Cost:
        return measure(["cmake", "--build", ".", "-j", THREADS, "--target", target], self._folder)

    def program(self, name: str) -> Path:
        if not (self._folder / "bin" / "llama-quantize").exists():
            self.build_from_cold()
        if not (self._folder / "bin" / name).exists():
            self._compile(name)
        return self._folder / "bin" / name

    def run(self, name: str, *arguments: str | Path) -> Cost:
        return measure([self.program(name), *arguments, "-t", THREADS], self._folder)

    def convert(self, snapshot: Path, target: Path) -> Cost:
        script = PINNED.folder / "convert_hf_to_gguf.py"
        return measure([sys.executable, script, snapshot, "--outtype", "bf16", "--outfile", target], target.parent)

    def quantize(self, source: Path, target: Path, quant: str, imatrix: Path | None = None) -> Cost:
        options = ["--imatrix", imatrix] if imatrix else []
        return measure([self.program("llama-quantize"), *options, source, target, quant, THREADS], target.parent)
