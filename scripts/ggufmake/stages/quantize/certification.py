"""An encoder of ours is used only once it has given the bytes of this very build of ggml, on hard rows."""

import os
from pathlib import Path

import numpy as np

from ggufmake import console, encoders, files, paths
from ggufmake.encoders.formats import FORMATS
from ggufmake.encoders.hard_rows import hard_importance, hard_rows
from ggufmake.llama.ggml import Ggml


def agrees_with(ggml: Ggml, name: str) -> bool:
    """Whether this build of ggml gives our bytes on hard rows, with and without an importance matrix."""
    rows = hard_rows(0, 512)
    ours = np.empty((len(rows), 512 // FORMATS[name].block_size * FORMATS[name].block_bytes), np.uint8)
    return all(
        encoders.encode(name, "f32", rows.view(np.uint8), importance, ours)
        and np.array_equal(ours, ggml.quantize(name, rows, importance))
        for importance in (None, hard_importance(0, 512))
    )


def _verdicts() -> Path:
    return paths.cache() / "certified"


def is_certified(library: Path, ggml: Ggml, kind: str) -> bool:
    """Whether this build of ggml and our encoder agree on hard rows. Each pair is compared once."""
    code = [path.read_text() for path in sorted(Path(encoders.__file__).parent.glob("*.py"))]
    verdict = _verdicts() / f"{files.digest(files.sha256(library), code, os.uname().machine)}-{kind}"
    if not verdict.exists():
        files.write_json(verdict, agrees_with(ggml, kind))
    if not (agrees := files.read_json(verdict)):
        console.say(f"This llama.cpp rounds {kind} differently from the fast encoder, so ggml encodes it.")
    return bool(agrees)
