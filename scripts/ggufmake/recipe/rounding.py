"""Rounds a matrix one column at a time, and lets the later columns make up for each error (GPTQ, in its LDL form)."""

import torch

from ggufmake.ggml import Ggml
from ggufmake.recipe import grid as grids
from ggufmake.recipe.grid import Bytes, Grid

# Columns whose errors are passed on together, as one product of matrices.
PANEL, STRIDE = 512, 32
# Few samples show correlations that other text lacks. They are damped by this, times the columns per sample.
DAMPING, LEAST_DAMPING = 3.0, 0.02


class Metric:
    """What an error in each column costs, given the second moments of a matrix's inputs.

    In `order`, the damped moments are feedback @ diag(pivots) @ feedback.T, with `feedback` unit upper triangular.
    """

    def __init__(self, moments: torch.Tensor, mean: torch.Tensor, samples: int) -> None:
        width, self.energy = len(moments), moments.diagonal().clone()
        self.energy += 1e-6 * self.energy.median() + 1e-30
        # Columns that cost most go first, while there are many others left to make up for them.
        self.order = self.energy.argsort(descending=True, stable=True)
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
        self.feedback, self.pivots = lower.flip(0, 1).div_(root).contiguous(), root * root
        self.importance = torch.empty(width).index_copy_(0, self.order, self.pivots)

    def _substitute(self, columns: torch.Tensor, transposed: bool) -> torch.Tensor:
        """Solves in place with `feedback` or its transpose, by panels: torch's solver is far slower than a product."""
        matrix, starts = self.feedback.T if transposed else self.feedback, range(0, len(columns), PANEL)
        for start in starts if transposed else reversed(starts):
            here, known = slice(start, start + PANEL), slice(start) if transposed else slice(start + PANEL, None)
            rest = columns[here] - matrix[here, known] @ columns[known]
            unit = torch.eye(len(rest))
            columns[here] = torch.linalg.solve_triangular(matrix[here, here], unit, upper=not transposed) @ rest
        return columns

    def exposure(self, inputs: torch.Tensor) -> torch.Tensor:
        """For each input, the squared length of the part that meets the errors which remain after compensation."""
        return self._substitute(inputs.T.contiguous()[self.order], False).square_().sum(dim=0)

    def solve(self, columns: torch.Tensor) -> torch.Tensor:
        scaled = self._substitute(columns[self.order], False).div_(self.pivots[:, None])
        return torch.empty_like(columns).index_copy_(0, self.order, self._substitute(scaled, True))


def quantize(ggml: Ggml, kind: str, weights: torch.Tensor, metric: Metric) -> Bytes:
    """The encoder's own search fixes the scales. Only the levels are chosen again."""
    if not (grid := grids.of(ggml, kind)):
        return grids.encode(ggml, kind, weights.numpy(), metric.energy.numpy())
    data = grids.encode(ggml, kind, weights.numpy(), metric.importance.numpy())
    low, high = map(torch.from_numpy, grid.bounds(data))
    goals, reaches = ((values - low).T.contiguous()[metric.order] for values in (weights, high))
    levels = torch.empty(goals.shape, dtype=torch.uint8)
    for start in range(0, len(goals), PANEL):
        here = slice(start, start + PANEL)
        aims = torch.addmm(goals[here], metric.feedback[:start, here].T, goals[:start])
        levels[metric.order[here]] = _round(grid, aims, goals[here], reaches[here], metric.feedback[here, here])
    return grid.pack(data, levels.numpy())


def _round(
    grid: Grid, aims: torch.Tensor, goals: torch.Tensor, reaches: torch.Tensor, feedback: torch.Tensor
) -> torch.Tensor:
    """Each row of the arguments is a column of weights. Returns their levels, and leaves their errors in `goals`."""
    top, marks = len(grid.marks) - 1, torch.from_numpy(grid.marks)
    borders, units = (marks[1:] + marks[:-1]) / 2, reaches / top if grid.is_even else reaches
    densities, levels, pulls = torch.where(units != 0, 1 / units, 0), torch.empty_like(aims), feedback.T.contiguous()
    for start in range(0, len(aims), STRIDE):
        here = slice(start, start + STRIDE)
        for column, aim in enumerate(aims[here].addmm_(pulls[here, :start], goals[:start]), start):
            place = aim.addmv_(goals[start:column].T, pulls[column, start:column]).mul_(densities[column])
            if grid.is_even:
                levels[column] = mark = place.round_().clamp_(0, top)
            else:
                levels[column] = level = torch.bucketize(place, borders)
                mark = marks[level]
            goals[column].addcmul_(mark, units[column], value=-1)
    return levels.to(torch.uint8)
