"""Finds the best stock type within a limit: the bit width first, and then the variants of that width."""

from collections.abc import Callable, Mapping

from ggufmake.stages.evaluate.comparison import Scores, closer, worst_kl

# Each width's types, from the smallest. The older _0 and _1 types are left out: these beat them at their size.
LADDER = {
    1: ("iq1_s", "iq1_m"),
    2: ("iq2_xxs", "iq2_xs", "iq2_s", "iq2_m", "q2_k_s", "q2_k"),
    3: ("iq3_xxs", "iq3_xs", "q3_k_s", "iq3_s", "iq3_m", "q3_k_m", "q3_k_l"),
    4: ("iq4_xs", "q4_k_s", "q4_k_m"),
    5: ("q5_k_s", "q5_k_m"),
    6: ("q6_k",),
    8: ("q8_0",),
}
TYPES = [quant for types in LADDER.values() for quant in types]
FIRST_WIDTH = 4
# Below this width, an IQ type can beat a k-quant that is up to a tenth larger, so size alone does not decide.
SETTLED_WIDTH, RIVAL_SIZE = 4, 0.9

Sizes = Mapping[str, int]
Measure = Callable[[str], Scores]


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


def smallest(sizes: Sizes, measure: Measure, kl: float) -> str | None:
    """The smallest of the types in `sizes` whose mean KL divergence is at most `kl` on every text."""

    def passes(quant: str) -> bool:
        return worst_kl(measure(quant)) <= kl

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
    for family in _families(widths[order[at]]):
        for quant in family:
            if sizes[quant] < sizes[found]:
                if not passes(quant):
                    break
                found = quant
    return found
