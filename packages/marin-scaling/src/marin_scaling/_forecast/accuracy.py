"""A model's accuracy on tasks, from the forecast of its loss."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from marin_scaling._arrays import Floats, log_column
from marin_scaling._errors import ScalingError
from marin_scaling._forecast.anywhere import Blend, fit_blend
from marin_scaling._forecast.models import AnyModel, predict_models
from marin_scaling._forecast.trend import Z_95
from marin_scaling._isoflop.laws import fit_sweep
from marin_scaling._laws.link import fit_link
from marin_scaling._records import IsoFlopRecord, only_label

_FEWEST_RUNS = 5


@dataclass(frozen=True)
class Accuracy:
    """A share from 0 to 1, between `low` and `high` at 95%. Where it is not yet forecastable, only a `reason`."""

    value: float | None
    low: float | None
    high: float | None
    reason: str | None = None


@dataclass(frozen=True)
class AccuracyForecast:
    """`mean` is over all the tasks, those with no forecast of their own included."""

    tasks: dict[str, Accuracy]
    mean: Accuracy


def forecast_accuracy(
    records: Iterable[IsoFlopRecord], models: Iterable[AnyModel], *, chance: Mapping[str, float] | None = None
) -> list[AccuracyForecast]:
    """One forecast for each model, of every task in the runs' `tasks`. `chance` is a task's accuracy by guessing."""
    return predict_accuracy(fit_blend(fit_sweep(only_label(records))), list(models), chance or {})


def predict_accuracy(blend: Blend, models: Sequence[AnyModel], chance: Mapping[str, float]) -> list[AccuracyForecast]:
    names = list(dict.fromkeys(score.task for run in blend.runs for score in run.tasks))
    if not names:
        raise ScalingError("No usable run has a task's score, so there is no accuracy to forecast.")
    scores = [{score.task: score.accuracy for score in run.tasks} for run in blend.runs]
    table = np.array([[own.get(name, math.nan) for own in scores] for name in names])
    loss = log_column(blend.runs, "metric")
    losses = [(math.log(f.loss), (math.log(f.high / f.loss) / Z_95) ** 2) for f in predict_models(blend, models)]

    def forecasts(accuracy: Floats, guess: float | None) -> list[Accuracy]:
        known = np.isfinite(accuracy)
        if reason := _why_not(loss[known], accuracy[known], guess):
            return [Accuracy(None, None, None, reason)] * len(models)
        link = fit_link(loss[known], accuracy[known], guess)
        return [_bounded(*link.predict(*each)) for each in losses]

    tasks = {name: forecasts(row, chance.get(name)) for name, row in zip(names, table, strict=True)}
    guess = float(np.mean([chance[name] for name in names])) if chance.keys() >= set(names) else None
    means = forecasts(table.mean(axis=0), guess)
    return [AccuracyForecast({name: tasks[name][index] for name in names}, mean) for index, mean in enumerate(means)]


def _why_not(loss: Floats, accuracy: Floats, chance: float | None) -> str | None:
    if len(loss) < _FEWEST_RUNS:
        return f"only {len(loss)} usable runs have a score, and it takes {_FEWEST_RUNS}"
    if np.ptp(accuracy) == 0 or np.corrcoef(loss, accuracy)[0, 1] > -3 / math.sqrt(len(loss) + 7):
        return "the runs answer it by chance: better runs do not score higher"
    if chance is not None and accuracy[loss.argsort()[:3]].mean() < chance + 0.02:
        return "even the best runs answer it by chance"
    return None


def _bounded(mean: float, variance: float) -> Accuracy:
    reach = Z_95 * math.sqrt(variance)
    return Accuracy(mean, max(0.0, mean - reach), min(1.0, mean + reach))
