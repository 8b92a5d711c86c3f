"""Stages: what a file costs to run, in time and in memory."""

from dataclasses import asdict, replace
from pathlib import Path

import psutil

from ggufmake import digests, files
from ggufmake.llama import bench, memory
from ggufmake.llama.build import Build
from ggufmake.llama.runtime import Model

PROMPT_TOKENS = 128
GENERATED_TOKENS = 32


def speed(gguf: Path, repetitions: int, build: Build, output: Path) -> None:
    """Time a file with llama-bench."""
    # One thread to a physical core is llama.cpp's own default, so it is the speed that users get.
    build = replace(build, threads=min(build.threads, psutil.cpu_count(logical=False) or build.threads))
    with Model(build, gguf, simulated=True) as model:
        model.require_plain_decoder("time")
        # An encoder has no positions past its context.
        lengths = (min(PROMPT_TOKENS, model.context_length), 0) if model.embeds else (PROMPT_TOKENS, GENERATED_TOKENS)
    identity = {"file": gguf.name, "sha256": digests.of(gguf)}
    files.write_json(output, {**identity, **bench.measure(build, gguf, *lengths, repetitions)})


def overhead(base: Path, context: int, build: Build, output: Path) -> None:
    """Ask llama.cpp what a context of this length needs beside the weights."""
    files.write_json(output, asdict(memory.overhead(build, base, context)))
