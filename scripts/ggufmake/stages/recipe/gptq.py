"""GPTQ (arXiv 2210.17323), in the LDL form of QuIP: later columns make up for the rounding error of earlier ones."""

import numpy as np
import torch

from ggufmake import encoders
from ggufmake.encoders.formats import PANEL, PANEL_ROWS
from ggufmake.llama.ggml import Ggml
from ggufmake.stages.recipe import grid as grids
from ggufmake.stages.recipe.grid import Bytes

SOLVED_AT_ONCE = 512
# A Hessian from few samples overfits, so its damping grows by DAMPING times the columns per sample.
DAMPING, LEAST_DAMPING = 6.0, 0.02


def _order(diagonal: torch.Tensor) -> torch.Tensor:
    """Keeps together each 32 columns, and each 16 within them, since they may share a scale."""
    order = torch.arange(len(diagonal))
    if len(order) % 32:  # no quantized type fits
        return order
    for run, within in (32, len(diagonal)), (16, 32), (1, 16):
        runs = order.view(-1, within // run, run)
        totals = diagonal[runs].sum(dim=2, keepdim=True)
        order = runs.take_along_dim(totals.argsort(dim=1, descending=True, stable=True), 1)
    return order.flatten()


class Hessian:
    """That of a matrix's squared output error, which is the second moment of its inputs, damped and factored.

    With its columns in `order` (GPTQ's act-order), it is feedback @ diag(pivots) @ feedback.T, where `feedback` is
    unit upper triangular.
    """

    def __init__(self, moments: torch.Tensor, mean: torch.Tensor, samples: int) -> None:
        width, self.diagonal = len(moments), moments.diagonal().clone()
        self.diagonal += 1e-6 * self.diagonal.median() + 1e-30
        # Columns that cost most go first, while there are many others left to make up for them.
        self.order = _order(self.diagonal)
        backwards = self.order.flip(0)
        # Each column is damped by the geometric mean of its variance and the median one. An outlier column's variance
        # is mostly correlated with other columns, so its full variance would damp away what compensation can use.
        variance = (self.diagonal - mean * mean).clamp(min=1e-3 * self.diagonal)[backwards]
        damping_scale = (variance * variance.median()).sqrt()
        damped = moments[backwards][:, backwards]
        damping = LEAST_DAMPING + DAMPING * width / samples
        for _ in range(8):
            damped.diagonal().add_(damping * damping_scale)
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


def quantize(ggml: Ggml, kind: str, weights: torch.Tensor, hessian: Hessian) -> tuple[Bytes, torch.Tensor]:
    """The bytes, and the weights less their rounded values."""
    if not (grid := grids.of(ggml, kind)):
        data = grids.encode(ggml, kind, weights.numpy(), hessian.diagonal.numpy())
        return data, weights - torch.from_numpy(ggml.dequantize(kind, data))
    columns = torch.nn.functional.pad(weights.T, (0, -len(weights) % PANEL_ROWS)).contiguous()
    units, size = grid.units(columns.numpy()), grid.lattice.group_size
    group_order = (hessian.order[::size] // size).numpy()
    errors, scales, levels = columns[hessian.order], units[group_order], np.empty(columns.shape, np.uint8)
    for start in range(0, len(errors), PANEL):
        here, groups = slice(start, start + PANEL), slice(start // size, (start + PANEL) // size)
        targets = torch.addmm(errors[here], hessian.feedback[:start, here].T, errors[:start])
        feedback, pivots = hessian.feedback[here, here].T.contiguous().numpy(), hessian.pivots[here].numpy()
        encoders.round_panel(
            kind, targets.numpy(), errors[here].numpy(), feedback, pivots, scales[groups], levels[here]
        )
    back = hessian.order.argsort()
    return grid.pack(levels[back], scales[group_order.argsort()], units)[: len(weights)], errors[back, : len(weights)].T
