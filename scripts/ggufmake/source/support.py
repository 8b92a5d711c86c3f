"""Refuses, from the small files alone, a source that could never give a right GGUF."""

import ast
from collections.abc import Collection
from pathlib import Path

from ggufmake import files
from ggufmake.errors import UserError, nearest
from ggufmake.llama import fetch, pin
from ggufmake.source.snapshot import read_object

USE_ORIGINAL = "Give the original, unquantized model as the source: quantizing twice loses quality."


def architectures() -> list[str]:
    """Those that the converter knows, read from its table without the seconds that importing it takes."""
    for node in ast.parse((fetch.tree() / "conversion" / "__init__.py").read_text()).body:
        if isinstance(node, ast.AnnAssign) and node.value and ast.unparse(node.target) == "TEXT_MODEL_MAP":
            return list(ast.literal_eval(node.value))
    raise RuntimeError("the converter has no TEXT_MODEL_MAP")


def check(source: str, folder: Path, names: Collection[str]) -> None:
    has_weights = any(
        name.endswith((".safetensors", ".bin")) and name.startswith(("model", "pytorch")) for name in names
    )
    if "adapter_config.json" in names and not has_weights:
        base = read_object(folder / "adapter_config.json").get("base_model_name_or_path") or "its base model"
        raise UserError(
            f"{source} is a LoRA adapter for {base}, and holds no base model.",
            f"Merge it into {base} with peft's merge_and_unload(), and give the merged folder as the source.",
        )
    if not has_weights and any(name.endswith(".gguf") for name in names):
        raise UserError(f"{source} holds GGUF files, which are already converted.", USE_ORIGINAL)
    if "config.json" not in names:
        raise UserError(f"{source} has no config.json.", "Give the folder that holds config.json and the weights.")

    config = read_object(folder / "config.json")
    text = config.get("text_config") or {}
    for key in ("quantization_config", "quantization", "compression_config"):
        if config.get(key) or text.get(key):
            raise UserError(f"{source} is already quantized: its config.json has {key}.", USE_ORIGINAL)
    if "hf_quant_config.json" in names:
        raise UserError(f"{source} is already quantized: it has hf_quant_config.json.", USE_ORIGINAL)

    declared, known = [*(config.get("architectures") or []), *(text.get("architectures") or [])], architectures()
    if declared and not set(declared) & set(known):
        close = nearest(str(declared[0]), known)
        raise UserError(
            f"llama.cpp {pin.COMMIT} does not support the architecture {declared[0]} in {source}'s config.json.",
            "Choose a model of another architecture." + (f" {close}" if close.endswith("?") else ""),
        )
    if config.get("is_encoder_decoder"):
        raise UserError(
            f"{source} is an encoder-decoder model (is_encoder_decoder in config.json), which ggufmake cannot check.",
            "Choose a decoder-only or an embedding model.",
        )
    if "modules.json" in names:
        _check_sentence_modules(source, folder, names)


def _check_sentence_modules(source: str, folder: Path, names: Collection[str]) -> None:
    for module in files.read_json(folder / "modules.json"):
        kind = module["type"].rpartition(".")[2]
        if kind not in ("Transformer", "Pooling", "Normalize"):
            raise UserError(
                f"{source}'s modules.json has a {kind} layer. A GGUF without it would give other embeddings.",
                "Choose a model that has only pooling and normalisation after its transformer.",
            )
        if kind == "Pooling" and f"{module['path']}/config.json" not in names:
            raise UserError(f"{source} lacks {module['path']}/config.json, which modules.json names.", "Fetch it.")
