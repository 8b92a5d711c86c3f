"""Bridges the gaps between config.json and what the converter's families read or write."""

import re
from typing import Any

# GGUF's pooling type for a model that scores a pair of texts.
RANK_POOLING = 4
# transformers 5 took one level out of the names in a SigLIP or CLIP tower.
FLATTENED_TOWER = re.compile(r"(vision_tower\.)(?!vision_model)")
MAMBA_LAYERS = {"linear_attention": "mamba", "full_attention": "attention"}
NEMOTRON_LAYERS = {"mamba": "M", "attention": "*", "mlp": "-", "moe": "E"}


def _with_older_layer_types(config: dict[str, Any]) -> None:
    """transformers 5 renames the layers of Mamba hybrids, and gives Nemotron's experts defaults even if it has none."""
    if config.get("model_type") == "granitemoehybrid" and config.get("layer_types"):
        config["layer_types"] = [MAMBA_LAYERS.get(kind, kind) for kind in config["layer_types"]]
    if config.get("model_type") == "nemotron_h" and (kinds := config.get("layers_block_type")):
        config["hybrid_override_pattern"] = "".join(NEMOTRON_LAYERS[MAMBA_LAYERS.get(kind, kind)] for kind in kinds)
        for key in () if "moe" in kinds else ("num_experts_per_tok", "n_routed_experts", "n_group", "topk_group"):
            config.pop(key, None)


def in_both_spellings(hparams: dict[str, Any]) -> dict[str, Any]:
    """transformers 5 moved the rope settings into one table, and some of the converter's families have not followed."""
    for config in (hparams, hparams.get("text_config") or {}):
        rope = config.get("rope_parameters") or {}
        aliases = {"rope_theta": "rope_theta", "rotary_pct": "partial_rotary_factor"}
        for old, new in (aliases | {"partial_rotary_factor": "partial_rotary_factor"}).items():
            if config.get(old) is None and rope.get(new) is not None:
                config[old] = rope[new]
        _with_older_layer_types(config)
        if config.get("model_type") == "cohere2":  # its rope always turns the whole of a head
            config.setdefault("rotary_pct", 1.0)
    if "n_positions" in hparams:  # GPT-2's n_ctx is an older name, which transformers no longer reads or writes
        hparams["n_ctx"] = hparams["n_positions"]
    return hparams


def is_reranker(config: dict[str, Any]) -> bool:
    """A classifier with one label, which is its score."""
    labels = len(config.get("id2label") or ()) or config.get("num_labels")
    return labels == 1 and any(name.endswith("ForSequenceClassification") for name in config.get("architectures") or ())


def tensor_name(hparams: dict[str, Any], name: str) -> str:
    """As the converter knows it."""
    if is_reranker(hparams):  # it drops BERT's pooler, which is the first half of the head
        return name.replace("bert.pooler.dense.", "classifier.dense.")
    tower = str((hparams.get("vision_config") or {}).get("model_type"))
    return FLATTENED_TOWER.sub(r"\1vision_model.", name) if tower.startswith(("siglip", "clip")) else name


def complete_parameters(model: Any) -> None:
    """Adds what some families leave out or take for granted."""
    writer, fields = model.gguf_writer, model.gguf_writer.kv_data[0]
    if (rope_base := model.rope_parameters.get("rope_theta")) and f"{writer.arch}.rope.freq_base" not in fields:
        writer.add_rope_freq_base(rope_base)  # llama.cpp would assume 10000
    if writer.arch in ("gpt2", "phi2") and (
        width := model.hparams.get("intermediate_size") or model.hparams.get("n_inner")
    ):
        writer.add_feed_forward_length(width)
    if is_reranker(model.hparams):
        writer.add_uint32(f"{writer.arch}.pooling_type", RANK_POOLING)
    if (model.dir_model / "modules.json").exists() and f"{writer.arch}.pooling_type" not in fields:
        model._try_set_pooling_type()
