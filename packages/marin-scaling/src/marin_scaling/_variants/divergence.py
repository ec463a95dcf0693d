"""Diverged runs have no pair, so the pairs alone would flatter the side that diverged."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from marin_scaling._screening import Screened, bad_size
from marin_scaling._variants.pairs import Valley, near_the_floor

_SAME_BUDGET = math.log(1.4)
# In log loss. A run that is left out with a finite loss has diverged if it is this far above its counterpart.
_FAR_ABOVE = 0.15
# A side may lose this share of its runs to a bad node or a bad batch, unless they are of a budget's best size.
_FORGIVEN_SHARE = 0.1
_FEWEST_TO_LOSE = 3


class Divergences(NamedTuple):
    """One side's diverged runs, of its `tried` runs at sizes and budgets where the other side did well."""

    diverged: int
    tried: int
    at_a_best_size: bool
    all_at_largest_budget: bool

    def forbid_a_win(self, other: "Divergences") -> bool:
        excess = self.diverged - other.diverged
        return excess > 0 and (
            self.at_a_best_size or self.all_at_largest_budget or excess > _FORGIVEN_SHARE * self.tried
        )

    def decide_a_loss(self, other: "Divergences") -> bool:
        return self.all_at_largest_budget and self.diverged >= _FEWEST_TO_LOSE and not other.diverged


def count_divergences(side: Screened, other: Sequence[Valley]) -> Divergences:
    left_out = [left.record for left in side.left_out if not bad_size(left.record)]
    if not left_out or not other:
        return Divergences(0, len(side.usable), False, False)
    budgets, usable = np.log([valley.flops for valley in other]), set(side.usable)
    by_budget: dict[float, list[bool]] = {}
    at_a_best_size = False
    for run in (*side.usable, *left_out):
        distances = np.abs(budgets - math.log(run.budget or run.flops))
        valley = other[int(distances.argmin())]
        size = int(np.abs(valley.sizes - math.log(run.params)).argmin())
        if distances.min() < _SAME_BUDGET and size in near_the_floor(valley.losses):
            has_diverged = run not in usable and not run.metric < math.exp(valley.losses[size] + _FAR_ABOVE)
            by_budget.setdefault(valley.flops, []).append(has_diverged)
            at_a_best_size |= has_diverged and size == int(valley.losses.argmin())
    outcomes = [outcome for budget in by_budget.values() for outcome in budget]
    return Divergences(sum(outcomes), len(outcomes), at_a_best_size, bool(outcomes) and all(by_budget[max(by_budget)]))
