"""Rounds a matrix one column at a time, and lets the later columns make up for each error (GPTQ, in its LDL form)."""

import os

import numpy as np
import torch

from ggufmake.ggml import Ggml
from ggufmake.recipe import grid as grids
from ggufmake.recipe.grid import Bytes, Grid

K = lambda name, default: type(default)(os.environ.get(name, default))
# The scales of this many columns are fixed at a time, once the columns before them have been made up for.
SPAN = K("SPAN", 256)
STRIDE = 32
# Few samples show correlations that other text lacks. They are damped by this, times the columns per sample.
DAMPING = K("DAMP", 1.0)
LEAST_DAMPING = K("LEAST", 0.02)


class Metric:
    """What an error in each column costs, given the second moments of a matrix's inputs.

    In `order`, the damped moments are feedback @ diag(pivots) @ feedback.T, with `feedback` unit upper triangular.
    """

    def __init__(self, moments: torch.Tensor, mean: torch.Tensor, samples: int) -> None:
        width, self.energy = len(moments), moments.diagonal().clone()
        self.energy += 1e-6 * self.energy.median() + 1e-30
        # Columns that cost most go first, while there are many others left to make up for them.
        spans = sorted(torch.arange(width).split(SPAN), key=lambda span: -float(self.energy[span].mean()))
        self.spans = [span[self.energy[span].argsort(descending=True, stable=True)] for span in spans]
        self.order = torch.cat(self.spans)
        backwards = self.order.flip(0)
        spread = (self.energy - mean * mean).clamp(min=1e-3 * self.energy)[backwards]
        damped = moments[backwards][:, backwards]
        damping = LEAST_DAMPING + DAMPING * width / samples
        for _ in range(8):
            damped.diagonal().add_(damping * spread)
            lower, failed = torch.linalg.cholesky_ex(damped)
            if not failed:
                break
            damping *= 4
        else:
            raise FloatingPointError("the activations are not finite")
        root = lower.diagonal().flip(0)
        self.feedback, self.pivots = lower.flip(0, 1).div_(root), root * root
        self.importance = torch.empty(width).index_copy_(0, self.order, self.pivots)

    def _unmixed(self, columns: torch.Tensor) -> torch.Tensor:
        return torch.linalg.solve_triangular(self.feedback, columns[self.order], upper=True, unitriangular=True)

    def exposure(self, inputs: torch.Tensor) -> torch.Tensor:
        """For each input, the squared length of the part that meets the errors which remain after compensation."""
        return self._unmixed(inputs.T).square().sum(dim=0)

    def solve(self, columns: torch.Tensor) -> torch.Tensor:
        scaled = self._unmixed(columns) / self.pivots[:, None]
        ordered = torch.linalg.solve_triangular(self.feedback.T, scaled, upper=False, unitriangular=True)
        return torch.empty_like(columns).index_copy_(0, self.order, ordered)


def quantize(ggml: Ggml, kind: str, weights: torch.Tensor, metric: Metric) -> Bytes:
    if not (grid := grids.of(ggml, kind)):
        return grids.encode(ggml, kind, weights.numpy(), metric.energy.numpy())
    out = np.empty((len(weights), ggml.row_bytes(kind, weights.shape[1])), np.uint8)
    errors, start = weights.T[metric.order].contiguous(), 0  # a column is replaced by its error once it is rounded
    for span in metric.spans:
        here, first = slice(start, start + len(span)), int(span.min())
        feedback, natural = metric.feedback[here, here].contiguous(), span.argsort()
        owed = metric.feedback[:start, here].T @ errors[:start]
        wanted = errors[here] + torch.linalg.solve_triangular(feedback.T, owed, upper=False, unitriangular=True)
        data = grids.encode(ggml, kind, wanted[natural].T.contiguous().numpy(), metric.pivots[here][natural].numpy())
        low, high = (torch.from_numpy(bound).T[span - first].contiguous() for bound in grid.bounds(data))
        levels, values = _round(grid, wanted, low, high - low, feedback)
        errors[here] -= values
        out[:, ggml.row_bytes(kind, first) :][:, : data.shape[1]] = grid.pack(data, levels[natural].numpy())
        start = here.stop
    return out


def _round(
    grid: Grid, wanted: torch.Tensor, low: torch.Tensor, reach: torch.Tensor, feedback: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row of the arguments is a column of weights. Returns their levels and values."""
    top, marks = len(grid.marks) - 1, torch.from_numpy(grid.marks)
    borders, unit = (marks[1:] + marks[:-1]) / 2, reach / top if grid.is_even else reach
    density, goal = torch.where(unit != 0, 1 / unit, 0), wanted - low
    levels, errors, pulls = torch.empty_like(goal), torch.empty_like(goal), feedback.T.contiguous()
    for start in range(0, len(goal), STRIDE):
        aims = torch.addmm(goal[start : start + STRIDE], pulls[start : start + STRIDE, :start], errors[:start])
        for column, aim in enumerate(aims, start):
            place = aim.addmv_(errors[start:column].T, pulls[column, start:column]).mul_(density[column])
            if grid.is_even:
                levels[column] = mark = place.round_().clamp_(0, top)
            else:
                levels[column] = level = torch.bucketize(place, borders)
                mark = marks[level]
            torch.addcmul(goal[column], mark, unit[column], value=-1, out=errors[column])
    return levels.to(torch.uint8), wanted - errors
