"""Tells a tensor that is the source's, rounded to its type, from one that is something else."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from numpy.typing import NDArray

from ggufmake.llama.ggml import Ggml
from ggufmake.llama.gguf_file import TensorEntry

# A tensor of floats may have passed through a narrower type on its way.
FLOAT_ERRORS = {"f32": 0.0005, "f16": 0.0005, "bf16": 0.002}
# Plain rounding to b bits a weight leaves a relative error of about this times 2^-b.
ERROR_AT_NO_BITS = 1.7
# An imatrix and error compensation raise the error where it does no harm, and most of all in single rows.
TENSOR_MARGIN, ROW_MARGIN = 5, 16
# A tensor of zeros has an error of 1, and an unrelated row 1.4.
MOST_TENSOR_ERROR, MOST_ROW_ERROR = 0.97, 1.25


def _row_sums(
    tensor: TensorEntry, data: NDArray[np.uint8], exact: torch.Tensor, ggml: Ggml, threads: int
) -> NDArray[np.float64]:
    """For each row: the squares of the exact weights, those of the errors, and the products of the two."""

    def of_slab(rows: slice) -> NDArray[np.float64]:
        wanted = exact[rows].float().numpy()
        with np.errstate(all="ignore"):
            errors = ggml.dequantize(tensor.type, data[rows]) - wanted
            pairs = ((wanted, wanted), (errors, errors), (errors, wanted))
            return np.array([np.einsum("ij,ij->i", *pair) for pair in pairs], np.float64)

    with ThreadPoolExecutor(threads) as pool:
        return np.concatenate(list(pool.map(of_slab, tensor.slabs())), axis=1)


def _misplaced(vector: NDArray[np.float32], exact: torch.Tensor) -> int | None:
    """A vector is exact, or is rounded throughout. So a few values that stand out among exact ones are wrong."""
    wanted = exact.float().numpy().ravel()
    wrong = np.flatnonzero(np.abs(vector.ravel() - wanted) > 1e-4 * np.maximum(np.abs(wanted), np.abs(wanted).mean()))
    is_exact_elsewhere = np.count_nonzero(vector.ravel() != wanted) == len(wrong) <= len(wanted) // 4
    return int(wrong[0]) if len(wrong) and is_exact_elsewhere else None


def fault(tensor: TensorEntry, data: NDArray[np.uint8], exact: torch.Tensor, ggml: Ggml, threads: int) -> str | None:
    """`exact` has one row for each of the tensor's."""
    energy, squares, products = _row_sums(tensor, data, exact, ggml, threads)
    if not np.isfinite(squares).all():
        return "holds NaN or infinity"
    usual = FLOAT_ERRORS.get(tensor.type) or ERROR_AT_NO_BITS * 2 ** -(8 * tensor.size / tensor.weights)
    total = max(energy.sum(), 1e-12 * tensor.weights)  # f16 cannot hold what is smaller
    if (error := (squares.sum() / total) ** 0.5) > min(TENSOR_MARGIN * usual, MOST_TENSOR_ERROR):
        return f"is {error:.1%} off the source's, where {tensor.type} gives about {usual:.1%}"
    # Rounding is noise, and shrinks the weights only by about the square of its error.
    gain = products.sum() / total
    noise = max(0, error**2 - gain**2) ** 0.5
    if abs(gain) > 0.004 + 0.1 * noise + 2 * noise**2:
        return f"is the source's times {1 + gain:.3f}"
    if tensor.type == "f32" and len(energy) == 1 and (place := _misplaced(data.view(np.float32), exact)) is not None:
        return f"is not the source's at position {place}"
    rows = np.sqrt(squares / np.maximum(energy, total / len(energy)))
    if rows.max() > min(ROW_MARGIN * max(usual, error), MOST_ROW_ERROR):
        return f"is {rows.max():.0%} off the source's in row {rows.argmax()}"
    return None
