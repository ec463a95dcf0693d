"""Forecasts of real runs that the fit has not seen, and the plain method to set them against."""

from collections.abc import Iterator, Sequence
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
    compute, loss = np.array([(m.flops / flops, m.loss_at_optimal) for m in minima]).T
    best = (np.inf, np.nan)
    for gamma in np.geomspace(0.005, 1, 400):
        design = np.stack([np.ones_like(compute), compute**-gamma], axis=1)
        floor, k = np.linalg.lstsq(design, loss)[0]
        if floor >= 0:
            best = min(best, (np.sum((design @ (floor, k) - loss) ** 2), floor + k))
    return best[1]
