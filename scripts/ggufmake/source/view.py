"""The only picture of a source that transformers and the converter get: plain data, with every way to code removed."""

import json
import os
import re
import shutil
from pathlib import Path
from typing import Any

import yaml

from ggufmake import files
from ggufmake.source import card, prequantized, selection
from ggufmake.source.snapshot import Snapshot

# These name modules, Hub kernels, other files or the folder where the model was trained.
UNSAFE_KEY = re.compile(r"auto_map|custom_pipelines|_?name_or_path|.*_implementation.*|.*_files?|trust_remote_code")


def _is_safe(key: str, value: Any) -> bool:
    if key.endswith("_class"):
        return isinstance(value, str) and value.isidentifier()
    return not UNSAFE_KEY.fullmatch(key) and key not in prequantized.CONFIG_KEYS  # they get decoded weights


def _cleaned(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _cleaned(item) for key, item in value.items() if _is_safe(key, item)}
    return [_cleaned(item) for item in value] if isinstance(value, list) else value


def create(snapshot: Snapshot, folder: Path) -> Path:
    os.environ["HF_HUB_OFFLINE"] = "1"
    for name in snapshot.sha256:
        if name in snapshot.weights or name.endswith(".index.json") or name == "adapter_config.json":
            continue
        original, copy = snapshot.path(name), folder / name
        copy.parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(("config.json", "special_tokens_map.json")):
            copy.write_text(json.dumps(_cleaned(snapshot.json(name))))
        elif name == "README.md":
            header = card.header(original)  # nothing else of it enters a GGUF
            copy.write_text(f"---\n{yaml.safe_dump(header)}---\n" if header else "", encoding="utf-8")
        elif name.endswith((".json", ".txt", ".jinja")) and not selection.LICENCE_FILES.fullmatch(name):
            copy.write_text(files.read_text(original), encoding="utf-8")
        else:
            shutil.copyfile(original, copy)
    return folder
