"""Builds a model with its repository's own Python code. Only an entry's `trust_remote_code` leads here."""

import importlib
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ggufmake.errors import UserError
from ggufmake.source.snapshot import Snapshot
from ggufmake.source.weights import main_type

WITHOUT_IT = "Use a revision whose code runs on this transformers. Or build the file unproved, with `accept: [logits]`."
MODEL_ROLES = ("AutoModelForCausalLM", "AutoModel")


def files(names: Iterable[str]) -> list[str]:
    return sorted(name for name in names if name.endswith(".py") and "/" not in name)


def class_names(source: str, config: dict[str, Any]) -> tuple[str, str]:
    """Those of its config and its model, each as MODULE.CLASS."""
    table = config.get("auto_map") or {}
    names = table.get("AutoConfig"), next((table[role] for role in MODEL_ROLES if role in table), None)
    if not isinstance(names[0], str) or not isinstance(names[1], str):
        raise UserError(f"The auto_map in {source}'s config.json names no config and model of its own.", WITHOUT_IT)
    for name in map(str, names):
        if "--" in name:
            raise UserError(
                f"{source} takes its code from another repository, {name.partition('--')[0]}, which no commit pins.",
                "Copy that code into a folder with the model, and take the repository out of config.json's auto_map.",
            )
    return names[0], names[1]


def load(snapshot: Snapshot, weights: dict[str, Any], rows: int) -> Any:
    config, package = snapshot.json("config.json"), Path(tempfile.mkdtemp(prefix="own_code_"))
    names = class_names(snapshot.source, config)
    for name in files(os.listdir(snapshot.folder)):  # a copy, so that Python leaves nothing in the source
        shutil.copyfile(snapshot.path(name), package / name)
    sys.path.append(str(package.parent))
    for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"):
        os.environ.pop(name, None)
    try:
        config_class, model_class = (
            getattr(importlib.import_module(f"{package.name}.{module}"), member)
            for module, member in (name.rsplit(".", 1) for name in names)
        )
        model, report = model_class.from_pretrained(
            None,
            config=config_class.from_dict(config | {"vocab_size": rows}),
            state_dict=dict(weights),
            dtype=main_type(weights),
            attn_implementation="eager",
            output_loading_info=True,
        )
    except Exception as error:
        raise UserError(f"The code of {snapshot.source} failed: {type(error).__name__}: {error}", WITHOUT_IT) from None
    if missing := sorted(report["missing_keys"]):
        raise UserError(f"The code of {snapshot.source} needs {missing[0]}, which the weights lack.", WITHOUT_IT)
    return model.eval()
