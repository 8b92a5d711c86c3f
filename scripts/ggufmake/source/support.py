"""Refuses, from the small files alone, a source that could never give a right GGUF."""

import importlib.util
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

lazy import transformers
lazy from transformers.models.auto import modeling_auto

from ggufmake import console, files
from ggufmake.errors import UserError, near
from ggufmake.llama import abilities, converter_settings
from ggufmake.llama.tree import ANOTHER_TREE, Tree
from ggufmake.source import card, own_code, prequantized, selection, sentence_modules
from ggufmake.source.snapshot import read_object

NO_REFERENCE = (
    "If you trust the repository's own code, set `trust_remote_code: true` and a commit as `revision` in the model's "
    "entry. Or build the file unproved, with `accept: [logits]`."
)
WRAPPING_CLASS = re.compile(r"PeftModel(ForCausalLM)?|OptimizedModule|\w*DataParallel|AutoModelForCausalLM")
TIKTOKEN_FILE = re.compile(r"tiktoken\.model|[^/]+\.tiktoken")
MERGE_WITH_PEFT = "Merge it with peft's merge_and_unload(), and give the merged folder as the source."
LORA_VARIANTS = (
    "alora_invocation_tokens", "invocation_string", "arrow_config", "kasa_config", "layer_replication", "lora_bias",
    "megatron_config", "target_parameters", "trainable_token_indices", "use_bdlora", "use_qalora",
)  # fmt: skip


def _is_garbled(declared: str, real: str) -> bool:
    """Whether a name is another spelling of a class, or its wrapper's. Any other may be a new architecture."""
    return declared.lower().replace("_", "").endswith(real.lower().replace("_", "")) or bool(
        WRAPPING_CLASS.fullmatch(declared)
    )


def text_architecture(tree: Tree, config: dict[str, Any]) -> str | None:
    """For some multimodal classes the converter goes by that of the language part, which transformers may not save."""
    text, named = config.get("text_config") or {}, config.get("architectures") or []
    is_known = {*named} & {*abilities.architectures(tree)}
    if is_known or not named or text.get("architectures") or not (kind := text.get("model_type")):
        return None
    found = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(kind)
    return (
        found
        if found in abilities.architectures(tree) and named[0] in abilities.architectures(tree, abilities.PROJECTORS)
        else None
    )


def declared_architectures(tree: Tree, config: dict[str, Any]) -> list[str]:
    """Where config.json names no class, or garbles the name, its model_type settles which one transformers uses."""
    declared = [*(config.get("architectures") or []), *((config.get("text_config") or {}).get("architectures") or [])]
    known = abilities.architectures(tree)
    if {*declared} & {*known} or not (kind := config.get("model_type")):
        return declared
    if inner := text_architecture(tree, config):
        return [*declared, inner]
    tables = (modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, modeling_auto.MODEL_MAPPING_NAMES)
    classes = [table[kind] for table in tables if kind in table]
    fitting = [name for name in classes if name in known and (not declared or _is_garbled(str(declared[0]), name))]
    return fitting[:1] or declared or classes[:1] or [kind]


def require_architecture(tree: Tree, source: str, config: dict[str, Any]) -> list[str]:
    declared, known = declared_architectures(tree, config), abilities.architectures(tree)
    if not declared:
        raise UserError(
            f"{source}'s config.json has no architectures or model_type.", "Use the model's own config.json."
        )
    if not set(declared) & set(known):
        close = near(str(declared[0]), known)
        raise UserError(
            f"The architecture {declared[0]} in {source}'s config.json is not supported by {tree.title}.",
            ANOTHER_TREE + (f" Did you mean {close}?" if close else ""),
        )
    return declared


def built_in_class(config: dict[str, Any]) -> Any:
    """The class that transformers has for a model, or None."""
    if (model_type := config.get("model_type")) not in transformers.CONFIG_MAPPING:
        return None
    named = [name.replace("LLaMA", "Llama") for name in (config.get("architectures") or [])[:1]]
    # Many repositories' own classes came into transformers under another spelling, as MPT and PhiMoE did.
    for name in filter(None, (*named, modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_type))):
        if transformers.PreTrainedModel in getattr(getattr(transformers, name, None), "__mro__", ()):
            return getattr(transformers, name)
    return None


def no_class(config: dict[str, Any]) -> str:
    name = next(iter(config.get("architectures") or []), "this model")
    return f"transformers has no class for {name} (model_type {config.get('model_type')}) to compare its logits with"


def require_reference(tree: Tree, source: str, folder: Path, trusts_code: bool) -> None:
    """To import transformers takes seconds, so its source is searched for the usual case first."""
    config = read_object(folder / "config.json")
    config["architectures"] = declared_architectures(tree, config)
    kind, package = str(config.get("model_type")), importlib.util.find_spec("transformers")
    assert package and package.origin
    module = Path(package.origin).parent / "models" / kind / f"modeling_{kind}.py"
    if kind.isidentifier() and module.is_file() and f"class {config['architectures'][0]}(" in files.read_text(module):
        return
    if not built_in_class(config):
        if not trusts_code:
            raise UserError(f"The file of {source} could not be proved right: {no_class(config)}.", NO_REFERENCE)
        own_code.class_names(source, config)


def check(tree: Tree, source: str, folder: Path, names: Collection[str]) -> None:
    has_weights = any(
        name.endswith((".safetensors", ".bin")) and name.startswith(("model", "pytorch")) for name in names
    )
    if "adapter_config.json" in names and not has_weights:
        base = read_object(folder / "adapter_config.json").get("base_model_name_or_path") or "its base model"
        raise UserError(
            f"{source} is a LoRA adapter for {base}, and holds no base model.",
            f"In the model's entry, set `source: {base}` and `adapter: {source}`.",
        )
    if "adapter_config.json" in names:
        console.say(f"{source} holds a whole model and an adapter. The adapter applies only if `adapter` names it.")
    if not has_weights and (ggufs := [name for name in sorted(names) if selection.is_gguf(name)]):
        unquantized = [name for name in ggufs if re.search("(?i)(f|fp|bf)(16|32)", name) and "mmproj" not in name]
        raise UserError(
            f"{source} holds GGUF files, which are already converted.",
            f"Name an unquantized one, as {source}/{(unquantized or ['FILE.gguf'])[0]}. Or give the original model.",
        )
    if "config.json" not in names:
        raise UserError(f"{source} has no config.json.", "Give the folder that holds config.json and the weights.")
    if "README.md" in names:
        card.header(folder / "README.md")

    config = read_object(folder / "config.json")
    prequantized.require_readable(source, config, names)
    declared = require_architecture(tree, source, config)
    if declared[0].endswith("Classification") and not converter_settings.is_reranker(config):
        raise UserError(
            f"{source} is a classifier ({declared[0]}), and ggufmake cannot check its scores.",
            "Choose a decoder-only model, an embedding model, or a reranker that gives one score.",
        )
    if (ranks := next(filter(TIKTOKEN_FILE.fullmatch, names), None)) and "tokenizer.json" not in names:
        raise UserError(
            f"{source}'s only tokenizer is {ranks}, whose rule for splitting text is in the repository's Python code.",
            "Put a tokenizer.json beside the weights. transformers' convert_tiktoken_to_fast writes one.",
        )
    if "modules.json" in names:
        sentence_modules.check(source, declared[0], folder, names)


def adapter_weights(source: str, folder: Path, names: Collection[str]) -> list[str]:
    """The weight files of an adapter that can be used."""
    if "adapter_config.json" not in names:
        raise UserError(f"{source} has no adapter_config.json.", "Give the folder that peft's save_pretrained() wrote.")
    config = read_object(folder / "adapter_config.json")
    unsupported = [key for key in LORA_VARIANTS if config.get(key)]
    if config.get("peft_type", "LORA") != "LORA":
        unsupported = [f"peft_type {config['peft_type']}"]
    # PiSSA, OLoRA, LoftQ and their like take their first values out of the base's weights.
    if (start := config.get("init_lora_weights", True)) not in (True, False, "gaussian", "eva", "orthogonal"):
        unsupported.append(f"init_lora_weights {start}")
    if unsupported:
        raise UserError(f"{source} is not a plain LoRA: its adapter_config.json has {unsupported[0]}.", MERGE_WITH_PEFT)
    return selection.adapter_files(source, names)
