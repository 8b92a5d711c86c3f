"""An encoder of ours is used only once it has given the bytes of this very build of ggml, on hard rows."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ggufmake import console, encoders, files, paths
from ggufmake.encoders.formats import FORMATS
from ggufmake.encoders.hard_rows import hard_importance, hard_rows
from ggufmake.llama.build import Build
from ggufmake.llama.ggml import Ggml


def accepted(
    ggml: Ggml, kind: str, rows: NDArray[np.float32], importance: NDArray[np.float32] | None
) -> NDArray[np.float32]:
    """The rows that our encoder takes. In IQ1 to IQ3 it declines those whose sums overflow, where ggml may abort."""
    if (grid := ggml.grid(kind)) is None:
        return rows
    out = np.empty((1, ggml.row_bytes(kind, rows.shape[1])), np.uint8)
    return rows[[encoders.encode(kind, "f32", row[None].view(np.uint8), importance, out, grid) for row in rows]]


def agrees_with(ggml: Ggml, kind: str) -> bool:
    """Whether this build of ggml gives our bytes on hard rows, with an importance matrix and, if it can, without."""
    offered, weighted = hard_rows(0, 512), hard_importance(0, 512)
    for importance in [weighted] if FORMATS[kind].needs_importance else [None, weighted]:
        rows = accepted(ggml, kind, offered, importance)
        ours = np.empty((len(rows), 512 // FORMATS[kind].block_size * FORMATS[kind].block_bytes), np.uint8)
        is_done = encoders.encode(kind, "f32", rows.view(np.uint8), importance, ours, ggml.grid(kind))
        if not (
            is_done and 2 * len(rows) > len(offered) and np.array_equal(ours, ggml.quantize(kind, rows, importance))
        ):
            return False
    return True


def _agrees_apart(build: Build, library: Path, kind: str) -> bool:
    """In a process of its own, since the grid searches of another ggml may abort on rows that the pinned one takes."""
    command = [sys.executable, "-P", "-m", __name__, build.argument, str(library), kind]
    result = subprocess.run(command, stdout=subprocess.PIPE, text=True, env=os.environ | {"GGML_NO_BACKTRACE": "1"})
    if result.returncode == -signal.SIGABRT:
        return False
    result.check_returncode()
    return bool(json.loads(result.stdout.splitlines()[-1]))


def _verdicts() -> Path:
    return paths.cache() / "certified"


def is_certified(build: Build, library: Path, kind: str) -> bool:
    """Whether this build of ggml and our encoder agree on hard rows. Each pair is compared once."""
    code = [path.read_text() for path in sorted(Path(encoders.__file__).parent.glob("*.py"))]
    verdict = _verdicts() / f"{files.digest(files.sha256(library), code, os.uname().machine)}-{kind}"
    if not verdict.exists():
        agrees = _agrees_apart(build, library, kind) if FORMATS[kind].grid else agrees_with(Ggml(build, library), kind)
        files.write_json(verdict, agrees)
    if not (agrees := files.read_json(verdict)):
        console.say(f"This llama.cpp rounds {kind} differently from the fast encoder, so ggml encodes it.")
    return bool(agrees)


if __name__ == "__main__":
    print(json.dumps(agrees_with(Ggml(Build.parse(sys.argv[1]), Path(sys.argv[2])), sys.argv[3])))
