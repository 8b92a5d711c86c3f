"""What the source computes, in float32. Its weights keep their own precision, and are widened a few rows at a time."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ggufmake.source.torch_model import TorchModel
from ggufmake.stages.convert.checks.outcome import NotRun


class Reference:
    def __init__(self, source: TorchModel) -> None:
        if source.model is None:
            raise NotRun(source.unavailable)
        self.model = source.model
        _compute_in_float32(self.model)

    def sliding_window(self) -> int | None:
        config = self.model.config.get_text_config()
        slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
        return getattr(config, "sliding_window", None) if slides else None

    def outputs(self, tokens: Sequence[int], embeds: bool) -> NDArray[np.float32]:
        with torch.no_grad():
            ids, model = torch.tensor([tokens]), self.model
            if embeds:
                result = model.base_model(ids).last_hidden_state
            elif model is model.base_model:  # saved without its head, which llama.cpp takes to be tied
                result = _linear(model.get_input_embeddings(), model(ids).last_hidden_state)
            else:
                result = model(ids, use_cache=False).logits
        return result[0].float().numpy()


def _linear(layer: Any, inputs: torch.Tensor) -> torch.Tensor:
    pieces = layer.weight.split(max(1, (1 << 21) // layer.weight.shape[1]))
    result = torch.cat([torch.nn.functional.linear(inputs.float(), piece.float()) for piece in pieces], dim=-1)
    return result if getattr(layer, "bias", None) is None else result + layer.bias.float()


def _widened_call(module: Any, forward: Any, *arguments: Any, **options: Any) -> Any:
    narrow = [(parameter, parameter.data) for parameter in module.parameters(recurse=False)]
    for parameter, data in narrow:
        parameter.data = data.float()
    try:
        return forward(*arguments, **options)
    finally:
        for parameter, data in narrow:
            parameter.data = data


def _compute_in_float32(model: Any) -> None:
    for module in model.modules():
        if type(module) is torch.nn.Linear:
            module.forward = partial(_linear, module)
        elif isinstance(module, torch.nn.Embedding):
            module.register_forward_hook(lambda _module, _inputs, output: output.float())
        elif any(True for _ in module.parameters(recurse=False)):
            module.forward = partial(_widened_call, module, module.forward)
