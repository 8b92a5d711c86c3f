"""Keeps what the converter would lose of a model's head."""

import torch

from ggufmake.llama.abilities import Family
from ggufmake.llama.converter import Conversion
from ggufmake.llama.gguf_file import OUTPUT
from ggufmake.source.torch_model import TorchModel
from ggufmake.source.weights import own_head

LAST_T5_NORM = "decoder.final_layer_norm.weight"


def settle(conversion: Conversion, family: Family, weights: dict[str, torch.Tensor]) -> None:
    """An output matrix that differs from the embedding, where the converter takes the two for tied."""
    if (
        family.holds_a_head
        and not conversion.embeds
        and not conversion.has_tensor(OUTPUT)
        and (name := own_head(weights))
    ):
        conversion.add_tensor(OUTPUT, weights[name])


def with_output_scale(weights: dict[str, torch.Tensor], source: TorchModel) -> dict[str, torch.Tensor]:
    """The first T5s scale what enters their head, and llama.cpp does not. The norm before it can take that scale."""
    config = source.text_config
    if LAST_T5_NORM not in weights or not getattr(config, "scale_decoder_outputs", False):
        return weights
    return weights | {LAST_T5_NORM: weights[LAST_T5_NORM].float() * config.d_model**-0.5}
