"""A model's accuracy on tasks, by two routes: through its loss, and through each task's own bits per byte."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from marin_scaling._arrays import Z_95, Floats, evenly_spread, log_column
from marin_scaling._errors import ScalingError
from marin_scaling._forecast.any_model import ModelForecaster, fit_model_forecaster
from marin_scaling._forecast.models import AnyModel, as_points, priced, shows_repeats
from marin_scaling._isoflop.laws import fit_sweep
from marin_scaling._labels import only_label
from marin_scaling._laws.link import fit_link
from marin_scaling._laws.points import Points
from marin_scaling._laws.posterior import fit_posterior
from marin_scaling._records import TaskScore
from marin_scaling._table.reader import Runs

# The best runs must beat chance, or else the worst runs, by this much.
_LEAST_RISE = 0.03
_FEWEST_RUNS, _MOST_RUNS = 5, 100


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
    records: Runs, models: Iterable[AnyModel], *, chance: Mapping[str, float] | None = None
) -> list[AccuracyForecast]:
    """One forecast for each model, of every task in the runs' `tasks`. `chance` is a task's accuracy by guessing."""
    return predict_accuracy(fit_model_forecaster(fit_sweep(only_label(records))), list(models), chance or {})


def predict_accuracy(
    forecaster: ModelForecaster, models: Sequence[AnyModel], chance: Mapping[str, float]
) -> list[AccuracyForecast]:
    scores = [{score.task: score for score in run.tasks} for run in forecaster.runs]
    names = list(dict.fromkeys(name for own in scores for name in own))
    _check(names, scores, chance)
    if not models:
        return []
    points = as_points(priced(models, forecaster.runs))
    points = points if shows_repeats(forecaster.runs) else points.fresh()
    loss = forecaster.mean(points), forecaster.variance(points)

    columns = {name: [own.get(name, TaskScore(name, math.nan)) for own in scores] for name in names}
    tasks = {name: _forecast(forecaster, column, chance.get(name), points, loss) for name, column in columns.items()}
    if len(names) == 1:
        means = tasks[names[0]]
    else:
        averages = np.mean([[score.accuracy for score in column] for column in columns.values()], axis=0)
        guess = float(np.mean([chance[name] for name in names])) if chance.keys() == set(names) else None
        means = _forecast(forecaster, [TaskScore("mean", share) for share in averages], guess, points, loss)
    return [AccuracyForecast({name: tasks[name][index] for name in names}, mean) for index, mean in enumerate(means)]


def _check(names: Sequence[str], scores: Sequence[Mapping[str, TaskScore]], chance: Mapping[str, float]) -> None:
    if not names:
        raise ScalingError("No usable run has a task's score, so there is no accuracy to forecast.")
    if unknown := chance.keys() - set(names):
        raise ScalingError(f"There is a chance for {min(unknown)!r}, which is none of the tasks: {', '.join(names)}.")
    accuracies = ((name, score.accuracy) for own in scores for name, score in own.items())
    for name, share in (*chance.items(), *accuracies):
        if share < 0 or share > 1:
            raise ScalingError(f"Accuracies are shares from 0 to 1, and {name!r} has {share:g}.")


def _forecast(
    forecaster: ModelForecaster,
    scores: Sequence[TaskScore],
    chance: float | None,
    points: Points,
    forecast_loss: tuple[Floats, Floats],
) -> list[Accuracy]:
    """`forecast_loss` is the mean and the variance of the log loss at `points`."""
    accuracy, bits = np.array([(score.accuracy, score.bits_per_byte) for score in scores], dtype=np.float64).T
    runs = np.flatnonzero(np.isfinite(accuracy))
    runs = runs[evenly_spread(len(runs), _MOST_RUNS)]
    loss = log_column(forecaster.runs, "metric")[runs]
    if reason := _why_not(accuracy[runs], loss, chance):
        return [Accuracy(None, None, None, reason)] * len(points)
    routes = [fit_link(loss, accuracy[runs], chance).predict(*forecast_loss)]

    runs = runs[(bits[runs] > 0) & (bits[runs] < math.inf)]
    if len(runs) >= max(_FEWEST_RUNS, 0.75 * len(loss)) and _rises_as_it_falls(accuracy[runs], np.log(bits[runs])):
        surface = fit_posterior(forecaster.points[runs], np.log(bits[runs]))
        link = fit_link(np.log(bits[runs]), accuracy[runs], chance)
        routes.append(link.predict(surface.mean(points), surface.variance(points)))
    means, variances = np.array(routes).transpose(1, 0, 2)
    mean, reach = means.mean(axis=0), Z_95 * np.sqrt(variances.mean(axis=0) + means.var(axis=0))
    return [Accuracy(*row) for row in np.clip([mean, mean - reach, mean + reach], 0, 1).T.tolist()]


def _why_not(accuracy: Floats, loss: Floats, chance: float | None) -> str | None:
    if len(loss) < _FEWEST_RUNS:
        return f"it takes {_FEWEST_RUNS} usable runs with a score, and there are {len(loss)}"
    ranked, few = accuracy[loss.argsort(kind="stable")], max(2, len(loss) // 6)
    best, worst = ranked[:few].mean(), ranked[-few:].mean()
    if chance is not None and best < chance + _LEAST_RISE:
        return "even the best runs answer it by chance"
    if not _rises_as_it_falls(accuracy, loss) or (chance is None and best < worst + _LEAST_RISE):
        return "better runs hardly score higher, as when all answer by chance"
    return None


def _rises_as_it_falls(accuracy: Floats, loss: Floats) -> bool:
    """Whether their correlation is below zero by a t statistic of 3."""
    varies = np.ptp(accuracy) > 0 and np.ptp(loss) > 0
    return bool(varies and np.corrcoef(loss, accuracy)[0, 1] < -3 / math.sqrt(len(loss) + 7))
