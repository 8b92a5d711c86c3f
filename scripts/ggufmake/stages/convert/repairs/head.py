"""Keeps an output matrix that differs from the embedding, where the converter takes the two for tied."""

import torch

from ggufmake.llama.abilities import Family
from ggufmake.llama.converter import Conversion
from ggufmake.llama.gguf_file import OUTPUT
from ggufmake.source.weights import own_head


def settle(conversion: Conversion, family: Family, weights: dict[str, torch.Tensor]) -> None:
    if (
        family.holds_a_head
        and not conversion.embeds
        and not conversion.has_tensor(OUTPUT)
        and (name := own_head(weights))
    ):
        conversion.add_tensor(OUTPUT, weights[name])
