"""Rounds a matrix one column at a time, and lets the later columns make up for each error (GPTQ, in its LDL form)."""

import numpy as np
import torch

from ggufmake import encoders
from ggufmake.encoders.formats import PANEL, PANEL_ROWS
from ggufmake.llama.ggml import Ggml
from ggufmake.stages.recipe import grid as grids
from ggufmake.stages.recipe.grid import Bytes

SOLVED_AT_ONCE = 512
# Few samples show correlations that other text lacks. They are damped by this, times the columns per sample.
DAMPING, LEAST_DAMPING = 6.0, 0.02


def _order(energy: torch.Tensor) -> torch.Tensor:
    """Keeps together each 32 columns, and each 16 within them, since they may share a scale."""
    order = torch.arange(len(energy))
    if len(order) % 32:  # no quantized type fits
        return order
    for run, within in (32, len(energy)), (16, 32), (1, 16):
        runs = order.view(-1, within // run, run)
        totals = energy[runs].sum(dim=2, keepdim=True)
        order = runs.take_along_dim(totals.argsort(dim=1, descending=True, stable=True), 1)
    return order.flatten()


class Metric:
    """What an error in each column costs, given the second moments of a matrix's inputs.

    In `order`, the damped moments are feedback @ diag(pivots) @ feedback.T, with `feedback` unit upper triangular.
    """

    def __init__(self, moments: torch.Tensor, mean: torch.Tensor, samples: int) -> None:
        width, self.energy = len(moments), moments.diagonal().clone()
        self.energy += 1e-6 * self.energy.median() + 1e-30
        # Columns that cost most go first, while there are many others left to make up for them.
        self.order = _order(self.energy)
        backwards = self.order.flip(0)
        spread = (self.energy - mean * mean).clamp(min=1e-3 * self.energy)[backwards]
        spread = (spread * spread.median()).sqrt()  # what makes a column stand out is mostly shared with others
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
        del damped  # each such matrix can take over a gigabyte
        lower = lower.flip(0, 1)
        self.feedback, self.pivots = lower.div_(root).contiguous(), root * root

    def _substitute(self, columns: torch.Tensor, transposed: bool) -> torch.Tensor:
        """Solves in place with `feedback` or its transpose, by panels: torch's solver is far slower than a product."""
        matrix, starts = self.feedback.T if transposed else self.feedback, range(0, len(columns), SOLVED_AT_ONCE)
        for start in starts if transposed else reversed(starts):
            here = slice(start, start + SOLVED_AT_ONCE)
            known = slice(start) if transposed else slice(here.stop, None)
            rest = columns[here] - matrix[here, known] @ columns[known]
            unit = torch.eye(len(rest))
            columns[here] = torch.linalg.solve_triangular(matrix[here, here], unit, upper=not transposed) @ rest
        return columns

    def solve(self, columns: torch.Tensor) -> torch.Tensor:
        scaled = self._substitute(columns[self.order], False).div_(self.pivots[:, None])
        return torch.empty_like(columns).index_copy_(0, self.order, self._substitute(scaled, True))


def quantize(ggml: Ggml, kind: str, weights: torch.Tensor, metric: Metric) -> tuple[Bytes, torch.Tensor]:
    """The bytes, and the weights less their rounded values."""
    if not (grid := grids.of(ggml, kind)):
        data = grids.encode(ggml, kind, weights.numpy(), metric.energy.numpy())
        return data, weights - torch.from_numpy(ggml.dequantize(kind, data))
    columns = torch.nn.functional.pad(weights.T, (0, -len(weights) % PANEL_ROWS)).contiguous()
    units, size = grid.units(columns.numpy()), grid.lattice.group_size
    turns = (metric.order[::size] // size).numpy()
    errors, scales, levels = columns[metric.order], units[turns], np.empty(columns.shape, np.uint8)
    for start in range(0, len(errors), PANEL):
        here, groups = slice(start, start + PANEL), slice(start // size, (start + PANEL) // size)
        aims = torch.addmm(errors[here], metric.feedback[:start, here].T, errors[:start])
        pulls, pivots = metric.feedback[here, here].T.contiguous().numpy(), metric.pivots[here].numpy()
        encoders.round_panel(kind, aims.numpy(), errors[here].numpy(), pulls, pivots, scales[groups], levels[here])
    back = metric.order.argsort()
    return grid.pack(levels[back], scales[turns.argsort()], units)[: len(weights)], errors[back, : len(weights)].T
