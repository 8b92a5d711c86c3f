"""What the source computes, in float32. Its weights keep their own precision, and are widened a few rows at a time."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ggufmake.source.torch_model import TorchModel
from ggufmake.stages.convert.checks.outcome import NoReference


class Reference:
    """`own_code` builds the model where transformers cannot. It is not called before the model is needed."""

    def __init__(self, source: TorchModel, own_code: Callable[[], Any] | None = None) -> None:
        self.source, self._own_code = source, own_code
        self._other_rope: dict[str, Any] | None = None
        # What rounding has been shown to explain in this model.
        self.tolerance = 0.0
        self.remembered: dict[str, NDArray[np.float32]] = {}

    @property
    def exists(self) -> bool:
        return self.source.model is not None or bool(self._own_code)

    @cached_property
    def model(self) -> Any:
        if not self.exists:
            raise NoReference(self.source.unavailable)
        model = self._own_code() if self.source.model is None and self._own_code else self.source.model
        _compute_in_float32(model)
        return model

    @property
    def config(self) -> Any:
        return self.model.config.get_text_config()

    @contextmanager
    def with_rope(self, parameters: dict[str, Any]) -> Iterator[None]:
        """Meanwhile the layers that see the whole text have this rope."""
        rotary, config = self.source.rotary, copy.deepcopy(self.config)
        is_per_layer = "full_attention" in config.rope_parameters
        config.rope_parameters = config.rope_parameters | {"full_attention": parameters} if is_per_layer else parameters
        own, rotary.forward, self._other_rope = rotary.forward, type(rotary)(config).forward, parameters
        try:
            yield
        finally:
            rotary.forward, self._other_rope = own, None

    def logits_at(
        self, tokens: list[int], positions: list[int], sees: dict[str, torch.Tensor], rounded: bool = False
    ) -> NDArray[np.float32]:
        """`sees` says, for each type of layer, which tokens each one attends to."""
        masks = {kind: torch.where(seen, 0, torch.finfo(torch.float32).min)[None, None] for kind, seen in sees.items()}
        mask = masks if len(masks) > 1 else next(iter(masks.values()))
        given = {"position_ids": torch.tensor([positions]), "attention_mask": mask, "use_cache": False}
        with _temperature_by_position(self.model, positions):
            return self._run((tokens, positions), rounded, lambda: self.model(torch.tensor([tokens]), **given).logits)

    def outputs(self, tokens: Sequence[int], embeds: bool, rounded: bool = False) -> NDArray[np.float32]:
        def forward() -> torch.Tensor:
            ids, model = torch.tensor([tokens]), self.model
            if embeds:
                states = model.base_model(ids).last_hidden_state
                for matrix in self.source.dense_layers:  # they are linear, so it is all one that pooling comes first
                    states = states @ matrix.float().T
                return states
            if model.config.is_encoder_decoder and model.get_output_embeddings() is None:
                raise NoReference("it was saved without its head")
            if model.config.is_encoder_decoder:
                return model(ids, labels=ids, use_cache=False).logits
            if model.get_output_embeddings() is None:  # saved without its head, which llama.cpp takes to be tied
                return _linear(model.get_input_embeddings(), model(ids).last_hidden_state)
            return model(ids, use_cache=False).logits

        return self._run((tokens, embeds), rounded, forward)

    @contextmanager
    def computing(self, rounded: bool) -> Iterator[Any]:
        with torch.no_grad(), _rounding(self.model, rounded):
            yield self.model

    def _run(self, inputs: object, rounded: bool, forward: Callable[[], torch.Tensor]) -> NDArray[np.float32]:
        if (key := repr((inputs, rounded, self._other_rope))) not in self.remembered:
            with self.computing(rounded):
                self.remembered[key] = forward()[0].float().numpy()
        return self.remembered[key]


@contextmanager
def _temperature_by_position(model: Any, positions: list[int]) -> Iterator[None]:
    """Llama 4 sharpens its attention as a text grows, and transformers takes that from the count of tokens."""
    with ExitStack() as hooks:
        for layer in model.modules():
            if getattr(layer, "attn_temperature_tuning", False) and not layer.use_rope:
                scales = 1 + layer.attn_scale * ((torch.tensor(positions) + 1) // layer.floor_scale).log1p()[:, None]
                hooks.enter_context(layer.q_proj.register_forward_hook(lambda _, __, out, scales=scales: out * scales))
        yield


@contextmanager
def _rounding(model: Any, wanted: bool) -> Iterator[None]:
    """Rounds each matrix's input to the matrix's own type, as llama.cpp does.

    It rounds to float16 even in a float32 model, as when it looks up GELU in a table.
    """

    def hook(dtype: torch.dtype, _: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
        is_values = inputs and isinstance(inputs[0], torch.Tensor) and inputs[0].is_floating_point()
        return (inputs[0].to(dtype).float(), *inputs[1:]) if is_values else None

    with ExitStack() as hooks:
        for module in model.modules() if wanted else ():
            if types := [each.dtype for each in module.parameters(recurse=False) if each.ndim > 1]:
                narrow = torch.float16 if types[0].itemsize > 2 else types[0]
                hooks.enter_context(module.register_forward_pre_hook(partial(hook, narrow)))
        yield


def _linear(layer: Any, inputs: torch.Tensor) -> torch.Tensor:
    """With the weights on the left, and in pieces that fit the cache, a few tokens take half the time."""
    pieces, columns = (
        layer.weight.split(max(1, (1 << 19) // layer.weight.shape[1])),
        inputs.reshape(-1, inputs.shape[-1]).float().T,
    )
    result = (
        torch.cat([piece.float() @ columns for piece in pieces])
        .T.contiguous()
        .view(*inputs.shape[:-1], len(layer.weight))
    )
    return result if getattr(layer, "bias", None) is None else result + layer.bias.float()


def _widened(value: Any) -> Any:
    """A vision or audio part casts its input to the type of its weights."""
    return value.float() if isinstance(value, torch.Tensor) and value.is_floating_point() else value


def _widened_call(module: Any, forward: Any, *arguments: Any, **options: Any) -> Any:
    narrow = [(parameter, parameter.data) for parameter in module.parameters(recurse=False)]
    for parameter, data in narrow:
        parameter.data = data.float()
    try:
        return forward(*map(_widened, arguments), **options)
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
