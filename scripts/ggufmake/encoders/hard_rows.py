"""Seeded inputs that reach the corners of ggml's quantizers."""

import numpy as np
from numpy.typing import NDArray


def hard_rows(seed: int, width: int) -> NDArray[np.float32]:
    """Finite rows: each pattern at each magnitude, then rows that mix them in runs of 16 and of 32."""
    random = np.random.default_rng(seed)
    normal = random.standard_normal((8, width))

    def runs(values: NDArray[np.float64], size: int = 32) -> NDArray[np.float64]:
        return np.repeat(values[::size], size)

    patterns = np.array([
        normal[0],
        np.abs(normal[1]) + 3,
        -np.abs(normal[2]) - 3,
        np.copysign(0, normal[3]),
        runs(normal[3]),
        runs(normal[4]) * (1 + random.integers(0, 3, width) * 2.0 ** runs(random.uniform(-23, -8, width))),
        normal[5] * np.where(random.random(width) < 0.02, 1000, 1),
        normal[6] * (random.random(width) < 0.1),
        normal[7] * 10 ** runs(random.uniform(-6, 0, width), 16),
        random.integers(-16, 17, width) / 2,  # ties
        random.choice([-127, *np.arange(-126.5, 127, 7)], width),
        random.choice([-1.0, 1.0], width),
    ])  # fmt: skip
    ordinary = [0.02, 1, 2.0 ** random.integers(-24, 18)]
    extreme = [1e-43, 1e-38, 1e-15, *10 ** random.uniform((-36, 5), (-8, 20)), 1e38]
    rows = np.concatenate([patterns * magnitude for magnitude in ordinary + extreme])
    mixed = [
        np.take_along_axis(rows, np.repeat(random.integers(0, reach, (4, width // size)), size, axis=1), axis=0)
        for reach in (len(patterns), len(rows))
        for size in (16, 32)
    ]
    largest = np.finfo(np.float32).max
    return np.concatenate([rows, *mixed]).clip(-largest, largest).astype(np.float32)


def hard_importance(seed: int, width: int) -> NDArray[np.float32]:
    """Importances over many orders of magnitude, with zeros both alone and in whole groups."""
    random = np.random.default_rng(seed)
    importance = np.exp(random.normal(0, 3, width)) * (random.random(width) > 0.1)
    if width > 32:
        importance[-32:] = 0
    if width > 64:
        importance[:32] *= random.random(32) < 0.1
    return importance.astype(np.float32)
