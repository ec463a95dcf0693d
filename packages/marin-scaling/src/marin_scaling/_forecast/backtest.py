"""What the forecasts share: methods are tried on held-out runs, and then averaged."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from marin_scaling._arrays import Floats, Indices

# A backtest fits the runs up to these quantiles of its direction, and forecasts the rest.
_CUTS = (0.6, 0.8)
# In logs. Runs this near, such as those of one budget, stay on one side of a cut.
TIED = 0.1

Weights = Mapping[str, float | Floats]


class Estimate(NamedTuple):
    mean: Floats
    variance: Floats


class Backtest(NamedTuple):
    """What held-out runs reached, and each method's forecast of it from the other runs."""

    observed: Floats
    estimates: dict[str, Estimate]

    def errors(self, method: str) -> Floats:
        return self.estimates[method].mean - self.observed


def cuts(position: Floats) -> Iterator[tuple[Indices, Indices]]:
    """The runs that a backtest fits, and those further along that it forecasts."""
    limits = np.quantile(position, _CUTS, method="lower") + TIED
    for count in sorted({int(np.sum(position <= limit)) for limit in limits} - {len(position)}):
        below, above = np.split(position.argsort(kind="stable"), [count])
        yield np.sort(below), above


def average(weights: Weights, estimates: Mapping[str, Estimate]) -> Estimate:
    """The weighted forecast. Its variance holds the methods' own, and their disagreement."""
    parts, total = [(weight, estimates[name]) for name, weight in weights.items()], sum(weights.values())
    mean = sum(weight * part.mean for weight, part in parts) / total
    variance = sum(weight * (part.variance + (part.mean - mean) ** 2) for weight, part in parts) / total
    return Estimate(np.asarray(mean), np.asarray(variance))


def variance_factor(weights: Weights, backtests: Sequence[Backtest], most: float = np.inf) -> float:
    """The mean of the squared errors over their forecast variances, each counted as at `most` so much.

    Backtests overlap and reach less far than forecasts do, so a prior of 1 counts as one more of them.
    """
    ratios = [1.0]
    for observed, estimates in backtests:
        mean, variance = average(weights, estimates)
        ratios.append(np.minimum((mean - observed) ** 2 / variance, most).mean())
    return float(np.mean(ratios))
