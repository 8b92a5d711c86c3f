"""The source model as transformers builds it, run one layer at a time, with its matrices matched to the GGUF's.

Nothing here knows an architecture. One traced pass shows how the layers are called and which matrices share an input,
and a tensor is matched to a module by the values of its rows, however the converter has shuffled them.
"""

import ctypes
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
import xxhash
from torch import Tensor
from torch.nn import Module
from transformers.pytorch_utils import Conv1D

from ggufmake.errors import UserError
from ggufmake.llama.ggml import Ggml
from ggufmake.llama.gguf_file import EMBEDDING, OUTPUT, GgufFile

USE_STOCK = "Use a stock type for this model, with `imatrix: true`."
Forward = Callable[..., Any]


def trim_memory() -> None:
    """The rules tell glibc to keep freed memory, and its gaps would add up."""
    getattr(ctypes.CDLL(None), "malloc_trim", lambda _: None)(ctypes.c_size_t(0))


def matrix(module: Any) -> Tensor:
    """With one row for each output."""
    return module.weight.data.T if isinstance(module, Conv1D) else module.weight.data


@dataclass(frozen=True, eq=False)
class MatchedTensor:
    """Row r of the GGUF's tensor is row rows[r] of the module's matrix."""

    name: str
    module: Module
    rows: Tensor

    def assign(self, values: Tensor) -> None:
        weight: Any = self.module.weight
        weight.data = weight.data.clone()  # the old one may be mapped from the source
        matrix(self.module)[self.rows] = values.to(weight.dtype)


@dataclass
class InputGroup:
    """Matrices that read the same input. They share one Hessian."""

    modules: list[Module]
    tensors: list[MatchedTensor] = field(default_factory=list)
    adds_to_residual: bool = False


@dataclass
class Layer:
    module: Module
    call: tuple[tuple[Any, ...], dict[str, Any]]
    returns_tuple: bool
    groups: list[InputGroup]


class _ReachedError(Exception):
    def __init__(self, value: Tensor) -> None:
        self.value = value


@contextmanager
def replaced(forwards: Mapping[Module, Forward]) -> Iterator[None]:
    earlier = {module: module.forward for module in forwards}
    try:
        for module, forward in forwards.items():
            module.forward = forward
        yield
    finally:
        for module, forward in earlier.items():
            module.forward = forward


def input_of(module: Module, run: Callable[[], Any]) -> Tensor:
    """Runs only as far as that module."""

    def stop(value: Tensor, *_: Any, **__: Any) -> None:
        raise _ReachedError(value)

    try:
        with replaced({module: stop}):
            run()
    except _ReachedError as reached:
        return reached.value
    raise RuntimeError(f"{module} was never called")


@contextmanager
def watching(modules: Iterable[Module], see: Callable[[Module, Tensor, Tensor], Tensor | None]) -> Iterator[None]:
    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_hook(lambda seen, given, out: see(seen, given[0], out)))
        yield


def _row_keys(values: Tensor) -> list[int]:
    return [xxhash.xxh3_64_intdigest(row.data) for row in values.float().contiguous().numpy()]


class Network:
    def __init__(self, model: Any, base: GgufFile, ggml: Ggml, names: list[str], tokens: Tensor) -> None:
        """`names` are the tensors to match, and `tokens` is a batch of the shape that all must have."""
        self._model, self._base, self._ggml, self._tokens = model.requires_grad_(False), base, ggml, tokens
        self.embedding, self._head = model.get_input_embeddings(), model.get_output_embeddings()
        count = model.config.get_text_config().num_hidden_layers
        stacks = [module for module in model.modules() if isinstance(module, torch.nn.ModuleList)]
        stacks = [stack for stack in stacks if len(stack) == count]
        if self._head is None or not stacks:
            raise UserError("A recipe needs a model that predicts text through one stack of layers.", USE_STOCK)
        stack = max(stacks, key=lambda stack: sum(parameter.numel() for parameter in stack.parameters()))
        abilities = torch.cpu.get_capabilities()
        if not abilities.get("amx_bf16"):  # there it would round; elsewhere it only picks oneDNN's faster kernels
            torch.set_float32_matmul_precision("medium")
        self.fastest = torch.bfloat16 if abilities.get("avx512_bf16") else torch.float32
        # A model that was trained in bfloat16 tolerates it.
        self.dtype = self.fastest if self.embedding.weight.dtype == torch.bfloat16 else torch.float32
        with suppress(ValueError):
            model.set_attn_implementation("sdpa")
        inner = set(stack.parameters())
        self._vocabulary = {module.weight: module.weight.data for module in (self.embedding, self._head)}
        for parameter in model.parameters():
            if parameter not in inner:
                parameter.data = parameter.data.float()
        self.layers: list[Layer] = []
        self.is_tied, self._centres = OUTPUT not in base.tensors, False
        self._trace(list(stack))
        for number, layer in enumerate(self.layers):
            self._match(layer.groups, [name for name in names if name.startswith(f"blk.{number}.")])
        self.embedding_group, self.head_group = InputGroup([self.embedding]), InputGroup([self._head])
        self._match([self.embedding_group], [EMBEDDING])
        self._match([self.head_group], [EMBEDDING if self.is_tied else OUTPUT])

    def computing(self) -> Any:
        return torch.autocast("cpu", torch.bfloat16, self.dtype == torch.bfloat16, cache_enabled=False)

    @contextmanager
    def loaded(self, layer: Module) -> Iterator[None]:
        """Holds a layer's weights at working precision. Afterwards they are the source's again, mapped from disk."""
        stored = {parameter: parameter.data for parameter in layer.parameters()}
        for parameter, data in stored.items():
            parameter.data = data.to(self.dtype if data.ndim > 1 else torch.float32)
        try:
            yield
        finally:
            for parameter, data in stored.items():
                parameter.data = data
            trim_memory()

    def release_vocabulary(self) -> None:
        """Maps the embedding and the head from disk again. `finish` then runs only as far as the head's input."""
        for weight, data in self._vocabulary.items():
            weight.data = data

    def _trace(self, stack: list[Module]) -> None:
        def traced(module: Module, forward: Forward) -> Forward:
            def call(hidden: Tensor, *arguments: Any, **options: Any) -> Any:
                calls: list[tuple[Module, Tensor, Tensor]] = []
                matrices = [inner for inner in module.modules() if isinstance(inner, torch.nn.Linear | Conv1D)]
                with self.loaded(module), self.computing(), watching(matrices, lambda *seen: calls.append(seen)):
                    result = forward(hidden, *arguments, **options)
                is_tuple = isinstance(result, tuple)
                if outputs and outputs.pop() is not hidden:
                    raise UserError("A recipe needs each layer to read the output of the one before.", USE_STOCK)
                outputs.append(result[0] if is_tuple else result)
                self.layers.append(
                    Layer(module, (arguments, options), is_tuple, _input_groups(calls, outputs[0] - hidden))
                )
                return result

            return call

        outputs: list[Tensor] = []
        tracers = {module: traced(module, module.forward) for module in stack}
        with replaced(tracers), watching([self._head], lambda _, __, logits: outputs.append(logits)):
            logits = self._model(self._tokens, use_cache=False).logits
        # Softmax ignores what all logits have in common, unless the model caps them first.
        self._centres = not self.is_tied and torch.equal(logits, outputs[-1])

    def _match(self, groups: list[InputGroup], names: list[str]) -> None:
        places = [
            (group, module, {key: row for row, key in enumerate(_row_keys(matrix(module)))})
            for group in groups
            for module in group.modules
        ]
        for name in names:
            keys = _row_keys(self._stored(name))
            for group, module, rows in places:
                if all(key in rows for key in keys):
                    group.tensors.append(MatchedTensor(name, module, torch.tensor([rows[key] for key in keys])))
                    break

    def _stored(self, name: str) -> Tensor:
        values = torch.from_numpy(self._ggml.dequantize(self._base.tensors[name].type, self._base.data(name)))
        self._base.release(name)
        return values

    def weights(self, name: str) -> Tensor:
        """The values to aim for. The output's rows can share a large part that changes no probability."""
        values = self._stored(name)
        return values.sub_(values.mean(dim=0)) if name == OUTPUT and self._centres else values

    def begin(self, tokens: Tensor) -> Tensor:
        return input_of(self.layers[0].module, lambda: self._model(tokens, use_cache=False))

    def step(self, layer: Layer, hidden: Tensor) -> Tensor:
        with self.computing():
            result = layer.module(hidden, *layer.call[0], **layer.call[1])
        return result[0] if layer.returns_tuple else result

    def finish(self, hidden: Tensor) -> Tensor:
        """The logits, from the output of the last layer."""
        result = (hidden,) if self.layers[-1].returns_tuple else hidden
        with replaced({layer.module: lambda *_, **__: result for layer in self.layers}):
            return self._model(self._tokens, use_cache=False).logits


def _input_groups(calls: list[tuple[Module, Tensor, Tensor]], added: Tensor) -> list[InputGroup]:
    """In the order of their use. A matrix that does not see every token just once, such as an expert's, has none."""
    modules, by_input = [module for module, _, _ in calls], dict[int, InputGroup]()
    outputs = {module: output for module, _, output in calls}
    for module, given, _ in calls:
        if modules.count(module) == 1 and given.shape[:-1] == added.shape[:-1]:
            by_input.setdefault(id(given), InputGroup([])).modules.append(module)
    groups = list(by_input.values())
    writers = [group for group in groups if len(group.modules) == 1 and outputs[group.modules[0]].shape == added.shape]
    if writers and (sum(outputs[group.modules[0]].float() for group in writers) - added).norm() < 0.02 * added.norm():
        for group in writers:
            group.adds_to_residual = True
    return groups
