"""Lays a file's matrices out by layer and kind, shaded by their error."""

import math
import re
from dataclasses import dataclass

from ggufmake.measurements import TensorStats

IN_A_LAYER = re.compile(r"blk\.(\d+)\.(.+)")
# The same scale for every file, so that their maps compare.
PALEST, DARKEST = 0.003, 0.5


@dataclass(frozen=True)
class TensorMap:
    kinds: list[str]
    layers: dict[int, dict[str, TensorStats]]
    others: list[TensorStats]


def lay_out(tensors: list[TensorStats]) -> TensorMap:
    """Norms and biases are left out: they are never quantized."""
    layers: dict[int, dict[str, TensorStats]] = {}
    others = []
    for tensor in (tensor for tensor in tensors if len(tensor["shape"]) > 1):
        if place := IN_A_LAYER.fullmatch(tensor["name"]):
            layers.setdefault(int(place[1]), {})[place[2].removesuffix(".weight")] = tensor
        else:
            others.append(tensor)
    kinds = sorted({kind for layer in layers.values() for kind in layer})
    return TensorMap(kinds, dict(sorted(layers.items())), others)


def shade(error: float) -> str:
    """A CSS colour that black text stays legible on."""
    depth = math.log(min(max(error, PALEST), DARKEST) / PALEST) / math.log(DARKEST / PALEST)
    return f"hsl({65 - 60 * depth**2:.0f} 90% {98 - 36 * depth:.0f}%)"
