"""Gives each tensor one type, so that the whole costs least within a budget: a multiple-choice knapsack."""

import numpy as np
from scipy import optimize, sparse

Sizes = dict[str, dict[str, int]]
Costs = dict[str, dict[str, float]]


def solve(sizes: Sizes, costs: Costs, budget: int) -> dict[str, str]:
    choices = [(name, kind) for name, kinds in sizes.items() for kind in kinds]
    places = {name: place for place, name in enumerate(sizes)}
    one_each = sparse.coo_array((np.ones(len(choices)), ([places[name] for name, _ in choices], range(len(choices)))))
    size = np.array([sizes[name][kind] for name, kind in choices])
    cost = np.array([costs[name][kind] if len(sizes[name]) > 1 else 0 for name, kind in choices])
    cost /= np.median(cost[cost > 0]) if cost.any() else 1  # the solver's tolerances are absolute
    limit, least = budget, sum(min(kinds.values()) for kinds in sizes.values())
    while limit >= least:
        constraints = [optimize.LinearConstraint(one_each, 1, 1), optimize.LinearConstraint(size / 32, ub=limit / 32)]
        result = optimize.milp(cost, integrality=1, bounds=(0, 1), constraints=constraints, options={"mip_rel_gap": 1e-3})
        chosen = np.flatnonzero(result.x > 0.5)
        if (excess := int(size[chosen].sum()) - budget) <= 0:
            return dict(choices[place] for place in chosen)
        limit -= excess  # within the solver's tolerance, but not ours
    return {name: min(kinds, key=kinds.__getitem__) for name, kinds in sizes.items()}
