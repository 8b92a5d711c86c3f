"""Checks on the source's tensors that need no knowledge of the architecture."""

import re
from typing import NoReturn

import torch

from ggufmake.errors import UserError
from ggufmake.source.support import USE_ORIGINAL

NOT_A_PARAMETER = re.compile(
    r"(inv_freq|masked_bias|\b(attn|attention)\.bias|position_ids|causal_mask|(cos|sin)_cached|_extra_state)$"
    r"|^(v_head|value_head)\."
)


def is_finite(tensor: torch.Tensor) -> bool:
    if not tensor.is_floating_point() or not tensor.numel():
        return True
    return all(bool(bound.isfinite()) for bound in torch.aminmax(tensor))  # NaN wins both, in one fast pass


def refuse_non_finite(weights: dict[str, torch.Tensor], gguf_name: str) -> NoReturn:
    name = next((name for name, tensor in weights.items() if not is_finite(tensor)), None)
    cause = f"The tensor {name} ({gguf_name} in the GGUF)" if name else f"Once converted, the tensor {gguf_name}"
    raise UserError(f"{cause} holds NaN or infinity.", "Fetch the weights again, or use an earlier checkpoint.")


def parameters(weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """The tensors without the buffers and training heads that checkpoints carry along."""
    kept = {name: tensor for name, tensor in weights.items() if not NOT_A_PARAMETER.search(name)}
    for name, tensor in kept.items():
        if (
            name.endswith("weight")
            and tensor.ndim > 1
            and (not tensor.is_floating_point() or tensor.element_size() < 2)
        ):
            raise UserError(f"The source is already quantized: {name} is {tensor.dtype}.", USE_ORIGINAL)
        if "lora_A" in name:
            raise UserError(f"{name} is part of an unmerged LoRA.", "Merge it with peft's merge_and_unload() first.")
    return kept
