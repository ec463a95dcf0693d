"""Three ways to forecast the lowest loss, weighted by how well each forecasts the table's own larger runs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from marin_scaling._arrays import Floats, evenly_spread
from marin_scaling._errors import ScalingError
from marin_scaling._forecast.backtest import Backtest, Estimate, average, variance_factor
from marin_scaling._forecast.frontier import (
    Frontier,
    climbed_frontier,
    lowest_loss,
    near_posterior,
    near_surface,
    trace_frontier,
)
from marin_scaling._forecast.trend import Trend, fit_trend
from marin_scaling._isoflop.budget import Budget
from marin_scaling._isoflop.laws import climbs
from marin_scaling._laws.surface import FORMS, LossSurface
from marin_scaling._records import IsoFlopRecord

# The weights before any backtest. The trend assumes least, and the additive surface is a special case of the coupled.
_PRIOR = {"trend": 8.0, "coupled": 2.0, "additive": 1.0}
_MOST_CUTS = 4
_LEAST_RANGE = 1.5
# In log loss per e-fold of compute. Real sweeps fall hundreds of times as fast.
_LEAST_FALL = 1e-4
# A good forecast misses by about this share of the fall in log loss that it forecasts.
_GOOD_MISS = 0.05


@dataclass(frozen=True)
class FrontierMethods:
    """Every method that one set of runs supports."""

    frontier: Frontier
    trend: Trend
    surfaces: dict[str, LossSurface]

    def predict(self, log_flops: Floats) -> dict[str, Estimate]:
        """Each method's log loss. All have the variance that noise, the unknown floor and drift give the trend's."""
        mean, variance = self.trend.predict(log_flops)
        means = {"trend": mean} | {name: lowest_loss(surface, log_flops) for name, surface in self.surfaces.items()}
        return {name: Estimate(mean, variance) for name, mean in means.items()}


@dataclass(frozen=True)
class Ensemble:
    """`calibration` scales the intervals: above 1 where the backtest's errors outgrew their own intervals."""

    methods: FrontierMethods
    backtests: list[Backtest]
    weights: dict[str, float]
    calibration: float

    def predict(self, log_flops: Floats) -> tuple[Floats, Floats]:
        """The mean and the standard deviation of an optimal run's log loss."""
        mean, variance = average(self.weights, self.methods.predict(log_flops))
        return mean, np.sqrt(self.calibration**2 * variance + self.methods.frontier.noise**2)

    @property
    def best_surface(self) -> LossSurface | None:
        surfaces = self.methods.surfaces
        return surfaces[max(surfaces, key=self.weights.__getitem__)] if surfaces else None

    def backtest_errors(self) -> dict[str, float | None]:
        """Each method's mean relative miss."""
        misses = {name: [np.abs(test.errors(name)).mean() for test in self.backtests] for name in self.weights}
        return {name: float(np.mean(miss)) if miss else None for name, miss in misses.items()}


def fit_ensemble(runs: Sequence[IsoFlopRecord], budgets: Sequence[Budget], backtest: bool = True) -> Ensemble:
    methods = _fit_methods(runs, budgets, climbs(budgets))
    scaled = _backtest(methods, runs, budgets) if backtest else []
    backtests = [test for test, _ in scaled]
    weights = {name: _PRIOR[name] for name in ("trend", *methods.surfaces)}
    if not backtests:
        return Ensemble(methods, backtests, _normalised(weights), 1.0)

    for name in weights:
        miss = np.mean([np.mean(test.errors(name) ** 2 / scale) for test, scale in scaled])
        # The likelihood of errors of unknown scale. Backtests share their runs, so n of them count as sqrt(n).
        # The 1 denies a method further credit for errors smaller than a good forecast's.
        weights[name] *= float(1 + miss) ** (-math.sqrt(len(backtests)) / 2)
    weights = _normalised(weights)
    calibration = math.sqrt(variance_factor(weights, backtests))
    if calibration < 1 and climbs(budgets):
        # One surface chose these runs and moved them to the optimum, so they are smoother than new runs will be.
        calibration = math.sqrt(calibration)
    return Ensemble(methods, backtests, weights, calibration)


def _normalised(weights: dict[str, float]) -> dict[str, float]:
    return {name: weight / sum(weights.values()) for name, weight in weights.items()}


def _fit_methods(runs: Sequence[IsoFlopRecord], budgets: Sequence[Budget], climbed: bool) -> FrontierMethods:
    too_narrow = ScalingError(
        f"A forecast needs usable runs at 2 or more budgets, at least {_LEAST_RANGE} times apart. Add a budget."
    )
    if not runs:
        raise too_narrow
    surfaces: dict[str, LossSurface]
    if climbed and any(budget.runs for budget in budgets):
        posteriors = {form: near_posterior(runs, form) for form in FORMS}
        surfaces = {form: posterior.law.on_fresh_text() for form, posterior in posteriors.items()}
        frontier = climbed_frontier(budgets, posteriors["coupled"])
    else:
        surfaces = {form: fit for form in FORMS if (fit := near_surface(runs, form))}
        frontier = trace_frontier(runs, budgets, next(iter(surfaces.values()), None))
    wide = len(frontier.flops) > 1 and np.ptp(frontier.flops) > math.log(_LEAST_RANGE) - 1e-9
    if not wide and max(run.flops for run in runs) < 2 * min(run.flops for run in runs):
        raise too_narrow
    if not wide or np.polyfit(frontier.flops, frontier.loss, 1)[0] > -_LEAST_FALL:
        raise ScalingError(
            "The best loss does not fall as compute grows, so there is no trend to extend. "
            "Check that the metric is better when lower, or add larger budgets."
        )
    return FrontierMethods(frontier, fit_trend(frontier), surfaces)


def _backtest(
    whole: FrontierMethods, runs: Sequence[IsoFlopRecord], budgets: Sequence[Budget]
) -> list[tuple[Backtest, Floats]]:
    """Each backtest, with the squared errors that a good forecast would have in it."""
    frontier = whole.frontier
    points = len(frontier.flops)
    # The lowest third is never forecast: a fit to so little says little about a fit to it all.
    lasts = np.arange(max(1, points // 3), points - 1)
    backtests = []
    for last in lasts[evenly_spread(len(lasts), _MOST_CUTS)]:
        limit = math.exp(frontier.flops[last : last + 2].mean())
        below = [budget for budget in budgets if budget.flops <= limit]
        try:
            methods = _fit_methods([run for run in runs if (run.budget or run.flops) <= limit], below, climbs(budgets))
        except ScalingError:
            continue
        if methods.surfaces.keys() >= whole.surfaces.keys():
            flops, observed, std = (array[last + 1 :] for array in (frontier.flops, frontier.loss, frontier.std))
            forecasts = methods.predict(flops).items()
            estimates = {name: Estimate(mean, variance + std**2) for name, (mean, variance) in forecasts}
            scale = frontier.noise**2 + std**2 + (_GOOD_MISS * (frontier.loss[last] - observed)) ** 2
            backtests.append((Backtest(observed, estimates), scale))
    return backtests
