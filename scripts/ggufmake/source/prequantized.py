"""Which already quantized sources can be used, as far as their config.json tells."""

from collections.abc import Collection
from typing import Any

from ggufmake.errors import UserError

CONFIG_KEYS = ("quantization_config", "quantization", "compression_config")
USE_ORIGINAL = "Give the original, unquantized model as the source: quantizing twice loses quality."
FROM_BITSANDBYTES = (
    "Give the unquantized base model as `source`, and your LoRA as `adapter`. If there is only this checkpoint, "
    "load it with transformers, call model.dequantize() and save_pretrained(FOLDER), and give that folder."
)
COMPRESSED_FORMATS = ("float-quantized", "int-quantized", "naive-quantized", "pack-quantized")


def settings(config: dict[str, Any]) -> dict[str, Any]:
    found = (part.get(key) for part in (config, config.get("text_config") or {}) for key in CONFIG_KEYS)
    return next((each for each in found if each and isinstance(each, dict)), {})


def method(config: dict[str, Any]) -> str | None:
    return str(found.get("quant_method") or "an unnamed method").lower() if (found := settings(config)) else None


def _obstacle(found: dict[str, Any], name: str) -> str | None:
    if name == "gptq":
        is_plain = found.get("bits") in (2, 4, 8) and found.get("checkpoint_format", "gptq") in ("gptq", "gptq_v2")
        return None if is_plain and not found.get("dynamic") else "a GPTQ that has not 2, 4 or 8 bits throughout"
    if name == "compressed-tensors":
        is_plain = len(found.get("config_groups") or ()) == 1 and not found.get("transform_config")
        return None if is_plain and found.get("format") in COMPRESSED_FORMATS else f"this kind of {name}"
    return None if name in ("fp8", "mxfp4") else name


def require_readable(source: str, config: dict[str, Any], names: Collection[str]) -> None:
    name = method(config) or ("ModelOpt" if "hf_quant_config.json" in names else None)
    if name and (obstacle := _obstacle(settings(config), name)):
        is_bitsandbytes = name == "bitsandbytes" or "load_in_4bit" in settings(config)
        raise UserError(
            f"{source} is already quantized, by {obstacle}. ggufmake reads FP8, MXFP4, GPTQ and compressed-tensors.",
            FROM_BITSANDBYTES if is_bitsandbytes else USE_ORIGINAL,
        )


def growth(config: dict[str, Any]) -> float:
    """How many times larger its weights are once decoded, at most. Only MXFP4 is sure to fit bfloat16."""
    found = settings(config)
    groups = [group.get("weights") or {} for group in (found.get("config_groups") or {}).values()]
    bits = found.get("bits") or next((each.get("num_bits") for each in groups), None) or 8
    return 1 if not found else 4 if method(config) == "mxfp4" else 32 / bits
