"""One model of a variant against the baseline's, seed by seed. Unlike a multiplier, this needs no sweep."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import TypeVar

from marin_scaling._records import positive
from marin_scaling._variants.regression import LEAST_STD
from marin_scaling._variants.result import FALSE_VERDICTS, Verdict

Seed = TypeVar("Seed", bound=Hashable)

# In log loss. No number of seeds proves equality, so seeds are counted for a difference of at least this.
_SMALLEST_OF_INTEREST = 0.002
_MOST_SEEDS = 1000


@dataclass(frozen=True)
class SeedDifference:
    """`change` is the share by which the variant's loss is higher, over the seeds at which neither side diverged.

    It is None where there are none, and the interval needs two. `seeds` counts all that both sides ran.
    """

    change: float | None
    seeds: int
    low: float | None = None
    high: float | None = None
    verdict: Verdict = "undecided"
    more_seeds: int | None = None
    diverged: int = 0
    baseline_diverged: int = 0


def compare_seeds(
    baseline: Mapping[Seed, float], variant: Mapping[Seed, float], comparisons: int = 1
) -> SeedDifference:
    """A paired t test of the losses by seed, which holds at 95% for all of a study's `comparisons` together.

    NaN is a diverged run. The side that diverged more often never wins, and one that always did loses.
    """
    level = FALSE_VERDICTS / max(positive("The number of comparisons", comparisons), 1)
    seeds = [seed for seed in baseline if seed in variant]
    baseline_failed, failed = (
        {seed for seed in seeds if not 0 < side[seed] < math.inf} for side in (baseline, variant)
    )
    changes = [math.log(variant[seed] / baseline[seed]) for seed in seeds if seed not in failed | baseline_failed]

    verdict: Verdict = "undecided"
    low = high = None
    more_seeds: int | None = 3 - len(changes)
    if len(changes) > 1:
        mean, std = fmean(changes), max(stdev(changes), LEAST_STD)
        reach = _half_width(std, len(changes), level)
        low, high = math.expm1(mean - reach), math.expm1(mean + reach)
        if high < 0 and len(failed) <= len(baseline_failed):
            verdict = "better"
        elif low > 0 and len(baseline_failed) <= len(failed):
            verdict = "worse"
        more_seeds = _seeds_needed(mean, std, len(changes), level) - len(changes) if low <= 0 <= high else None
    elif not changes and bool(failed) != bool(baseline_failed):
        verdict, more_seeds = "worse" if failed else "better", None
    change = math.expm1(fmean(changes)) if changes else None
    return SeedDifference(change, len(seeds), low, high, verdict, more_seeds, len(failed), len(baseline_failed))


def _half_width(std: float, seeds: int, level: float) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(seeds - 1, 1 - level / 2)) * std / math.sqrt(seeds)


def _seeds_needed(mean: float, std: float, seeds: int, level: float) -> int:
    # An interval that only just leaves out zero decides half of the time, so it must be a fifth narrower.
    wanted = 0.8 * max(abs(mean), _SMALLEST_OF_INTEREST)
    return next((n for n in range(seeds + 1, _MOST_SEEDS) if _half_width(std, n, level) < wanted), seeds + _MOST_SEEDS)
