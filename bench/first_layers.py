"""Cuts a model down to its first layers, so that stock can quantize real weights to every type in minutes."""

import re
import shutil
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import save_file

from ggufmake import files

LAYER = re.compile(r"\.layers\.(\d+)\.")


def write(snapshot: Path, folder: Path, layers: int) -> None:
    shutil.copytree(snapshot, folder, ignore=shutil.ignore_patterns("*.safetensors", ".*"), dirs_exist_ok=True)
    with safe_open(snapshot / "model.safetensors", "pt") as weights:
        kept = [name for name in weights.keys() if not (found := LAYER.search(name)) or int(found[1]) < layers]  # noqa: SIM118
        save_file({name: weights.get_tensor(name) for name in kept}, folder / "model.safetensors", {"format": "pt"})
    files.write_json(folder / "config.json", files.read_json(snapshot / "config.json") | {"num_hidden_layers": layers})
