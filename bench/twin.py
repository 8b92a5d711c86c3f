"""Builds a full-size twin of calm2-7b-chat, with random weights, one step at a time."""

import sys
import tempfile
from pathlib import Path

from tabulate import tabulate

from ggufmake import config, files, paths
from stopwatch import measure

NAME = "calm2-7b-chat"
MAKE = """
import pathlib, tiny_models
tiny_models.calm2_twin(pathlib.Path("source"), 65000, width=4096, layers=32, feed_forward=11008, heads=32)
"""
STEPS = {
    "hash the source": paths.SNAPSHOT,
    "pad the vocabulary": paths.VOCAB,
    "convert and check": paths.BASE,
    "quantize to q5_k_m": paths.QUANT,
    "stats": paths.STATS,
    "smoke test, 500 tokens": paths.SMOKE,
}


def table(root: Path) -> str:
    with tempfile.TemporaryDirectory(dir=root) as scratch:
        folder, rows = Path(scratch), []
        measure([sys.executable, "-c", MAKE], folder, PYTHONPATH=str(paths.WORKFLOW / "tests"))
        entry = config.read(config.SHIPPED)["models"][NAME] | {"source": "source"}
        files.write_json(folder / "config.yaml", {"models": {NAME: entry}})
        for step, pattern in STEPS.items():
            before = files.disk_used(folder, set())
            cost = measure(["ggufmake", pattern.format(model=NAME, quant="q5_k_m")], folder)
            rows.append([step, cost.seconds, cost.memory / 1e9, (before + cost.disk) / 1e9])
            print(*rows[-1], file=sys.stderr, flush=True)
    return tabulate(rows, ["step", "seconds", "peak memory, GB", "peak disk, GB"], "github", floatfmt=".1f")
