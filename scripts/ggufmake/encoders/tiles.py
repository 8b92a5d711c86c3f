"""Moves blocks between memory and lanes. A tile is as many consecutive blocks as there are lanes, one in each."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from .floats import INFINITY_BITS, from_brain, from_half, magnitude_bits
from .formats import SOURCES
from .lanes import (
    INT,
    Array,
    Value,
    Variable,
    current,
    either,
    join,
    larger,
    load,
    loop,
    shuffle,
    smaller,
    split,
    store,
    vector,
)


@dataclass(frozen=True)
class Blocks:
    """What an encoder is given."""

    x: Array
    importance: Array | None
    row_variance: Callable[[], Value]  # the mean square of the whole row that each block lies in
    decline: Callable[[Value], None]  # leaves the rows to ggml, if this is true in any lane


def tiles(count: Value) -> Iterator[list[Value]]:
    """Each tile's item numbers. The last tile repeats the last item, so no lane ever strays out of bounds."""
    lanes = current().lanes
    for tile in loop((count + (lanes - 1)) // lanes):
        yield [smaller(tile * lanes + lane, count - 1) for lane in range(lanes)]


def _transpose(four: Sequence[Value]) -> list[Value]:
    """Transpose each 4 x 4 square. Staying inside 128 bits is quick on every CPU."""
    lanes = current().lanes

    def mix(a: Value, b: Value, *picks: int) -> Value:
        return shuffle(a, b, (start + pick % 4 + pick // 4 * lanes for start in range(0, lanes, 4) for pick in picks))

    a, b, c, d = four
    pairs = [(mix(a, b, *picks), mix(c, d, *picks)) for picks in ((0, 4, 1, 5), (2, 6, 3, 7))]
    return [mix(a, b, *picks) for a, b in pairs for picks in ((0, 1, 4, 5), (2, 3, 6, 7))]


def _four_words(addresses: Sequence[Value], offset: Value) -> list[Value]:
    return _transpose([join([load(at + offset, vector(INT, 4)) for at in addresses[k::4]]) for k in range(4)])


def read_words(addresses: Sequence[Value], x: Array) -> Array:
    for i in loop(x.size // 4):
        for k, word in enumerate(_four_words(addresses, 16 * i)):
            x[4 * i + k] = word.view(x.kind)
    return x


def read(start: Value, source: Value, positions: Sequence[Value], size: int) -> Array:
    """`size` weights from each lane's position, widened to float32. `source` is an index into SOURCES."""
    x = Array(size)
    for wide in either(source.equals(SOURCES.index("f32"))):
        addresses = [start + position * (4 if wide else 2) for position in positions]
        if wide:
            read_words(addresses, x)
            continue
        for i in loop(size // 8):
            halves = [half for word in _four_words(addresses, 16 * i) for half in (word, word >> 16)]
            for brain in either(source.equals(SOURCES.index("bf16"))):
                for k, half in enumerate(halves):
                    x[8 * i + k] = from_brain(half) if brain else from_half(half)
    return x


def write(addresses: Sequence[Value], fields: Sequence[Value]) -> None:
    """Store 16 bytes at a time. The last store overlaps the one before, so that it ends where the block does."""
    starts = [min(start, len(fields) - 8) for start in range(0, len(fields), 8)]
    words = Array(4 * len(starts), INT)
    for place, field in enumerate(start + k for start in starts for k in range(0, 8, 2)):
        words[place] = fields[field] | fields[field + 1] << 16
    for i in loop(len(starts)):
        offset = smaller(16 * i, 2 * starts[-1])
        for k, rows in enumerate(_transpose([words[4 * i + k] for k in range(4)])):
            for address, row in zip(addresses[k::4], split(rows, 4), strict=True):
                store(address + offset, row)


class InputCheck:
    """Passes if all weights are finite, and no block was declined."""

    def __init__(self) -> None:
        self._largest = Variable(0)

    def include(self, x: Array) -> None:
        for value in x.values():
            self._largest.set(larger(magnitude_bits(value), self._largest))

    def decline(self, when: Value) -> None:
        self._largest.set(INFINITY_BITS, when=when)

    def passed(self) -> Value:
        return ~(self._largest > INFINITY_BITS - 1).any()
