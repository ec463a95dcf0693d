"""Ways to forecast a run of any size and length, weighted by backtests in the direction of the question."""

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from marin_scaling._arrays import Floats, evenly_spread
from marin_scaling._errors import ScalingError
from marin_scaling._forecast.backtest import TIED, Backtest, Estimate, average, cuts, variance_factor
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
# In standard deviations. A run further off than this is more likely a bad run than a measure of the method.
_LARGEST_ERROR = 4.0
_MOST_HELD_OUT = 200


@dataclass(frozen=True)
class ModelMethods:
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
        """The optimal run's loss at the same compute, plus the coupled form's cost of being off the optimum."""
        surface = self.posteriors["coupled"]
        tokens = math.log(optimal.law.A) + optimal.law.alpha * points.flops
        best = Points.at(points.flops, tokens, math.log(self.corpus))
        lowest, std = optimal.ensemble.predict(points.flops)
        own, shared, of_best = (
            np.diag(surface.covariance(*pair)) for pair in ((points, points), (points, best), (best, best))
        )
        cost_variance = np.maximum(own - 2 * shared + of_best, 0)
        return Estimate(lowest + surface.mean(points) - surface.mean(best), std**2 + cost_variance)


@dataclass(frozen=True)
class ModelForecaster:
    """A direction's backtest is run when a model first lies that way."""

    runs: Sequence[IsoFlopRecord]
    methods: ModelMethods
    _backtests: dict[str, list[Backtest]] = field(default_factory=dict)

    @cached_property
    def points(self) -> Points:
        return Points.of(self.runs)

    def predict(self, points: Points) -> Estimate:
        estimates, weights = self.methods.predict(points), self.weights(points)
        mean, variance = average(weights, estimates)
        widening = sum(share * self._widening(direction) for direction, share in self.directions(points).items())
        return Estimate(mean, variance * np.maximum(widening, 1))

    def directions(self, points: Points) -> dict[str, Floats]:
        """Each direction's share of the way from the median run to each point."""
        seen = self.points
        ways = {name: np.maximum(along(points) - np.median(along(seen)), 0) for name, along in DIRECTIONS.items()}
        total = np.maximum(np.sum(list(ways.values()), axis=0), 1e-9)
        return {name: way / total for name, way in ways.items() if way.any()}

    def weights(self, points: Points) -> dict[str, Floats]:
        weights = {name: np.full(len(points), _PRIOR[name]) for name in self._names}
        for direction, share in self.directions(points).items():
            for name, likelihood in self._likelihoods(direction).items():
                weights[name] *= likelihood**share
        return {name: weight / sum(weights.values()) for name, weight in weights.items()}

    def backtests(self, direction: str) -> list[Backtest]:
        if direction not in self._backtests:
            self._backtests[direction] = _backtest(self.runs, DIRECTIONS[direction], self.methods)
        return self._backtests[direction]

    @property
    def _names(self) -> list[str]:
        return [name for name in _PRIOR if name != "frontier" or self.methods.optimal]

    def _likelihoods(self, direction: str) -> dict[str, float]:
        """Each method's likelihood, given its backtest errors. Backtests share runs, so n of them count as sqrt(n)."""
        backtests = self.backtests(direction)
        costs = dict.fromkeys(self._names, 0.0)
        for test in backtests:
            # An error below half the narrowest std earns a method no further credit.
            scale = np.min([estimate.variance for estimate in test.estimates.values()], axis=0) / 4
            for name in costs:
                costs[name] += np.log1p(test.errors(name) ** 2 / scale).mean()
        return {name: math.exp(-cost / math.sqrt(len(backtests) or 1)) for name, cost in costs.items()}

    def _widening(self, direction: str) -> float:
        weights = {name: _PRIOR[name] * likelihood for name, likelihood in self._likelihoods(direction).items()}
        return variance_factor(weights, self.backtests(direction), _LARGEST_ERROR**2)


def fit_model_forecaster(sweep: Sweep) -> ModelForecaster:
    return ModelForecaster([*sweep.usable, *sweep.cut_down], _fit_methods(sweep, backtest=True))


def _fit_methods(sweep: Sweep, backtest: bool, with_frontier: bool = True) -> ModelMethods:
    points, loss = settings_of([*sweep.usable, *sweep.cut_down])
    if len(points) < FEWEST_SETTINGS:
        raise ScalingError(
            f"A forecast of a chosen model needs {FEWEST_SETTINGS} usable runs that differ in size or length. "
            f"There are {len(loss)}."
        )
    for name, values in (("size", points.size), ("length", points.tokens)):
        if np.ptp(values) < TIED:
            raise ScalingError(f"The runs are all of one {name}, so nothing shows what another would do. Add some.")
    optimal = None
    if with_frontier and (sweep.law or sweep.is_climb) and sweep.flops_match_budgets:
        with contextlib.suppress(ScalingError):
            optimal = fit_forecaster(sweep, backtest)
    corpus = max((run.tokens / epochs(run) for run in sweep.usable if epochs(run) > REPEATING), default=math.inf)
    return ModelMethods({form: fit_posterior(points, loss, form) for form in FORMS}, optimal, corpus)


def _backtest(runs: Sequence[IsoFlopRecord], along: Callable[[Points], Floats], whole: ModelMethods) -> list[Backtest]:
    backtests = []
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
        backtests.append(Backtest(observed[sample], {"frontier": estimates["coupled"]} | estimates))
    return backtests
