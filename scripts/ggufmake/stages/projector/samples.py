"""Pictures and sounds that we generate, to check a projector and to try it."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Width and height: a square, a wide one that is large, and a tall one that is small.
PICTURE_SIZES = ((448, 448), (1024, 512), (224, 336))
# Some families resize nearly every picture otherwise than llama.cpp does. Neither side resizes one of these.
NATIVE_SIZES = ((768, 768), (336, 336))
# The second fills the stretch that most audio encoders take, so that none of it is padding.
SOUND_SECONDS = (2, 30)
SKY, GRASS, SUN = (110, 170, 240), (50, 150, 60), (250, 210, 30)


def picture(width: int, height: int) -> NDArray[np.uint8]:
    """Smooth waves, so that the way in which it is resized hardly matters. No two parts of it are alike."""
    random = np.random.default_rng(width * height)
    rows, columns = np.mgrid[0 : 1 : height * 1j, 0 : 1 : width * 1j]
    cycles, phases = random.uniform(-7, 7, (2, 6, 3, 1, 1)), random.random((6, 3, 1, 1))
    waves = np.sin(2 * np.pi * (cycles[0] * rows + cycles[1] * columns + phases)).sum(axis=0)
    return np.ascontiguousarray((127.5 + 127 * np.tanh(waves / 3)).transpose(1, 2, 0), np.uint8)


def landscape() -> NDArray[np.uint8]:
    """A yellow sun in a blue sky over green grass."""
    rows, columns = np.mgrid[:256, :1024]
    pixels = np.where((rows < 170)[..., None], SKY, GRASS).astype(np.uint8)
    pixels[np.hypot(rows - 80, columns - 512) < 55] = SUN
    return pixels


def sound(seconds: float, rate: int) -> NDArray[np.float32]:
    """A gliding, pulsing tone with overtones, over faint noise."""
    time = np.arange(int(seconds * rate)) / rate
    phase = 2 * np.pi * (140 * time + 25 * time**2)
    tone = sum(np.sin(overtone * phase) / overtone for overtone in range(1, 9)) * (1.2 + np.sin(9 * time))
    return (0.1 * tone + np.random.default_rng(0).normal(0, 0.02, len(time))).astype(np.float32)


def _pictures(sizes: Iterable[tuple[int, int]]) -> dict[str, NDArray[Any]]:
    return {f"a picture of {width} by {height}": picture(width, height) for width, height in sizes}


def for_checking(sense: str, rate: int) -> dict[str, NDArray[Any]]:
    """By their descriptions."""
    if sense == "audio":
        return {f"a sound of {seconds} s": sound(seconds, rate) for seconds in SOUND_SECONDS}
    return _pictures(PICTURE_SIZES)


def in_reserve(sense: str) -> dict[str, NDArray[Any]]:
    return _pictures(NATIVE_SIZES if sense == "vision" else ())
