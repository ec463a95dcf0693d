"""Ways to forecast a run of any size and length, weighed by backtests in the direction of the question."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from marin_scaling._arrays import Floats, Indices, evenly_spread
from marin_scaling._errors import ScalingError
from marin_scaling._forecast.optimal import Forecaster, fit_forecaster
from marin_scaling._isoflop.laws import Sweep, fit_sweep
from marin_scaling._isoflop.screening import REPEATING
from marin_scaling._laws.points import Points, settings_of
from marin_scaling._laws.posterior import Posterior, fit_posterior
from marin_scaling._laws.surface import FORMS
from marin_scaling._records import IsoFlopRecord, epochs

FEWEST_SETTINGS = 5
# The weights before any backtest. Only an IsoFLOP sweep has a frontier, and on it the frontier assumes least.
_PRIOR = {"frontier": 6.0, "coupled": 2.0, "additive": 1.0}
DIRECTIONS: dict[str, Callable[[Points], Floats]] = {
    "more compute": lambda points: points.flops,
    "longer": lambda points: points.length,
    "shorter": lambda points: -points.length,
    "more epochs": lambda points: points.epochs,
}
# A backtest fits the runs up to these quantiles of its direction, and forecasts the rest.
_CUTS = (0.6, 0.8)
# Runs of one budget, or of one length, stay on one side of a cut.
_TIED = 0.1
# In standard deviations. A run further off than this is more likely a bad run than a measure of the method.
_WORST_SURPRISE = 4.0
_MOST_HELD_OUT = 200


class Estimate(NamedTuple):
    """Of log loss."""

    mean: Floats
    variance: Floats


@dataclass(frozen=True)
class Methods:
    """The two forms and, for an IsoFLOP sweep, the forecast of its optimal runs.

    `corpus` is the unique tokens that optimal runs are limited to: infinite unless the sweep itself repeats its text.
    """

    posteriors: dict[str, Posterior]
    optimal: Forecaster | None
    corpus: float

    def predict(self, points: Points) -> dict[str, Estimate]:
        estimates = {name: Estimate(fit.mean(points), fit.variance(points)) for name, fit in self.posteriors.items()}
        return ({"frontier": self._from_frontier(self.optimal, points)} if self.optimal else {}) | estimates

    def _from_frontier(self, optimal: Forecaster, points: Points) -> Estimate:
        """The optimal run's loss at the same compute, plus what the coupled form charges for being off the optimum."""
        surface = self.posteriors["coupled"]
        tokens = math.log(optimal.law.A) + optimal.law.alpha * points.flops
        best = Points.at(points.flops, tokens, math.log(self.corpus))
        lowest, deviation = optimal.ensemble.predict(points.flops)
        own, shared, of_best = (
            np.diag(surface.covariance(*pair)) for pair in ((points, points), (points, best), (best, best))
        )
        charge_variance = np.maximum(own - 2 * shared + of_best, 0)
        return Estimate(lowest + surface.mean(points) - surface.mean(best), deviation**2 + charge_variance)


class Trial(NamedTuple):
    observed: Floats
    estimates: dict[str, Estimate]


@dataclass(frozen=True)
class Blend:
    """A direction's backtest is run when a question first leans that way."""

    runs: Sequence[IsoFlopRecord]
    methods: Methods
    _trials: dict[str, list[Trial]] = field(default_factory=dict)

    @cached_property
    def points(self) -> Points:
        return Points.of(self.runs)

    def predict(self, points: Points) -> Estimate:
        estimates, weights = self.methods.predict(points), self.weights(points)
        mean, variance = mixed(weights, estimates)
        widening = sum(share * self._widening(direction) for direction, share in self.leanings(points).items())
        return Estimate(mean, variance * np.maximum(widening, 1))

    def leanings(self, points: Points) -> dict[str, Floats]:
        """Each direction's share of the way from the median run to each point."""
        seen = self.points
        ways = {name: np.maximum(along(points) - np.median(along(seen)), 0) for name, along in DIRECTIONS.items()}
        total = np.maximum(np.sum(list(ways.values()), axis=0), 1e-9)
        return {name: way / total for name, way in ways.items() if way.any()}

    def weights(self, points: Points) -> dict[str, Floats]:
        weights = {name: np.full(len(points), _PRIOR[name]) for name in self._names}
        for direction, share in self.leanings(points).items():
            for name, likelihood in self._likelihoods(direction).items():
                weights[name] *= likelihood**share
        return {name: weight / sum(weights.values()) for name, weight in weights.items()}

    def trials(self, direction: str) -> list[Trial]:
        if direction not in self._trials:
            self._trials[direction] = _backtest(self.runs, DIRECTIONS[direction], self.methods)
        return self._trials[direction]

    @property
    def _names(self) -> list[str]:
        return [name for name in _PRIOR if name != "frontier" or self.methods.optimal]

    def _likelihoods(self, direction: str) -> dict[str, float]:
        """Of errors of unknown scale, against half the narrowest deviation. Cuts share runs, so n count as sqrt(n)."""
        trials = self.trials(direction)
        misses: dict[str, list[float]] = {name: [] for name in self._names}
        for observed, estimates in trials:
            yardstick = np.min([estimate.variance for estimate in estimates.values()], axis=0) / 4
            for name, own in misses.items():
                own.append(np.log1p((estimates[name].mean - observed) ** 2 / yardstick).mean())
        return {name: math.exp(-sum(own) / math.sqrt(len(trials) or 1)) for name, own in misses.items()}

    def _widening(self, direction: str) -> float:
        """The backtest's squared errors over their own variances, with one notional trial of exactly 1."""
        weights = {name: _PRIOR[name] * likelihood for name, likelihood in self._likelihoods(direction).items()}
        surprises = [1.0]
        for observed, estimates in self.trials(direction):
            mean, variance = mixed({name: np.array(weight) for name, weight in weights.items()}, estimates)
            surprises.append(np.minimum((mean - observed) ** 2 / variance, _WORST_SURPRISE**2).mean())
        return float(np.mean(surprises))


def fit_blend(sweep: Sweep) -> Blend:
    return Blend([*sweep.usable, *sweep.cut_down], _fit_methods(sweep, backtest=True))


def mixed(weights: dict[str, Floats], estimates: dict[str, Estimate]) -> Estimate:
    """The weighted forecast, whose variance holds the methods' own and their disagreement."""
    total = sum(weights.values())
    mean = sum(weight * estimates[name].mean for name, weight in weights.items()) / total
    spread = sum(
        weight * (estimates[name].variance + (estimates[name].mean - mean) ** 2) for name, weight in weights.items()
    )
    return Estimate(np.asarray(mean), np.asarray(spread / total))


def _fit_methods(sweep: Sweep, backtest: bool, with_frontier: bool = True) -> Methods:
    points, loss = settings_of([*sweep.usable, *sweep.cut_down])
    if len(points) < FEWEST_SETTINGS:
        raise ScalingError(
            f"A forecast of a chosen model needs {FEWEST_SETTINGS} usable runs that differ in size or length. "
            f"There are {len(loss)}."
        )
    for name, values in (("size", points.size), ("length", points.tokens)):
        if np.ptp(values) < _TIED:
            raise ScalingError(f"The runs are all of one {name}, so nothing shows what another would do. Add some.")
    optimal = None
    if with_frontier and (sweep.law or sweep.is_climb) and sweep.flops_match_budgets:
        with contextlib.suppress(ScalingError):
            optimal = fit_forecaster(sweep, backtest)
    corpus = max((run.tokens / epochs(run) for run in sweep.usable if epochs(run) > REPEATING), default=math.inf)
    return Methods({form: fit_posterior(points, loss, form) for form in FORMS}, optimal, corpus)


def cuts(position: Floats) -> Iterator[tuple[Indices, Indices]]:
    """The runs that a backtest fits, and those further along that it forecasts."""
    limits = np.quantile(position, _CUTS, method="lower") + _TIED
    for count in sorted({int(np.sum(position <= limit)) for limit in limits} - {len(position)}):
        below, above = np.split(position.argsort(kind="stable"), [count])
        yield np.sort(below), above


def _backtest(runs: Sequence[IsoFlopRecord], along: Callable[[Points], Floats], whole: Methods) -> list[Trial]:
    trials = []
    for below, above in cuts(along(Points.of(runs))):
        seen = [runs[index] for index in below]
        points, observed = settings_of([runs[index] for index in above])
        sample = evenly_spread(len(points), _MOST_HELD_OUT)
        try:
            methods = _fit_methods(fit_sweep(seen), backtest=False, with_frontier=whole.optimal is not None)
        except ScalingError:
            continue
        estimates = methods.predict(points[sample])
        # A cut may leave no budget bracketed. Its frontier would then be the coupled form's own.
        trials.append(Trial(observed[sample], {"frontier": estimates["coupled"]} | estimates))
    return trials
