"""Decodes an already quantized source's weights, one at a time, and keeps each value exactly."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
lazy from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from ggufmake import console
from ggufmake.errors import UserError
from ggufmake.llama import converter
from ggufmake.llama.tree import Tree
from ggufmake.source import weights
from ggufmake.source.prequantized import USE_ORIGINAL

Tensors = dict[str, torch.Tensor]
Settings = dict[str, Any]
# These say how a GPU would round activations and its cache. llama.cpp keeps those exact.
NOT_OF_WEIGHTS = re.compile(r"[._](input_scale|activation_scale|input_zero_point|[kv]_scale)$")
OF_WEIGHTS = re.compile(r"\.(weight_(scale\w*|zero_point|g_idx|packed|shape)|qweight|qzeros|g_idx)$")
MXFP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.bfloat16)


def _unpacked(words: torch.Tensor, bits: int) -> torch.Tensor:
    """Each word of the last axis becomes its fields, the lowest first."""
    shifts = torch.arange(0, 8 * words.element_size(), bits, dtype=words.dtype)
    return ((words[..., None] >> shifts) & ((1 << bits) - 1)).flatten(-2)


def _as_float(scales: torch.Tensor) -> torch.Tensor:
    """A byte is a power of two."""
    return (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float()


def _of_weights(settings: Settings) -> Settings:
    return next((group["weights"] for group in settings.get("config_groups", {}).values()), {})


def _scaled(settings: Settings, values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """With one scale for the tensor, for each row, or for each block."""
    scales = _as_float(scales).reshape(*scales.shape, *[1] * (values.ndim - scales.ndim))
    block = settings.get("weight_block_size") or _of_weights(settings).get("block_structure") or ()
    for axis, size in zip((-2, -1), block, strict=False):
        scales = scales.index_select(axis, torch.arange(values.shape[axis]) // size)
    return values.float() * scales


def _gptq(settings: Settings, words: Any, zeros: Any, scales: Any, groups: Any) -> torch.Tensor:
    bits, groups = settings["bits"], groups.long()
    zeros = _unpacked(zeros, bits) + (settings.get("checkpoint_format", "gptq") == "gptq")  # it stores one less
    return (_unpacked(words.T, bits) - zeros[groups].T) * scales[groups].T.float()


def _packed(settings: Settings, words: Any, scales: Any, shape: Any, zeros: Any = None) -> torch.Tensor:
    (rows, columns), bits = shape.tolist(), _of_weights(settings)["num_bits"]
    groups = torch.arange(columns) // (_of_weights(settings).get("group_size") or columns)
    middle = 1 << (bits - 1) if zeros is None else _unpacked(zeros.T, bits).T[:rows, groups]
    return (_unpacked(words, bits)[:, :columns] - middle) * scales[:, groups].float()


def _mxfp4(_: Settings, blocks: Any, scales: Any) -> torch.Tensor:
    """A layer's experts, by input and then output, as transformers holds them."""
    experts = zip(blocks, _as_float(scales).bfloat16(), strict=True)
    return torch.stack([(MXFP4_VALUES[_unpacked(own, 4).int()] * by[..., None]).flatten(1).T for own, by in experts])


@dataclass(frozen=True)
class Format:
    """The endings of the stored tensors' names, in the order that `decode` takes them, and that of its result."""

    decode: Callable[..., torch.Tensor]
    parts: tuple[str, ...]
    optional: tuple[str, ...] = ()
    result: str = ".weight"


FORMATS = [
    Format(_packed, (".weight_packed", ".weight_scale", ".weight_shape"), optional=(".weight_zero_point",)),
    Format(_scaled, (".weight", ".weight_scale")),
    Format(_scaled, ("", "_scale_inv"), result=""),
    Format(_gptq, (".qweight", ".qzeros", ".scales", ".g_idx")),
    Format(_mxfp4, ("_blocks", "_scales"), result=""),
]


def _quantized(stored: Tensors) -> Iterator[tuple[str, Format, Tensors]]:
    for name in stored:
        for kind in (kind for kind in FORMATS if name.endswith(kind.parts[0])):
            stem = name.removesuffix(kind.parts[0])
            if all(stem + part in stored for part in kind.parts):
                names = (stem + part for part in (*kind.parts, *kind.optional))
                yield stem + kind.result, kind, {each: stored[each] for each in names if each in stored}


def _by_another(tree: Tree, settings: Settings, name: str, kind: Format, parts: Tensors) -> torch.Tensor:
    if kind.decode is not _mxfp4:
        return converter.dequantized(tree, settings, parts)[name]
    return convert_moe_packed_tensors(*parts.values())  # the converter never decodes these


def _narrowest(values: torch.Tensor) -> torch.Tensor:
    return narrow if torch.equal((narrow := values.bfloat16()).to(values.dtype), values) else values


def _checked(tree: Tree, settings: Settings, found: list[tuple[str, Format, Tensors]]) -> Iterator[tuple[str, Any]]:
    """Each must equal, to the bit, what an independent decoder makes of it."""
    progress = console.Progress("Decoding the quantized source", len(found))
    for name, kind, parts in found:
        try:
            values, expected = kind.decode(settings, *parts.values()), _by_another(tree, settings, name, kind, parts)
        except (AssertionError, IndexError, KeyError, NotImplementedError, RuntimeError, ValueError) as error:
            raise UserError(
                f"{name} is not quantized as config.json says ({type(error).__name__}: {error}).", USE_ORIGINAL
            ) from None
        if weights.is_finite(values) and not torch.equal(values, expected):
            raise UserError(f"Two decoders disagree on the values of the quantized {name}.", USE_ORIGINAL)
        yield name, _narrowest(values)
        progress.add()


def decoded(tree: Tree, settings: Settings, stored: Tensors, scratch: Path) -> Tensors:
    """The new tensors are mapped from `scratch`."""
    kept = {name: tensor for name, tensor in stored.items() if not NOT_OF_WEIGHTS.search(name)}
    found = list(_quantized(kept))
    used = {name for *_, parts in found for name in parts}
    plain = {name: tensor for name, tensor in kept.items() if name not in used}
    for name in filter(OF_WEIGHTS.search, plain):
        raise UserError(f"The source is already quantized, with a {name} that ggufmake cannot apply.", USE_ORIGINAL)
    return plain | weights.on_disk(_checked(tree, settings, found), scratch / "decoded")
