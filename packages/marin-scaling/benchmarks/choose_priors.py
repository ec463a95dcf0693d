"""Choose the forecasts' constants by leaving one table out: python benchmarks/choose_priors.py FOLDER [QUESTION...]

Each table is scored with the constants that do best on the other tables.
"""

import itertools
import math
import sys
import warnings
from collections import defaultdict
from pathlib import Path
from unittest.mock import patch

import numpy as np
import scoreboard
from marin_scaling._forecast import accuracy, budgets, optimal
from marin_scaling._laws import link, trend
from marin_scaling._variants import compare

SEARCHES = {
    "trend": (
        trend,
        ("optimal", "single"),
        {
            "EXPONENT": [(0.1, 1.7), (0.12, 1.7), (0.14, 1.4), (0.12, math.inf)],
            "DRIFT": [(0.035, 3.0), (0.07, 1.5)],
            "NOISE_POWERS": [(0.0,), (0.0, 0.5, 1.0)],
        },
    ),
    "task": (
        link,
        ("task",),
        {"STEEPNESS": [(6.0, 1.8), (6.0, math.inf)], "SHORTFALL_SCALE": [0.25, 1.0], "LOSS_POWER": [0, 8, 16]},
    ),
    "multiplier": (compare, ("multiplier",), {"PERSISTENCE": [0.0, 0.5, 1.0]}),
}


def interval_score(scores):
    """Lower is better: the error, the interval's width, and any miss beyond it, in the weighted interval score."""
    errors, reaches = np.abs([(each.error, each.half_width) for each in scores]).T
    return np.mean(errors / 2 + 0.05 * reaches + np.maximum(errors - reaches, 0))


def search(folder, module, names, grid):
    cases = {name: scoreboard.QUESTIONS[name][0](folder) for name in names}
    results = {}
    for values in itertools.product(*grid.values()):
        with patch.multiple(module, **dict(zip(grid, values, strict=True))):
            results[values] = {
                (name, table): scores
                for name in names
                for table, scores in scoreboard.score(cases[name], scoreboard.QUESTIONS[name][1], False)[0].items()
            }
    costs = {values: {key: interval_score(own) for key, own in found.items()} for values, found in results.items()}

    def best(without=None):
        # Tables' multipliers differ a hundredfold, so their costs are summed in logs.
        scale = math.log if module is compare else float
        return min(costs, key=lambda v: sum(scale(cost) for key, cost in costs[v].items() if key[1] != without))

    print("Best on all tables:", dict(zip(grid, best(), strict=True)))
    left_out = defaultdict(list)
    for name, table in results[best()]:
        scores = results[best(without=table)][name, table]
        left_out[name].append(scoreboard.summary(scores))
        scoreboard.show(f"{name} {table}"[:22], len(scores), left_out[name][-1])
    for name, tables in left_out.items():
        scoreboard.show(f"{name}, left out", len(tables), np.nanmean(tables, axis=0))


def remember(module, name):
    """No constant that is searched changes these fits, and they take most of the time."""
    function, results = getattr(module, name), {}

    def remembered(first, *rest):
        key = tuple(getattr(first, "usable", first))
        if key not in results:
            results[key] = function(first, *rest)
        return results[key]

    setattr(module, name, remembered)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    folder, *wanted = sys.argv[1:] or sys.exit(__doc__)
    remember(budgets, "fit_sweep")
    remember(optimal, "near_surface")
    remember(optimal, "trace_frontier")
    remember(accuracy, "fit_model_forecaster")
    for question in wanted or SEARCHES:
        search(Path(folder), *SEARCHES[question])
