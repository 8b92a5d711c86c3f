"""llama-bench's command line and output."""

import json
import math
import re
import tempfile
from pathlib import Path
from typing import Any

from ggufmake.console import Progress
from ggufmake.llama import tool
from ggufmake.llama.build import Build
from ggufmake.measurements import Rate, Speed

RUN_BEGUN = re.compile(r"run \d+/\d+")


def measure(build: Build, gguf: Path, prompt: int, generated: int, repetitions: int) -> Speed:
    """Tokens per second when reading a prompt and when generating, each with its standard error.

    With nothing to generate, it times the reading of the prompt into an embedding.
    """
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "model.gguf").symlink_to(gguf.absolute())  # it would split a name at a comma
        arguments = ["-m", "model.gguf", "-p", prompt, "-n", generated, "-r", repetitions, "-t", build.threads]
        output = tool.run(
            build.bin("bench") / "llama-bench",
            [*arguments, "--embeddings", int(not generated), "--output", "jsonl", "--progress"],
            Path(scratch),
            RUN_BEGUN,
            Progress(f"Timing {gguf.name}", (2 if generated else 1) * repetitions),
            "Check that the machine has the memory to run this file.",
        )
    reading, *writing = (json.loads(line) for line in output.splitlines() if line.startswith("{"))

    def rate(test: dict[str, Any], tokens: int) -> Rate:
        return {"value": test["avg_ts"], "error": test["stddev_ts"] / math.sqrt(repetitions), "tokens": tokens}

    speed: Speed = {
        "prompt": rate(reading, prompt),
        "repetitions": repetitions,
        "threads": reading["n_threads"],
        "hardware": ", ".join(filter(None, (reading["cpu_info"], reading["gpu_info"]))),
    }
    if writing:
        speed["generation"] = rate(writing[0], generated)
    return speed
