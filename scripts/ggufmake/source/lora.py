"""A PEFT LoRA, matched to the tensors of its base model."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, Self

import torch

from ggufmake import console
from ggufmake.errors import UserError
from ggufmake.source import weights
from ggufmake.source.snapshot import Snapshot
from ggufmake.source.support import MERGE_WITH_PEFT
from ggufmake.source.weights import EMBEDDING, HEAD

Tensors = dict[str, torch.Tensor]
PART = re.compile(r"(.+)\.lora_(?:embedding_)?(A|B|magnitude_vector)(?:\.weight)?")
# A checkpoint and the model that peft wrapped may differ in these.
OUTER_NAMES = re.compile(r"^((model|language_model|transformer|gpt_neox|bert|roberta)\.)+")


@dataclass(frozen=True)
class Update:
    """Adds scale * b @ a to a matrix whose rows are its outputs. With DoRA, each row then gets its own length."""

    a: torch.Tensor
    b: torch.Tensor
    scale: float
    lengths: torch.Tensor | None
    transposed: bool  # the stored matrix has its outputs in columns


@dataclass(frozen=True)
class Lora:
    """Everything is under the base's tensor names."""

    source: str
    alpha: float
    updates: dict[str, Update]
    replacements: Tensors
    # Where the base ties its head to its embedding and the adapter changes either: their names.
    tied: tuple[str, str] | None

    @classmethod
    def read(cls, adapter: Snapshot, base: Snapshot, stored: Tensors) -> Self:
        config, names = adapter.json("adapter_config.json"), {OUTER_NAMES.sub("", name): name for name in stored}
        trained_on = config.get("base_model_name_or_path") or "its own base model"
        wrong_base = f"Set the model's `source` to {trained_on}."
        embedding = next(filter(EMBEDDING.search, stored), "")
        parts: dict[str, Tensors] = defaultdict(dict)
        modules, replacements, head = {}, {}, ""
        for key, tensor in weights.tensors(adapter).items():
            part = PART.fullmatch(plain := weights.plain_name(key))
            wanted = f"{part[1]}.weight" if part else plain
            if not weights.is_finite(tensor):
                raise UserError(f"The adapter's tensor {key} holds NaN or infinity.", "Use an earlier checkpoint.")
            if not (name := names.get(OUTER_NAMES.sub("", wanted))):
                if not HEAD.search(wanted):
                    raise UserError(
                        f"The adapter has {key}, and {base.source} has no {wanted}.",
                        MERGE_WITH_PEFT if "lora_" in wanted else wrong_base,
                    )
                name = head = wanted
            if part:
                parts[name][part[2]], modules[name] = tensor, part[1]
            else:
                replacements[name] = tensor

        tied = _tied_pair(base, stored, embedding, head)
        if tied and not {*tied} & {*parts, *replacements}:
            tied = None
        own_copy = any(embedding.endswith(f"{module}.weight") for module in config.get("modules_to_save") or [])
        if tied and embedding in replacements and (not own_copy or config.get("ensure_weight_tying")):
            replacements.setdefault(tied[1], replacements[embedding])
        shapes = {name: tensor.shape for name, tensor in stored.items()}
        shapes |= {name: stored[embedding].shape for name in (head, *(tied or ())) if name not in shapes}
        for name, tensor in replacements.items():
            may_grow = int(bool(EMBEDDING.search(name) or HEAD.search(name)))
            if tensor.shape[may_grow:] != shapes[name][may_grow:]:
                raise UserError(f"The adapter's {name} is {[*tensor.shape]}, not {[*shapes[name]]}.", wrong_base)
            shapes[name] = tensor.shape

        # GPT-2 stores its matrices transposed. peft finds that out for itself, whatever fan_in_fan_out says.
        conv_1d = any(name.endswith("c_attn.weight") and shape[1] > shape[0] for name, shape in shapes.items())
        updates = {}
        for name, found in parts.items():
            transposed = bool(EMBEDDING.search(name)) or (conv_1d and not HEAD.search(name))
            updates[name] = _update(config, modules[name], found, transposed)
            fits = [found["B"].shape[0], found["A"].shape[1]][:: -1 if transposed else 1]
            if fits != [*shapes[name]]:
                raise UserError(f"The adapter is for a {name} of {fits}, and it is {[*shapes[name]]}.", wrong_base)
        if not updates and not replacements:
            raise UserError(f"{adapter.path(adapter.weights[0])} holds no tensors.", "Save the adapter again.")
        return cls(adapter.source, float(config.get("lora_alpha", 8)), updates, replacements, tied)


def mention_another_base(adapter: Snapshot, base: Snapshot) -> None:
    trained_on = adapter.json("adapter_config.json").get("base_model_name_or_path") or "its own base model"
    if PurePath(trained_on).name.lower() not in base.source.lower():
        console.say(f"{adapter.source} names {trained_on} as its base. Make sure that {base.source} is that model.")


def _tied_pair(base: Snapshot, stored: Tensors, embedding: str, head: str) -> tuple[str, str] | None:
    if not (stored_head := next(filter(HEAD.search, stored), "")):
        has_none = (base.json("config.json").get("architectures") or [""])[0].endswith(("Model", "MaskedLM"))
        is_gpt_2 = base.json("config.json").get("model_type") == "gpt2"
        default = "embed_out.weight" if "embed_in" in embedding else "lm_head.weight"
        return None if has_none and not is_gpt_2 else (embedding, head or default)
    tied = base.text_config().get("tie_word_embeddings") and torch.equal(stored[stored_head], stored[embedding])
    return (embedding, stored_head) if tied else None


def _update(config: dict[str, Any], module: str, found: Tensors, transposed: bool) -> Update:
    needed = {"A", "B", "magnitude_vector"} if config.get("use_dora") else {"A", "B"}
    if found.keys() != needed or found["A"].ndim != 2 or found["B"].shape[1:] != found["A"].shape[:1]:
        raise UserError(
            f"The adapter's tensors for {module} are not the whole set that adapter_config.json implies.",
            "Save the adapter again. Under DeepSpeed or FSDP, gather the weights first.",
        )
    patterns = config.get("alpha_pattern") or {}
    matches = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", module))
    alpha, rank = next(matches, config.get("lora_alpha", 8)), len(found["A"])
    scale = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
    return Update(found["A"], found["B"], scale, found.get("magnitude_vector"), transposed)
