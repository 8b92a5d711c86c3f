"""A tiny model of any class that transformers has, made by shrinking its default config."""

import json
import re
from functools import partial

import torch
import transformers
from transformers.models.auto import feature_extraction_auto, image_processing_auto

import families
import tiny_models
from shrunken_settings import BEFORE, PREPROCESSORS, SETTINGS, SPECIAL_TOKENS

MOST_WEIGHTS, MOST_LAYERS, HEADS = 10**8, 4, 4
WIDTHS = ("hidden_size", "n_embd", "d_model", "embed_dim", "dim")
HEAD_COUNTS = ("num_attention_heads", "n_head", "n_heads", "num_heads", "encoder_attention_heads")
LAYER_COUNTS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "depth", "encoder_layers")
# The most that a setting may be, by the pattern of its name.
LIMITS = {
    r".*intermediate_(size|dim).*|.*ffn_(hidden_size|dim).*|n_inner|d_ff|hidden_dim|.*lora_rank": 128,
    r"(n|num|moe_num)_(local_|routed_)?experts": 8,
    r"num_experts_per_tok(en)?|moe_k|moe_topk|top_k_experts": 2,
    r"n_group|topk_group|num_expert_group|num_dense_layers|n_groups|mamba_n_groups": 1,
    r"linear_num_(key_|value_)?heads|index_n_heads": HEADS,
    r"num_decoder_layers": MOST_LAYERS,
    r"num_nextn_predict_layers|num_mtp_layers|mtp_num_hidden_layers": 0,
}
MAMBA_HEADS = (("mamba_n_heads", "mamba_d_head"), ("mamba_num_heads", "mamba_head_dim"))
AS_RELEASED = {
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
    "norm_topk_prob": True,
    "vision_use_head": False,
}
AS_WIDE_AS_THE_TEXT = ("out_hidden_size", "text_hidden_size")


def _kept_layers(settings, count):
    """The first few, and the first of each further kind."""
    lists = [value for value in settings.values() if isinstance(value, list | tuple) and len(value) == count]
    kinds = [repr([each[layer] for each in lists if len({*map(repr, each)}) < 5]) for layer in range(count)]
    special = {int(layer): own for layer, own in (settings.get("per_layer_config") or {}).items()}
    kinds = [kind + repr(special.get(layer)) for layer, kind in enumerate(kinds)]
    return range(max(min(count, MOST_LAYERS), min(12, 1 + max(map(kinds.index, kinds), default=0))))


def _shrink(config, rows):
    settings = {key: value for key, value in config.to_dict().items() if not key.startswith("_")}
    for key in getattr(config, "sub_configs", ()):
        if isinstance(inner := getattr(config, key, None), transformers.PreTrainedConfig):
            settings[key] = _shrink(inner, rows)
    numbers = {key: value for key, value in settings.items() if type(value) is int}
    width, heads, layers = (
        next((key for key in names if key in numbers), None) for names in (WIDTHS, HEAD_COUNTS, LAYER_COUNTS)
    )
    if width and heads:  # a head keeps its size, on which the rope's settings depend
        scale = min(HEADS, numbers[heads]) / numbers[heads]
        settings[heads] = round(scale * numbers[heads])
        settings[width] = settings[heads] * min(
            128 if "rope_parameters" in settings else 32, max(16, numbers[width] // numbers[heads] // 8 * 8)
        )
        for key in (key for key in numbers if re.fullmatch(r".*(key_value|kv)_heads|swa_num_attention_heads", key)):
            settings[key] = settings[heads] if numbers[key] >= numbers[heads] else min(numbers[key], 2)
    elif width:
        settings[width] = min(numbers[width], 128)
    if layers:
        kept = len(_kept_layers(settings, numbers[layers]))
        for key, value in settings.items():
            if isinstance(value, list | tuple) and len(value) == numbers[layers]:
                settings[key] = value[:kept]
        settings[layers] = kept
        if "first_k_dense_replace" in settings and "mlp_layer_types" not in settings:
            settings["first_k_dense_replace"] = 1
        if special := settings.get("per_layer_config"):
            settings["per_layer_config"] = {layer: own for layer, own in special.items() if int(layer) < kept}
    for count, size in MAMBA_HEADS:
        if count in numbers and width:
            settings[size] = 32
            settings[count] = settings[width] * (settings.get("mamba_expand") or settings.get("expand") or 2) // 32
    for key, value in numbers.items():
        limits = [most for pattern, most in LIMITS.items() if re.fullmatch(pattern, key)]
        settings[key] = min([settings[key], *limits])
        if re.fullmatch(r"(unpadded_)?vocab_size(_per_layer_input)?", key):
            settings[key] = rows
        elif re.search(r"token_(id|index)$", key) and value >= rows:
            settings[key] = rows - 1
    if width and settings.get("intermediate_size") == settings[width]:  # in a projector, llama.cpp would swap the two
        settings["intermediate_size"] = 96
    return settings | {key: value for key, value in AS_RELEASED.items() if key in settings}


def _updated(settings, changes):
    nested = {
        key: _updated(settings[key], value)
        for key, value in changes.items()
        if key.endswith("_config") and settings.get(key)
    }
    return settings | changes | nested


def _settings(kind, rows):
    """For a config's class. A model made of parts takes the special settings of each."""
    own = SETTINGS.get(kind.model_type, {})
    settings = _shrink(kind(**BEFORE.get(kind.model_type, {})), rows)
    parts = {key: part for key, part in settings.items() if isinstance(part, dict) and "model_type" in part}
    settings |= {key: _updated(part, SETTINGS.get(part["model_type"], {})) for key, part in parts.items()}
    for part in (settings[key] for key in parts if "text_config" in settings):
        part.update({key: settings["text_config"]["hidden_size"] for key in AS_WIDE_AS_THE_TEXT if key in part})
    return _updated(settings, own)


def _randomise(model):
    """Each matrix keeps the size of its input, and no norm or bias is left at its neutral value."""
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        if parameter.is_floating_point():
            noise = torch.randn(parameter.shape, generator=generator)
            inputs = (
                parameter.shape[-1]
                if parameter.ndim < 4 and parameter.ndim
                else parameter[0].numel()
                if parameter.ndim
                else 1
            )
            parameter.data = noise / inputs**0.5 if parameter.ndim > 1 else parameter.data + noise / 8


def _fitting(name, tower):
    """A preprocessor's settings that must agree with the vision config."""
    usual = getattr(transformers, name)().to_dict()
    pairs = {
        "patch_size": "patch_size",
        "merge_size": "spatial_merge_size",
        "temporal_patch_size": "temporal_patch_size",
    }
    pairs["feature_size"] = "num_mel_bins"
    settings = {key: tower[own] for key, own in pairs.items() if own in tower and isinstance(usual.get(key), int)}
    if "height" in (usual.get("size") or ()) and isinstance(side := tower.get("image_size"), int):
        settings["size"] = {"height": side, "width": side}
    return settings


def _save_preprocessors(folder, config):
    kind, parts = config.model_type, config.to_dict()
    tower = (parts.get("audio_config") or {}) | (parts.get("vision_config") or {})
    named = next(iter((image_processing_auto.IMAGE_PROCESSOR_MAPPING_NAMES.get(kind) or {}).values()), None)
    usual = [(name, {}) for name in (named, feature_extraction_auto.FEATURE_EXTRACTOR_MAPPING_NAMES.get(kind)) if name]
    saved = {}
    for name, settings in PREPROCESSORS.get(kind, usual):
        saved = json.loads(getattr(transformers, name)(**_fitting(name, tower) | settings).to_json_string()) | saved
    if saved:
        tiny_models.write_json(folder / "preprocessor_config.json", saved)


def _tokenizer(kind):
    if kind in ("roberta", "modernbert"):
        return families.byte_level_with_ends
    if kind == "xlm-roberta":
        return families.unigram_with_ends
    if kind.endswith("bert") and kind != "eurobert":
        return families.wordpiece
    if re.search("gemma|zaya|^phi3|^phimoe|^jamba|^t5|^u?mt5", kind):
        return partial(families.pieces, style="never" if "gemma" in kind else "legacy", files=["tokenizer.json"])
    return partial(families.byte_level, special=(*families.CHAT_TOKENS, *SPECIAL_TOKENS.get(kind, ())))


def save(folder, name, **changes):
    builder = getattr(transformers, name)
    kind = builder.config_class
    if name.endswith("ForSequenceClassification"):  # only a reranker, with one label, can be converted
        changes |= {"id2label": {0: "score"}, "label2id": {"score": 0}}
    if name.endswith("Model") and not name.endswith("HeadModel"):  # it is saved without a head
        changes |= {"tie_word_embeddings": True}
    if name == "Gemma3TextModel":  # the converter takes it for EmbeddingGemma
        changes |= {"use_bidirectional_attention": True}
    config = kind(**_updated(_settings(kind, _tokenizer(kind.model_type)(folder)), changes))
    with torch.device("meta"):
        if (count := builder(config).num_parameters()) > MOST_WEIGHTS:
            raise ValueError(f"it still has {count:,} weights when shrunk")
    model = builder(config).eval()
    _randomise(model)
    model.save_pretrained(folder)
    _save_preprocessors(folder, config)
    return model
