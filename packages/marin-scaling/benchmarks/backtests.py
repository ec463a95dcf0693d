"""Forecasts of real runs that the fit has not seen, and the plain method to set them against."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from marin_scaling import Forecast, IsoFlopRecord, ModelForecast, ScalingError, fit_scaling_laws, forecast_loss

Runs = Sequence[IsoFlopRecord]
_FEWEST_BUDGETS = 3


@dataclass(frozen=True)
class Outcome:
    """`distance` is the forecast's budget over the largest that was fitted."""

    forecast: Forecast | ModelForecast
    observed: float
    distance: float

    @property
    def error(self) -> float:
        return self.forecast.loss / self.observed - 1

    @property
    def covered(self) -> bool:
        return self.forecast.low <= self.observed <= self.forecast.high

    @property
    def half_width(self) -> float:
        return (self.forecast.high - self.forecast.low) / (2 * self.forecast.loss)


def best_losses(runs: Runs) -> dict[float, float]:
    """The best run's loss at each budget of three or more runs, by rising budget."""
    (budgets,) = fit_scaling_laws(runs).budgets.values()
    return {b.flops: min(run.metric for run in b.runs) for b in budgets if len(b.runs) >= 3}


def up_to(runs: Runs, budget: float) -> list[IsoFlopRecord]:
    return [run for run in runs if (run.budget or run.flops) <= 1.001 * budget]


def ten_times_out(runs: Runs) -> tuple[Outcome, float]:
    """The largest budget's best run, from the runs at least ten times smaller; and the plain method's error."""
    target, observed = max(best_losses(runs).items())
    seen = up_to(runs, target / 10)
    (forecast,) = forecast_loss(seen, target)
    distance = target / max(run.budget or run.flops for run in seen)
    return Outcome(forecast, observed, distance), plain_forecast(seen, target) / observed - 1


def every_cut(runs: Runs) -> Iterator[Outcome]:
    """Each larger budget's best run, from the three smallest budgets, from the four smallest, and so on."""
    best = best_losses(runs)
    budgets = list(best)
    for index in range(_FEWEST_BUDGETS, len(budgets)):
        last, beyond = budgets[index - 1], budgets[index:]
        try:
            forecasts = forecast_loss(up_to(runs, last), beyond)
        except ScalingError:
            continue
        yield from (Outcome(forecast, best[forecast.flops], forecast.flops / last) for forecast in forecasts)


def plain_forecast(runs: Runs, flops: float) -> float:
    """Delphi's method: E + k C^-gamma by least squares through the parabolas' minima."""
    minima = fit_scaling_laws(runs).minima_records
    if len(minima) < _FEWEST_BUDGETS:
        return np.nan
    return floor_law([(minimum.flops, minimum.loss_at_optimal) for minimum in minima])(flops)


def floor_law(points: Sequence[tuple[float, float]]) -> Callable[[float], float]:
    """E + k C^-gamma by least squares through (FLOPs, loss) pairs, with E not below zero."""
    compute, loss = np.array(points).T
    unit, fits = compute.max(), []
    for gamma in np.geomspace(0.005, 1, 200):
        power = (compute / unit) ** -gamma
        k = np.cov(power, loss)[0, 1] / np.var(power, ddof=1)
        floor = max(loss.mean() - k * power.mean(), 0)
        k = power @ (loss - floor) / (power @ power)
        fits.append((np.sum((floor + k * power - loss) ** 2), floor, k, gamma))
    _, floor, k, gamma = min(fits)
    return lambda flops: floor + k * (flops / unit) ** -gamma
