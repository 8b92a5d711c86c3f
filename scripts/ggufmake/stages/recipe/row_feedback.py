"""Lets later rows of a matrix make up for the errors of earlier ones, as later columns do (the two sides of YAQA).

It pays for attention's queries and keys, because the Fisher matrix of a head's outputs has a low rank.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ggufmake.stages.recipe.grid import Bytes

# The Fisher matrix is taken as block diagonal, in bands of rows. A band is rounded in TURNS steps. Each takes the
# costliest rows left in every RUN of rows, and so some of every head.
BAND, RUN, TURNS = 128, 32, 8
DAMPING = 0.1


def output_fisher(gradients: Tensor, weights: Tensor) -> Tensor:
    """The Fisher matrix of each band of rows: the weighted sum over tokens of the outer products of their gradients."""
    bands = gradients.unflatten(-1, (-1, math.gcd(gradients.shape[-1], BAND))).transpose(0, 1)
    return bands.mT @ (bands * weights[:, None])


def _arranged(matrices: Tensor, order: Tensor) -> Tensor:
    return matrices.take_along_dim(order[:, :, None], 1).take_along_dim(order[:, None], 2)


class RowFeedback(NamedTuple):
    """For each band, its rows in `order`, and how far each is moved by the errors of those in earlier turns."""

    order: Tensor
    feedback: Tensor

    @classmethod
    def fit(cls, fisher: Tensor) -> RowFeedback:
        diagonal, size = fisher.diagonal(dim1=1, dim2=2), fisher.shape[1]
        ranks = diagonal.unflatten(1, (-1, RUN)).argsort(dim=-1, descending=True, stable=True)
        order = (ranks + torch.arange(0, size, RUN)[:, None]).mT.flatten(1)
        damped = _arranged(fisher + (DAMPING * diagonal + 1e-6 * diagonal.mean() + 1e-30).diag_embed(), order).double()
        feedback, step = torch.zeros_like(fisher), size // TURNS
        for start in range(step, size, step):
            best = torch.linalg.solve(damped[:, start:, start:], damped[:, start:, :start])
            feedback[:, start : start + step, :start] = best[:, :step]
        return cls(order, feedback)

    def arrays(self) -> dict[str, Tensor]:
        """Under the names that the sensitivities' file has for them."""
        return {"order": self.order, "pulls": self.feedback}

    @classmethod
    def stored_in(cls, arrays: dict[str, Tensor]) -> RowFeedback | None:
        return cls(arrays["order"], arrays["pulls"]) if "pulls" in arrays else None

    def remaining_cost(self, fisher: Tensor) -> float:
        """The share of the cost of independent errors that remains."""
        spread = torch.linalg.inv(torch.eye(self.order.shape[1]) + self.feedback)
        arranged = _arranged(fisher, self.order)
        return float((spread * (arranged @ spread)).sum() / arranged.diagonal(dim1=1, dim2=2).sum().clamp(min=1e-30))

    def quantize(self, weights: Tensor, quantize: Callable[[Tensor], tuple[Bytes, Tensor]]) -> Bytes:
        bands, size = self.order.shape
        rows, step, pieces = self.order + size * torch.arange(bands)[:, None], size // TURNS, []
        errors = torch.empty(bands, size, weights.shape[1])
        for start in range(0, size, step):
            here = slice(start, start + step)
            correction = self.feedback[:, here, :start] @ errors[:, :start]
            data, residuals = quantize((weights[rows[:, here]] + correction).flatten(0, 1))
            errors[:, here] = residuals.reshape(correction.shape) - correction
            pieces.append(data.reshape(bands, step, -1))
        return np.concatenate(pieces, axis=1).reshape(len(weights), -1)[rows.flatten().argsort()]
