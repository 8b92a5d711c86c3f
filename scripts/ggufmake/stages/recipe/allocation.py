"""Gives each tensor one type, so that the whole costs least within some budgets: a multiple-choice knapsack."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, sparse

ByTensorAndType = Mapping[str, Mapping[str, float]]
GAP = 5e-3


def solve(
    costs: ByTensorAndType, sizes: ByTensorAndType, budget: int, times: ByTensorAndType, time_budget: float
) -> dict[str, str]:
    """The smallest type of every tensor must meet both budgets."""
    choices = [(name, kind) for name, kinds in sizes.items() for kind in kinds]
    places = {name: place for place, name in enumerate(sizes)}

    def column(table: ByTensorAndType) -> NDArray[np.float64]:
        return np.array([table[name][kind] for name, kind in choices], np.float64)

    one_each = sparse.coo_array((np.ones(len(choices)), ([places[name] for name, _ in choices], range(len(choices)))))
    size, cost, scale = column(sizes), column(costs), 1000 / max(time_budget, 1)
    cost /= np.median(cost[cost > 0]) if cost.any() else 1  # the solver's tolerances are absolute
    fixed = [optimize.LinearConstraint(one_each, 1, 1), optimize.LinearConstraint(scale * column(times), ub=1000)]
    limit, least = budget, sum(min(kinds.values()) for kinds in sizes.values())
    while limit > least:
        constraints = [*fixed, optimize.LinearConstraint(size / 1024, ub=limit / 1024)]
        result = optimize.milp(
            cost, integrality=1, bounds=(0, 1), constraints=constraints, options={"mip_rel_gap": GAP}
        )
        chosen = np.flatnonzero(result.x > 0.5)
        if (excess := int(size[chosen].sum()) - budget) <= 0:
            return dict(choices[place] for place in chosen)
        limit -= excess  # within the solver's tolerance, but not ours
    return {name: min(kinds, key=kinds.__getitem__) for name, kinds in sizes.items()}
