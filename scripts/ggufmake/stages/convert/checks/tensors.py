"""Checks on the source's tensors that need no knowledge of the architecture."""

import re
from typing import NoReturn

import torch

from ggufmake.errors import UserError
from ggufmake.source.snapshot import Snapshot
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


def require_head(snapshot: Snapshot, present: bool) -> None:
    """Without an output matrix llama.cpp takes the embedding for it, and says nothing."""
    config = snapshot.json("config.json")
    if not present and config.get("tie_word_embeddings", snapshot.text_config().get("tie_word_embeddings")) is False:
        raise UserError(
            "config.json's tie_word_embeddings is false, but the GGUF would have no lm_head.weight.",
            "The weights lack it, or llama.cpp always ties this architecture's. Use another checkpoint.",
        )


def parameters(weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """The tensors without the buffers and training heads that checkpoints carry along."""
    kept = {name: tensor for name, tensor in weights.items() if not NOT_A_PARAMETER.search(name)}
    for name, tensor in kept.items():
        if (
            name.endswith(("weight", "_proj"))
            and tensor.ndim > 1
            and (not tensor.is_floating_point() or tensor.element_size() < 2)
        ):
            raise UserError(f"The source is already quantized: {name} is {tensor.dtype}.", USE_ORIGINAL)
        if "lora_A" in name:
            raise UserError(
                f"{name} is part of an unmerged LoRA.", "Name the base model as `source` and the LoRA as `adapter`."
            )
    return kept
