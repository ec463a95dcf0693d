"""A variant's target against the baseline's, seed by seed. Unlike a multiplier, this needs no sweep."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Literal

from experiments.runs import Measured


@dataclass(frozen=True)
class Difference:
    """The share by which the variant's loss is higher, between `low` and `high` at 95%. One seed gives no interval."""

    change: float
    seeds: int
    low: float | None = None
    high: float | None = None
    verdict: Literal["better", "worse", "undecided"] = "undecided"


def paired_difference(baseline: Sequence[Measured], variant: Sequence[Measured], metric: str) -> Difference | None:
    losses = {each.run.seed: getattr(each.scores, metric) for each in baseline}
    changes = [getattr(each.scores, metric) / losses.get(each.run.seed, math.nan) - 1 for each in variant]
    if not (changes := [change for change in changes if math.isfinite(change)]):
        return None
    mean, seeds = fmean(changes), len(changes)
    if seeds == 1:
        return Difference(mean, seeds)
    from scipy.special import stdtrit

    reach = float(stdtrit(seeds - 1, 0.975)) * stdev(changes) / math.sqrt(seeds)
    low, high = mean - reach, mean + reach
    return Difference(mean, seeds, low, high, "better" if high < 0 else "worse" if low > 0 else "undecided")
