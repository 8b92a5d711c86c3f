"""Stages: what a file costs to run, in time and in memory."""

from dataclasses import asdict, replace
from pathlib import Path

import psutil

from ggufmake import files, manifest
from ggufmake.llama import bench, memory
from ggufmake.llama.build import Build

PROMPT_TOKENS = 128
GENERATED_TOKENS = 32


def speed(gguf: Path, repetitions: int, build: Build, output: Path) -> None:
    """Time a file with llama-bench."""
    # One thread to a physical core is llama.cpp's own default, so it is the speed that users get.
    build = replace(build, threads=min(build.threads, psutil.cpu_count(logical=False) or build.threads))
    identity = {"file": gguf.name, "sha256": manifest.read(gguf)["sha256"]}
    files.write_json(output, {**identity, **bench.measure(build, gguf, PROMPT_TOKENS, GENERATED_TOKENS, repetitions)})


def overhead(base: Path, context: int, build: Build, output: Path) -> None:
    """Ask llama.cpp what a context of this length needs beside the weights."""
    files.write_json(output, asdict(memory.overhead(build, base, context)))
