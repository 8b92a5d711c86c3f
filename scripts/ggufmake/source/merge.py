"""Merges a LoRA into its base, one tensor at a time, to bytes that depend on neither the CPU nor the thread count."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from ggufmake import console
from ggufmake.source import weights
from ggufmake.source.lora import Lora, Tensors, Update

SLAB_WEIGHTS = 1 << 18


def merged(stored: Tensors, lora: Lora, scratch: Path) -> Tensors:
    """The base's tensors with the adapter's changes, at the base's types. The new ones are mapped from `scratch`."""
    result = dict(stored)
    if lora.tied:  # peft adapts only the one of the pair that the adapter names
        result[lora.tied[1]] = stored[lora.tied[0]]
    result |= {name: tensor.to(result[name].dtype) for name, tensor in lora.replacements.items()}
    progress = console.Progress(f"Merging {lora.source}", sum(result[name].numel() for name in lora.updates))

    def updated() -> Iterator[tuple[str, torch.Tensor]]:
        for name, update in lora.updates.items():
            yield name, _updated(result[name], update)
            progress.add(result[name].numel())

    result |= weights.on_disk(updated(), scratch / "merged")
    if lora.tied and lora.tied[1] not in stored and torch.equal(*(result[name] for name in lora.tied)):
        del result[lora.tied[1]]
    return result


def _on_a_grid(rows: torch.Tensor) -> NDArray[np.float64]:
    """Rounds each row to so few bits that a product of two rows is exact in float64, in any order of summing.

    That is 23 bits below the row's largest value at rank 128, about what float32 would keep.
    """
    values = rows.double().numpy()
    bits = (53 - (values.shape[1] - 1).bit_length()) // 2
    shift = bits - np.frexp(np.abs(values).max(axis=1, keepdims=True))[1]
    return np.ldexp(np.rint(np.ldexp(values, shift)), -shift)


def _updated(stored: torch.Tensor, update: Update) -> torch.Tensor:
    result = torch.empty_like(stored, memory_format=torch.contiguous_format)
    old, new = (stored.T, result.T) if update.transposed else (stored, result)
    a, b = torch.from_numpy(_on_a_grid(update.a.T)).T, torch.from_numpy(_on_a_grid(update.b))
    step = max(1, SLAB_WEIGHTS // old.shape[1])
    for start in range(0, len(old), step):
        rows = slice(start, start + step)
        # Separate NumPy steps, so that no compiler fuses the multiply with the add.
        values = (b[rows] @ a).numpy() * update.scale
        values += old[rows].double().numpy()
        if update.lengths is not None:
            lengths = np.sqrt(np.cumsum(values * values, axis=1)[:, -1:])  # unlike a sum, it has one order
            values *= update.lengths.reshape(-1, 1)[rows].double().numpy() / lengths
        new[rows] = torch.from_numpy(values.astype(np.float32))
    return result
