"""Encoders that give ggml's exact bytes, many times sooner.

ggml's searches are chains of ordered float sums, which no compiler may vectorise. These kernels put one block in
each SIMD lane instead, so every lane keeps ggml's order of operations. LLVM compiles each kernel on first use.
"""

import numpy as np
from numpy.typing import NDArray

from . import neighbours
from .formats import ERROR_LANES, FORMATS, LATTICES, PANEL, PANEL_ROWS, SOURCE_BYTES, SOURCES
lazy from .machine_code import run

TYPES = frozenset(FORMATS)
Floats = NDArray[np.float32]


def _run(kernel: str, *arguments: int | NDArray[np.generic] | None) -> int:
    return run(kernel, *(value.ctypes.data if isinstance(value, np.ndarray) else value or 0 for value in arguments))


def encode(
    name: str,
    source_type: str,
    rows: NDArray[np.uint8],
    importance: NDArray[np.float32] | None,
    out: NDArray[np.uint8],
    grid: NDArray[np.uint8] | None = None,
) -> bool:
    """Quantize rows of "bf16", "f16" or "f32" into `out`, on one thread and without the GIL.

    IQ1 to IQ3 need their `grid`: the levels of each point, counted from 0.
    Returns False if the rows hold a NaN or an infinity, or if ggml might abort on them; `out` is then meaningless.
    """
    layout, source, rows = FORMATS[name], SOURCES.index(source_type), np.ascontiguousarray(rows)
    per_row, spare = divmod(rows.shape[1] * rows.itemsize, layout.block_size * SOURCE_BYTES[source_type])
    if spare:
        raise ValueError(f"{name} needs a width that divides by {layout.block_size}")
    width, shape = per_row * layout.block_size, (len(rows), per_row * layout.block_bytes)
    if out.shape != shape or out.dtype != np.uint8 or not (out.flags.c_contiguous and out.flags.writeable):
        raise ValueError(f"the output must be a writable, contiguous uint8 array of shape {shape}")
    if importance is not None and importance.shape != (width,):
        raise ValueError(f"rows of width {width} do not fit importances of shape {importance.shape}")
    if importance is None and layout.needs_importance:
        return False
    if not out.size:
        return True
    table = neighbours.table(layout.grid, grid) if layout.grid else None
    variances = None
    if importance is not None and layout.uses_importance:
        name, importance = f"{name}-weighted", np.ascontiguousarray(importance, np.float32)
        if layout.uses_row_variance:
            variances = np.empty(len(rows), np.float32)
            _run("row_variances", rows, source, len(rows), width, variances)
    return bool(_run(name, rows, source, len(rows) * per_row, per_row, importance, variances, table, out))


def round_panel(
    name: str,
    targets: Floats,
    weights: Floats,
    feedback: Floats,
    pivots: Floats,
    scales: Floats,
    levels: NDArray[np.uint8],
) -> None:
    """Round whole groups of columns, each a line of `targets`, with error compensation.

    Column j is moved by feedback[j, i] times the error of each earlier column i, and its own error costs pivots[j].
    `weights` become their errors. `scales` come as each group's two units, and become its step and its offset.
    """
    arrays: list[NDArray[np.generic]] = [targets, weights, feedback, pivots, scales, levels]
    columns, rows = targets.shape
    groups, spare = divmod(columns, LATTICES[name].group_size)
    shapes = targets.shape, targets.shape, (columns, columns), (columns,), (groups, 2, rows), targets.shape
    if spare or not 0 < columns <= PANEL or not rows or rows % PANEL_ROWS:
        raise ValueError(f"{name} cannot round a panel of shape {targets.shape}")
    for array, shape in zip(arrays, shapes, strict=True):
        kind = np.uint8 if array is levels else np.float32
        if array.shape != shape or array.dtype != kind or not array.flags.c_contiguous:
            raise ValueError(f"expected a contiguous {kind.__name__} array of shape {shape}")
    _run(f"{name}-panel", *arrays, columns, rows)


def error_sums(source_type: str, rows: NDArray[np.uint8], decoded: NDArray[np.float32]) -> tuple[float, float, float]:
    """The sum of squared errors, the largest absolute error, and the sum of squared source values."""
    size = SOURCE_BYTES[source_type]
    original, values = np.ravel(rows).view(np.uint8), np.ravel(decoded).astype(np.float32, copy=False)
    if original.size != values.size * size:
        raise ValueError(f"{original.size} bytes of {source_type} do not match {values.size} decoded values")
    steps, spare = divmod(values.size, ERROR_LANES)
    sums = np.zeros((2, 3, ERROR_LANES))
    if steps:
        _run("error_sums", original, SOURCES.index(source_type), steps, values, sums[0])
    if spare:
        padding = ERROR_LANES - spare
        original, values = np.pad(original[-spare * size :], (0, padding * size)), np.pad(values[-spare:], (0, padding))
        _run("error_sums", original, SOURCES.index(source_type), 1, values, sums[1])
    return float(sums[:, 0].sum()), float(sums[:, 1].max()), float(sums[:, 2].sum())
