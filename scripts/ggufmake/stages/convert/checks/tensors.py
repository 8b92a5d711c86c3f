"""Checks on the source's tensors that need no knowledge of the architecture."""

import torch

from ggufmake.errors import UserError
from ggufmake.source.snapshot import Snapshot
from ggufmake.source.weights import is_finite, own_head


def require_finite(weights: dict[str, torch.Tensor], gguf_name: str, values: torch.Tensor) -> None:
    if is_finite(values) or (gguf_name.endswith(("put_min", "put_max")) and not values.isnan().any()):  # of clipping
        return
    name = next((name for name, tensor in weights.items() if not is_finite(tensor)), None)
    cause = f"The tensor {name} ({gguf_name} in the GGUF)" if name else f"Once converted, the tensor {gguf_name}"
    raise UserError(f"{cause} holds NaN or infinity.", "Fetch the weights again, or use an earlier checkpoint.")


def require_head(snapshot: Snapshot, weights: dict[str, torch.Tensor], present: bool) -> None:
    """Without an output matrix llama.cpp takes the embedding for it, and says nothing."""
    if not present and (name := own_head(weights)):
        raise UserError(
            f"{name} differs from the embedding, and llama.cpp always ties the two in this architecture.",
            "Train with the two tied (peft's ensure_weight_tying), or remove that tensor if it is a leftover.",
        )
    config = snapshot.json("config.json")
    if not present and config.get("tie_word_embeddings", snapshot.text_config().get("tie_word_embeddings")) is False:
        raise UserError(
            "config.json's tie_word_embeddings is false, but the GGUF would have no lm_head.weight.",
            "The weights lack it, or llama.cpp always ties this architecture's. Use another checkpoint.",
        )
