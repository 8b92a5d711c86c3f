"""Gives a config from transformers 5 the older keys too, which some of the converter's families still expect."""

from collections.abc import Callable
from typing import Any

Config = dict[str, Any]
MAMBA_LAYERS = {"linear_attention": "mamba", "full_attention": "attention"}
NEMOTRON_LAYERS = {"mamba": "M", "attention": "*", "mlp": "-", "moe": "E"}
ROPE_KEYS = {
    "rope_theta": "rope_theta",
    "rotary_pct": "partial_rotary_factor",
    "partial_rotary_factor": "partial_rotary_factor",
}


def _head_size(config: Config) -> int:
    return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])


def _layers_of(config: Config, key: str, kind: str) -> list[int]:
    return [layer for layer, its in enumerate(config.get(key) or ()) if its == kind]


def _modern_bert(config: Config) -> Config:
    return {
        "layer_norm_eps": config["norm_eps"],
        "global_attn_every_n_layers": [*_layers_of(config, "layer_types", "full_attention"), 0, 0][1] or None,
    }


def _hunyuan_experts(config: Config) -> Config:
    """The converter takes a list with each layer's value."""
    layers = config["num_hidden_layers"]
    if isinstance(config["moe_topk"], int):
        config["moe_topk"] = [config["moe_topk"]] * layers
    return {"moe_intermediate_size": [config["intermediate_size"]] * layers, "num_shared_expert": [1] * layers}


# By model type, the keys that its class in transformers takes for granted or derives. A config's own value wins.
IMPLIED: dict[str, Callable[[Config], Config]] = {
    "afmoe": lambda _: {"route_norm": True},
    "cohere2": lambda _: {"rotary_pct": 1.0},
    "dots1": lambda _: {"scoring_func": "sigmoid"},
    "falcon_h1": lambda config: {"head_dim": _head_size(config)},
    "glm": lambda config: {"layernorm_epsilon": config["rms_norm_eps"]},
    "glm_ocr_text": lambda _: {"partial_rotary_factor": 1.0},
    "hunyuan_v1_moe": _hunyuan_experts,
    "minimax_m2": lambda config: {
        "scoring_func": "sigmoid",
        "rotary_dim": int(_head_size(config) * config.get("partial_rotary_factor", 1)),
    },
    "modernbert": _modern_bert,
    "solar_open": lambda _: {"partial_rotary_factor": 1.0},
}


def _rename_layers(config: Config) -> None:
    """transformers 5 renames the layers of Mamba hybrids, and gives Nemotron's experts defaults even if it has none."""
    if config.get("model_type") == "granitemoehybrid" and config.get("layer_types"):
        config["layer_types"] = [MAMBA_LAYERS.get(kind, kind) for kind in config["layer_types"]]
    if config.get("model_type") == "nemotron_h" and (kinds := config.get("layers_block_type")):
        config["hybrid_override_pattern"] = "".join(NEMOTRON_LAYERS[MAMBA_LAYERS.get(kind, kind)] for kind in kinds)
        for key in () if "moe" in kinds else ("num_experts_per_tok", "n_routed_experts", "n_group", "topk_group"):
            config.pop(key, None)
    if sparse := _layers_of(config, "mlp_layer_types", "sparse"):
        config["first_k_dense_replace"] = sparse[0]


def _correct(config: Config) -> None:
    """Keys that transformers ignores, and that would mislead the converter."""
    if (
        config.get("model_type") == "falcon"
        and config.get("multi_query")
        and not config.get("new_decoder_architecture")
    ):
        config["num_kv_heads"] = 1
    if config.get("model_type") == "eurobert":
        config.pop("classifier_pooling", None)
    if "n_positions" in config:  # n_ctx is its older name
        config["n_ctx"] = config["n_positions"]


def _fill(config: Config, values: Config) -> None:
    config |= {key: value for key, value in values.items() if value is not None and config.get(key) is None}


def in_both_spellings(hparams: Config) -> Config:
    for config in (hparams, hparams.get("text_config") or {}):
        rope = config.get("rope_parameters") or {}
        _fill(config, {old: rope.get(new) for old, new in ROPE_KEYS.items()})
        if implied := IMPLIED.get(config.get("model_type", "")):
            _fill(config, implied(config))
        _rename_layers(config)
        _correct(config)
    return hparams


def complete_preprocessor(settings: Config) -> None:
    """Those that take a picture at any size now keep their limits on its area under `size`."""
    if "merge_size" in settings and isinstance(size := settings.get("size"), dict):
        _fill(settings, {"min_pixels": size.get("shortest_edge"), "max_pixels": size.get("longest_edge")})
