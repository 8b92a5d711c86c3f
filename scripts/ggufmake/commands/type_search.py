"""Finds the best type within a limit: the bit width first, and then the variants of that width."""

import math
from collections.abc import Callable, Mapping

from ggufmake.named_types import LARGE_HEADS
from ggufmake.stages.evaluate.comparison import Scores, Tolerance, closer

# Each width's types, from the smallest. The older _0 and _1 types are left out: these beat them at their size.
LADDER = {
    1: ("iq1_s", "iq1_m"),
    2: ("iq2_xxs", "iq2_xs", "iq2_s", "iq2_m", "q2_k_s", "q2_k", "q2_k_l"),
    3: ("iq3_xxs", "iq3_xs", "q3_k_s", "iq3_s", "iq3_m", "q3_k_m", "q3_k_l", "q3_k_xl"),
    4: ("iq4_xs", "q4_k_s", "q4_k_m", "q4_k_l"),
    5: ("q5_k_s", "q5_k_m", "q5_k_l"),
    6: ("q6_k", "q6_k_l"),
    8: ("q8_0",),
}
TYPES = [quant for types in LADDER.values() for quant in types]
FIRST_WIDTH = 4
# Below this width, an IQ type can beat a k-quant that is up to a tenth larger, so size alone does not decide.
SETTLED_WIDTH, RIVAL_SIZE = 4, 0.9

Sizes = Mapping[str, int]
Measure = Callable[[str], Scores]


def worthwhile(sizes: Sizes) -> dict[str, int]:
    """Without a large-head type that adds nothing to its plain one, or that costs as much as the next width."""
    width_of = {quant: width for width, types in LADDER.items() for quant in types}

    def is_a_step(quant: str) -> bool:
        wider = [size for other, size in sizes.items() if width_of[other] > width_of[quant]]
        return sizes.get(LARGE_HEADS[quant], 0) < sizes[quant] < min(wider, default=math.inf)

    return {quant: size for quant, size in sizes.items() if quant not in LARGE_HEADS or is_a_step(quant)}


def _widths(sizes: Sizes) -> dict[int, list[str]]:
    """The types on offer at each width, from the largest."""
    offered = {width: [quant for quant in types if quant in sizes] for width, types in LADDER.items()}
    return {width: sorted(types, key=sizes.__getitem__)[::-1] for width, types in offered.items() if types}


def _families(types: list[str]) -> list[list[str]]:
    """Within each, a larger file is a better one."""
    families: dict[bool, list[str]] = {}
    for quant in types:
        families.setdefault(quant.startswith("iq"), []).append(quant)
    return list(families.values())


def _contenders(width: int, types: list[str], sizes: Sizes) -> list[str]:
    """The one or two types that may be the best of their width, the larger first."""
    largest, *rivals = (family[0] for family in _families(types))
    return [
        largest,
        *(rival for rival in rivals if width < SETTLED_WIDTH and sizes[rival] >= RIVAL_SIZE * sizes[largest]),
    ]


def best(sizes: Sizes, measure: Measure | None) -> str:
    """The best of the types in `sizes`. It measures only two that size cannot rank, and of equals takes the smaller."""
    largest, *rivals = _contenders(*max(_widths(sizes).items()), sizes)
    return rivals[0] if rivals and measure is not None and not closer(measure(largest), measure(rivals[0])) else largest


def smallest(sizes: Sizes, measure: Measure, tolerance: Tolerance) -> str | None:
    """The smallest of the types in `sizes` that is within the tolerance on every text."""

    def passes(quant: str) -> bool:
        return tolerance.allows(measure(quant))

    def passing_type(width: int) -> str | None:
        return next(filter(passes, _contenders(width, widths[width], sizes)), None)

    widths = _widths(sizes)
    order = list(widths)
    at = order.index(min(order, key=lambda width: abs(width - FIRST_WIDTH)))
    if found := passing_type(order[at]):
        while at and (lower := passing_type(order[at - 1])):
            at, found = at - 1, lower
    while not found:
        if (at := at + 1) == len(order):
            return None
        found = passing_type(order[at])
    # In a narrow model, a type of the next width can be the smaller.
    for family in (family for width in order[at : at + 2] for family in _families(widths[width])):
        for quant in family:
            if sizes[quant] < sizes[found]:
                if not passes(quant):
                    break
                found = quant
    return found
