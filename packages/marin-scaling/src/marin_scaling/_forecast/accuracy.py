"""A model's accuracy on tasks, by two routes: through its loss, and through each task's own bits per byte."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from marin_scaling._arrays import Floats, Indices, evenly_spread, log_column
from marin_scaling._errors import ScalingError
from marin_scaling._forecast.any_model import FEWEST_SETTINGS, ModelForecaster, fit_model_forecaster
from marin_scaling._forecast.backtest import Backtest, Estimate, average, cuts, variance_factor
from marin_scaling._forecast.models import AnyModel, as_points, priced, shows_repeats
from marin_scaling._forecast.trend import Z_95
from marin_scaling._isoflop.laws import fit_sweep
from marin_scaling._labels import only_label
from marin_scaling._laws.link import fit_link
from marin_scaling._laws.points import Points
from marin_scaling._laws.posterior import fit_posterior
from marin_scaling._records import TaskScore
from marin_scaling._table.reader import Runs

# The best runs must beat chance, or else the worst runs, by this much.
_LEAST_RISE = 0.03
# Misses below this come from the choice of a task's items, and give no route any credit.
_GOOD_MISS = 0.01
_MOST_RUNS = 100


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


@dataclass(frozen=True)
class _Task:
    """The runs that have a score. `routes` holds their log losses, and the logs of the task's bits per byte."""

    points: Points
    accuracy: Floats
    routes: dict[str, Floats]
    chance: float | None

    def only(self, runs: Indices) -> "_Task":
        routes = {name: values[runs] for name, values in self.routes.items()}
        return _Task(self.points[runs], self.accuracy[runs], routes, self.chance)

    def predict(self, points: Points, loss: Estimate | None = None) -> dict[str, Estimate]:
        """The accuracy by each route. `loss` is a better forecast of the log loss than one surface gives."""
        estimates = {}
        for name, values in self.routes.items():
            driver = loss if loss and name == "loss" else _by_surface(self.points, values, points)
            estimates[name] = Estimate(*fit_link(values, self.accuracy, self.chance).predict(*driver))
        return estimates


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
    loss = forecaster.predict(points)

    columns = {name: [own.get(name, TaskScore(name, math.nan)) for own in scores] for name in names}
    tasks = {
        name: _forecast(_task(forecaster, column, chance.get(name)), points, loss) for name, column in columns.items()
    }
    averages = np.mean([[score.accuracy for score in column] for column in columns.values()], axis=0)
    guess = float(np.mean([chance[name] for name in names])) if chance.keys() == set(names) else None
    means = _forecast(_task(forecaster, [TaskScore("mean", share) for share in averages], guess), points, loss)
    by_model = [{name: tasks[name][index] for name in names} for index in range(len(models))]
    return [
        AccuracyForecast(own, _agreeing(mean, list(own.values()))) for own, mean in zip(by_model, means, strict=True)
    ]


def _check(names: Sequence[str], scores: Sequence[Mapping[str, TaskScore]], chance: Mapping[str, float]) -> None:
    if not names:
        raise ScalingError("No usable run has a task's score, so there is no accuracy to forecast.")
    if unknown := chance.keys() - set(names):
        raise ScalingError(f"There is a chance for {min(unknown)!r}, which is none of the tasks: {', '.join(names)}.")
    accuracies = ((name, score.accuracy) for own in scores for name, score in own.items())
    for name, share in (*chance.items(), *accuracies):
        if share < 0 or share > 1:
            raise ScalingError(f"Accuracies are shares from 0 to 1, and {name!r} has {share:g}.")


def _task(forecaster: ModelForecaster, scores: Sequence[TaskScore], chance: float | None) -> _Task:
    accuracy = np.array([score.accuracy for score in scores], dtype=np.float64)
    bits = np.array([score.bits_per_byte for score in scores], dtype=np.float64)
    routes, scored = {"loss": log_column(forecaster.runs, "metric")}, np.isfinite(accuracy)
    has_bits = scored & (bits > 0) & (bits < math.inf)
    if has_bits.sum() >= max(FEWEST_SETTINGS, 0.75 * scored.sum()):
        routes["bits"], scored = np.log(np.where(has_bits, bits, 1)), has_bits
    runs = np.flatnonzero(scored)
    return _Task(forecaster.points, accuracy, routes, chance).only(runs[evenly_spread(len(runs), _MOST_RUNS)])


def _forecast(task: _Task, points: Points, loss: Estimate) -> list[Accuracy]:
    if reason := _why_not(task):
        return [Accuracy(None, None, None, reason)] * len(points)
    if "bits" in task.routes and not _rises_as_it_falls(task.accuracy, task.routes["bits"]):
        task = replace(task, routes={"loss": task.routes["loss"]})
    weights, widening = _backtest(task)
    mean, variance = average(weights, task.predict(points, loss))
    reach = Z_95 * np.sqrt(widening * variance)
    return [Accuracy(*row) for row in np.clip([mean, mean - reach, mean + reach], 0, 1).T.tolist()]


def _backtest(task: _Task) -> tuple[dict[str, Floats], float]:
    """Each route's weight, and the factor on the variance, from forecasts of the larger runs by the smaller."""
    backtests = [
        Backtest(task.accuracy[above], task.only(below).predict(task.points[above]))
        for below, above in cuts(task.points.flops)
        if len(below) >= FEWEST_SETTINGS
    ]
    weights = {}
    for name in task.routes:
        misses = [np.log1p(np.mean(test.errors(name) ** 2) / _GOOD_MISS**2) for test in backtests]
        # As for the loss: the likelihood of errors of unknown scale, where n backtests count as sqrt(n).
        weights[name] = np.exp(-np.sum(misses) / (2 * math.sqrt(len(backtests) or 1)))
    return weights, max(1.0, variance_factor(weights, backtests))


def _by_surface(seen: Points, values: Floats, points: Points) -> Estimate:
    posterior = fit_posterior(seen, values, "coupled")
    return Estimate(posterior.mean(points), posterior.variance(points))


def _why_not(task: _Task) -> str | None:
    runs, loss = len(task.accuracy), task.routes["loss"]
    if runs < FEWEST_SETTINGS:
        return f"it takes {FEWEST_SETTINGS} usable runs with a score, and there are {runs}"
    ranked, few = task.accuracy[loss.argsort(kind="stable")], max(2, runs // 6)
    best, worst = ranked[:few].mean(), ranked[-few:].mean()
    if task.chance is not None and best < task.chance + _LEAST_RISE:
        return "even the best runs answer it by chance"
    if not _rises_as_it_falls(task.accuracy, loss) or (task.chance is None and best < worst + _LEAST_RISE):
        return "better runs hardly score higher, as when all answer by chance"
    return None


def _rises_as_it_falls(accuracy: Floats, loss: Floats) -> bool:
    """Whether their correlation is below zero by a t statistic of 3."""
    varies = np.ptp(accuracy) > 0 and np.ptp(loss) > 0
    return bool(varies and np.corrcoef(loss, accuracy)[0, 1] < -3 / math.sqrt(len(loss) + 7))


def _agreeing(mean: Accuracy, tasks: Sequence[Accuracy]) -> Accuracy:
    """The mean's own forecast, moved to the mean of the tasks' where each has one."""
    values = [task.value for task in tasks if task.value is not None]
    if len(tasks) == 1:
        return tasks[0]
    if len(values) < len(tasks) or mean.value is None or mean.low is None or mean.high is None:
        return mean
    shift = float(np.mean(values)) - mean.value
    return Accuracy(mean.value + shift, max(0.0, mean.low + shift), min(1.0, mean.high + shift))
