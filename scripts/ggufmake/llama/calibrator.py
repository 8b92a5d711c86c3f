"""llama-imatrix's command line."""

import math
import re
from pathlib import Path

from ggufmake.console import Progress
from ggufmake.llama import tool
from ggufmake.llama.build import Build

CHUNK = 512
CHUNK_DONE = re.compile(r"\[\d+\][\d.]+,")


def calibrate(build: Build, gguf: Path, corpus: Path, tokens: int, context: int, embeds: bool, output: Path) -> None:
    """Writes the importance matrix of a corpus of so many tokens, for a model that takes `context` at once."""
    # It wants two chunks or more and drops a part-filled one, so the chunks are cut to fit, with a few tokens to spare.
    chunks = max(2, math.ceil(tokens / min(CHUNK, context or CHUNK)))
    length = (tokens - 4) // chunks
    arguments = [
        *("--model", gguf.absolute(), "--output", output.absolute(), "--output-format", "gguf"),
        *("--file", corpus.name),  # stored as typed, so it must not name a folder
        *("--ctx-size", length, "--batch-size", length, "--threads", build.threads, "--output-frequency", 1 << 30),
        *("--parse-special", "--no-repack", "--override-kv", "tokenizer.ggml.add_eos_token=bool:false"),
        *(["--no-ppl"] if embeds else []),  # its running perplexity is its only sign of progress
    ]
    progress = Progress(f"Calibrating {gguf.name}", chunks)
    remedy = "Try another `calibration_text`, or name a ready-made file as `imatrix`."
    tool.run(build.bin("imatrix") / "llama-imatrix", arguments, corpus.parent, CHUNK_DONE, progress, remedy)
