"""Simulated sweeps of a baseline and a variant whose true multiplier is known."""

import math

import numpy as np
from marin_scaling import IsoFlopRecord, LossSurface, compare_variants

LAW = LossSurface(E=1.7, A=400, B=410, alpha=0.34, beta=0.28)
# Each structure's deviations of log loss, in units of `noise`, by what shares a draw.
STRUCTURES = {
    "independent": {"run": 1},
    "shared by both labels": {"run": 1, "start": 3},
    "shared by a width": {"run": 0.45, "width": 0.9},
    "shared by a budget": {"run": 0.7, "budget": 0.7},
    "a third shared by a label": {"run": 0.82, "label": 0.57},
    "half shared by a label": {"run": 0.7, "label": 0.7},
    "heavy tails": {"tails": 0.6},
    "larger when small": {"small": 1},
}


def trial(
    rng, multiplier=1.0, budgets=5, seeds=1, structure=None, noise=0.005, growth=1.0, shift=1.0, grid=1.0, variants=1
):
    """Four widths for each budget, from one ladder of widths that the budgets share.

    The multiplier grows by `growth` for each tenfold compute. The variant's best size is `shift` times the
    baseline's, and its sizes are `grid` times.
    """
    draws = {}

    def draw(*key):
        return draws.setdefault(key, rng.standard_t(3) if key[0] == "tails" else rng.normal())

    runs = []
    for step in range(budgets):
        flops = 1e18 * 3**step
        gain = multiplier * growth ** math.log10(3 ** (step - (budgets - 1) / 2))
        middle = round(math.log(LAW.optimal_split(flops)[0], 1.6) - 0.5)
        others = [(f"variant{index or ''}", gain, shift, grid) for index in range(variants)]
        for label, worth, best, size in (("baseline", 1, 1, 1), *others):
            for width, seed in np.ndindex(4, seeds):
                width += middle - 1
                params = size * 1.6**width
                # The variant is the baseline with more compute, at the same distance from its best size.
                like = params / best * LAW.optimal_split(worth * flops)[0] / LAW.optimal_split(flops)[0]
                own = (label, seed, step, width)
                keys = {"start": (seed, width), "width": (label, seed, width), "budget": own[:3], "label": own[:2]}
                scatter = sum(
                    share * draw(kind, *keys.get(kind, own)) * (1.6 * 0.75**step if kind == "small" else 1)
                    for kind, share in (structure or STRUCTURES["independent"]).items()
                )
                loss = LAW.loss(like, worth * flops / (6 * like)) * math.exp(noise * scatter)
                runs.append(IsoFlopRecord(flops / (6 * params), loss, flops, params, label, flops, seed=seed))
    return runs


def comparisons(count, rng, **settings):
    return [compare_variants(trial(rng, **settings), "baseline")["variant"] for _ in range(count)]


def has_verdict(rng, **settings):
    """Whether one look at a study gives any variant a verdict."""
    return any(found.verdict != "undecided" for found in compare_variants(trial(rng, **settings), "baseline").values())


def add_seeds(rng, **settings):
    """As a ladder does: one seed, then two and four while any variant is close. The comparisons at each look."""
    runs, looks = trial(rng, seeds=4, **settings), []
    for seeds in (1, 2, 4):
        looks.append(list(compare_variants([run for run in runs if run.seed < seeds], "baseline", looks=3).values()))
        if not any(found.is_close for found in looks[-1]):
            break
    return looks
