"""Lets later rows of a matrix make up for the errors of earlier ones, as later columns do (the two sides of YAQA).

It pays for attention's queries and keys, where the rows of a head are felt in only a few directions.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ggufmake.stages.recipe.grid import Bytes

# Rows help only within a band. Each turn takes the costliest rows left in every run, and so some of every head.
BAND, RUN, TURNS = 128, 32, 8
DAMPING = 0.1


def moments(gradients: Tensor, weights: Tensor) -> Tensor:
    """For each band of rows, the weighted sum over tokens of the outer products of their gradients."""
    bands = gradients.unflatten(-1, (-1, math.gcd(gradients.shape[-1], BAND))).transpose(0, 1)
    return bands.mT @ (bands * weights[:, None])


def _arranged(matrices: Tensor, order: Tensor) -> Tensor:
    return matrices.take_along_dim(order[:, :, None], 1).take_along_dim(order[:, None], 2)


class Relay(NamedTuple):
    """For each band, its rows in `order`, and how far each is drawn by the errors of those in earlier turns."""

    order: Tensor
    pulls: Tensor

    @classmethod
    def fit(cls, moments: Tensor) -> "Relay":
        energy, size = moments.diagonal(dim1=1, dim2=2), moments.shape[1]
        ranks = energy.unflatten(1, (-1, RUN)).argsort(dim=-1, descending=True, stable=True)
        order = (ranks + torch.arange(0, size, RUN)[:, None]).mT.flatten(1)
        damped = _arranged(moments + (DAMPING * energy + 1e-6 * energy.mean() + 1e-30).diag_embed(), order).double()
        pulls, step = torch.zeros_like(moments), size // TURNS
        for start in range(step, size, step):
            best = torch.linalg.solve(damped[:, start:, start:], damped[:, start:, :start])
            pulls[:, start : start + step, :start] = best[:, :step]
        return cls(order, pulls)

    def exposure(self, moments: Tensor) -> float:
        """The share of the cost of independent errors that remains."""
        spread, arranged = torch.linalg.inv(torch.eye(self.order.shape[1]) + self.pulls), _arranged(moments, self.order)
        return float((spread * (arranged @ spread)).sum() / arranged.diagonal(dim1=1, dim2=2).sum().clamp(min=1e-30))

    def quantize(self, weights: Tensor, quantize: Callable[[Tensor], tuple[Bytes, Tensor]]) -> Bytes:
        bands, size = self.order.shape
        rows, step, pieces = self.order + size * torch.arange(bands)[:, None], size // TURNS, []
        errors = torch.empty(bands, size, weights.shape[1])
        for start in range(0, size, step):
            here = slice(start, start + step)
            drawn = self.pulls[:, here, :start] @ errors[:, :start]
            data, missed = quantize((weights[rows[:, here]] + drawn).flatten(0, 1))
            errors[:, here] = missed.reshape(drawn.shape) - drawn
            pieces.append(data.reshape(bands, step, -1))
        return np.concatenate(pieces, axis=1).reshape(len(weights), -1)[rows.flatten().argsort()]
