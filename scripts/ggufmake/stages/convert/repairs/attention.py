"""Tells llama.cpp what its converter leaves out about far tokens: which layers have a window, and an unusual rope."""

import math
from dataclasses import replace

import torch

from ggufmake.llama.abilities import Family
from ggufmake.llama.converter import Conversion
from ggufmake.llama.gguf_file import LONG_ROPE, ROPE_FACTORS, SHORT_ROPE
from ggufmake.source.torch_model import TorchModel
from ggufmake.stages.convert.checks.expectations import LostRope

# llama.cpp's YaRN has these fixed for most families, whatever the file says.
USUAL_YARN = {"beta_fast": 32, "beta_slow": 1, "truncate": True}


def settle_windows(conversion: Conversion, family: Family, source: TorchModel) -> None:
    key = f"{conversion.architecture}.attention.sliding_window_pattern"
    kinds = getattr(source.text_config, "layer_types", None) or []
    if not kinds or not {*kinds} <= {"sliding_attention", "full_attention"} or isinstance(conversion.get(key), list):
        return
    wanted = [kind == "sliding_attention" for kind in kinds]
    assumed = family.default_windows(len(kinds))
    # A number in the file would replace the family's period, so with one the list is always the safer.
    if assumed and (wanted != assumed or conversion.get(key) not in (None, family.window_period)):
        conversion.set(key, wanted)


def settle_rope_sections(conversion: Conversion, source: TorchModel) -> None:
    """A vision model turns some frequencies by a picture's rows, and some by its columns. Its class has a default."""
    key, sections = f"{conversion.architecture}.rope.dimension_sections", getattr(source.rotary, "mrope_section", None)
    if sections and not conversion.get(key):
        conversion.set(key, [*sections, 0][:4])


def settle_rope(conversion: Conversion, family: Family, source: TorchModel) -> LostRope | None:
    """Any fixed rope is a factor on each frequency and one on the attention, which some families can take as such.

    Returns the setting that no file of this family can carry, if there is one.
    """
    rope = getattr(source.text_config, "rope_parameters", None) or {}
    is_per_layer, rope = "full_attention" in rope, rope.get("full_attention") or rope
    kind, prefix = rope.get("rope_type"), f"{conversion.architecture}.rope."
    if not (kind and source.rotary) or conversion.has_tensor(ROPE_FACTORS) or conversion.has_tensor(LONG_ROPE):
        return None
    attention_scale = float(getattr(source.rotary, "full_attention_" * is_per_layer + "attention_scaling", 1))
    if is_per_layer:  # a tensor of factors would apply to every layer
        family = replace(family, takes_rope_factors=False, takes_a_long_rope=False)
    if kind in ("linear", "yarn") and rope.get("factor") and not conversion.get(prefix + "scaling.type"):
        conversion.set(prefix + "scaling.type", kind)
        conversion.set(prefix + "scaling.factor", float(rope["factor"]))
        conversion.set(prefix + "scaling.original_context_length", rope.get("original_max_position_embeddings"))
    unusual = [key for key, usual in USUAL_YARN.items() if rope.get(key) not in (None, usual)]

    if kind == "longrope" and family.takes_a_long_rope:
        conversion.add_tensor(LONG_ROPE, torch.tensor(rope["long_factor"]).float())
        conversion.add_tensor(SHORT_ROPE, torch.tensor(rope["short_factor"]).float())
        conversion.set(prefix + "scaling.original_context_length", int(rope["original_max_position_embeddings"]))
        conversion.set(prefix + "scaling.attn_factor", attention_scale)
    elif (kind in ("llama3", "proportional") or (kind == "yarn" and unusual)) and family.takes_rope_factors:
        frequencies = source.rotary.inv_freq.double()
        plain = conversion.get(prefix + "freq_base") ** -(torch.arange(len(frequencies)).double() / len(frequencies))
        conversion.add_tensor(ROPE_FACTORS, (plain / frequencies).clamp(max=1e30).float())
        for key in conversion.names(prefix + "scaling."):
            if not key.endswith("original_context_length"):
                conversion.set(key, None)
        conversion.set(prefix + "scaling.attn_factor", attention_scale)
    elif kind == "yarn":
        _settle_yarn_scale(conversion, prefix + "scaling.", attention_scale)
        return LostRope(f"YaRN's {unusual[0]}", rope | USUAL_YARN) if unusual else None
    elif kind in ("llama3", "proportional", "longrope"):
        return LostRope(f"the {kind} rope", rope | {"rope_type": "default"})
    return None


def _settle_yarn_scale(conversion: Conversion, prefix: str, wanted: float) -> None:
    """llama.cpp derives the attention's scale from YaRN's factor, unless the family has a rule of its own."""
    factor = conversion.get(prefix + "factor")
    if factor and conversion.get(prefix + "yarn_log_multiplier") is None and not conversion.get(prefix + "attn_factor"):
        derived = 1 + 0.1 * math.log(max(factor, 1))
        if not math.isclose(wanted, derived, rel_tol=1e-4):
            conversion.set(prefix + "attn_factor", wanted / derived)
