"""The one way to load a source: with its adapter merged in, behind a safe view, and as transformers builds it."""

import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch

from ggufmake.errors import UserError
from ggufmake.llama.tree import Tree
from ggufmake.source import decoding, merge, prequantized, view, weights
from ggufmake.source.lora import Lora, mention_another_base
from ggufmake.source.prequantized import USE_ORIGINAL
from ggufmake.source.snapshot import Snapshot
from ggufmake.source.torch_model import TorchModel

NOT_A_PARAMETER = re.compile(
    r"(inv_freq|masked_bias|\b(attn|attention)\.bias|position_ids|causal_mask|(cos|sin)_cached|_extra_state)$"
    r"|^(v_head|value_head)\."
)


@dataclass(frozen=True)
class LoadedSource:
    view: Path
    weights: dict[str, torch.Tensor]
    torch_model: TorchModel


def parameters(tree: Tree, source: Snapshot, scratch: Path) -> dict[str, torch.Tensor]:
    """The tensors without the buffers and training heads that checkpoints carry along, and decoded if quantized."""
    kept = {name: tensor for name, tensor in weights.tensors(source).items() if not NOT_A_PARAMETER.search(name)}
    if settings := prequantized.settings(source.json("config.json")):
        kept = decoding.decoded(tree, settings, kept, Path(tempfile.mkdtemp(dir=scratch)))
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


def load(tree: Tree, source: Snapshot, adapter: Snapshot | None, name: str, rows: int, scratch: Path) -> LoadedSource:
    """`rows` is the size of the vocabulary. The result lives in `scratch`, and the converter takes `name` from it."""
    folder, tensors = view.create(source, scratch / "view" / name), parameters(tree, source, scratch)
    if adapter:
        mention_another_base(adapter, source)
        tensors = merge.merged(tensors, Lora.read(adapter, source, tensors), scratch)
    return LoadedSource(folder, tensors, TorchModel(tree, folder, tensors, rows))
