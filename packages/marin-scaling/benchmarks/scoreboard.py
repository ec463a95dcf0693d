"""Every question on every table, ten times out, beside a plain method: python benchmarks/scoreboard.py FOLDER

Each table counts once in a question's mean, however many forecasts it gives. Name questions to score only those.
"""

import math
import os
import sys
import warnings
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import numpy as np
import questions
import studies
from backtests import floor_law, plain_forecast
from marin_scaling import (
    ChosenModel,
    ScalingError,
    compare_variants,
    fit_loss_surface,
    forecast_accuracy,
    forecast_loss,
    forecast_models,
)
from scipy.optimize import least_squares
from scipy.special import expit


class Score(NamedTuple):
    """One forecast. Errors are signed, and `right` says whether each of the two methods named the winner."""

    table: str
    error: float
    covered: bool
    half_width: float
    plain_error: float = math.nan
    right: tuple[float, float] = (math.nan, math.nan)


def of_loss(table, forecast, run, plain):
    half_width = (forecast.high - forecast.low) / (2 * forecast.loss)
    covered = forecast.low <= run.metric <= forecast.high
    return Score(
        table, 100 * (forecast.loss / run.metric - 1), covered, 100 * half_width, 100 * (plain / run.metric - 1)
    )


def optimal_run(case, plain=True):
    """In percent, beside parabolas and a power law with a floor."""
    (run,) = case.unseen
    flops = run.budget or run.flops
    by_parabolas = plain_forecast(case.seen, flops) if plain else math.nan
    return [of_loss(case.table, forecast_loss(case.seen, flops)[0], run, by_parabolas)]


def single_run(case, plain=True):
    """In percent, beside a power law with a floor."""
    (run,) = case.unseen
    by_law = floor_law([(each.flops, each.metric) for each in case.seen])(run.flops) if plain else math.nan
    return [of_loss(case.table, forecast_loss(case.seen, run.flops)[0], run, by_law)]


def chosen_model(case, plain=True):
    """In percent, beside the coupled surface."""
    forecasts = forecast_models(
        case.seen, [ChosenModel(run.params, run.tokens, None, run.flops) for run in case.unseen]
    )
    surface = _surface(case.seen) if plain else None
    return [
        of_loss(case.table, forecast, run, surface.loss(run.params, run.tokens) if surface else math.nan)
        for forecast, run in zip(forecasts, case.unseen, strict=True)
    ]


def _surface(runs):
    try:
        return fit_loss_surface(runs, "coupled")
    except ScalingError:
        return None


def task(case, plain=True):
    """In points, beside a sigmoid of the coupled surface's loss."""
    forecasts = forecast_accuracy(case.seen, [(run.params, run.tokens) for run in case.unseen])
    surface, scores = _surface(case.seen) if plain else None, []
    for index, name in enumerate(forecasts[0].tasks):
        if forecasts[0].tasks[name].value is None:
            continue
        sigmoid = _sigmoid([(run.metric, run.tasks[index].accuracy) for run in case.seen]) if surface else None
        for forecast, run in zip(forecasts, case.unseen, strict=True):
            own, seen = forecast.tasks[name], run.tasks[index].accuracy
            by_sigmoid = sigmoid(surface.loss(run.params, run.tokens)) if surface else math.nan
            covered, half_width = own.low <= seen <= own.high, 50 * (own.high - own.low)
            scores.append(Score(case.table, 100 * (own.value - seen), covered, half_width, 100 * (by_sigmoid - seen)))
    return scores


def _sigmoid(points):
    loss, accuracy = np.array(points).T

    def curve(parameters, loss):
        floor, ceiling, steepness, centre = parameters
        return floor + (ceiling - floor) * expit(steepness * (centre - loss))

    start, bounds = (accuracy.min(), 0.95, 2, loss.min()), ((0, 0, 0, 0), (1, 1, 50, 20))
    best = least_squares(lambda parameters: curve(parameters, loss) - accuracy, start, bounds=bounds, max_nfev=40).x
    return lambda loss: curve(best, loss)


def multiplier(case, plain=True):
    """The log multiplier, beside that of the two labels' best runs at the largest budget that was fitted."""
    ours, theirs, *best = case.unseen
    truth = questions.log_multiplier(ours, theirs, best)
    found = compare_variants(case.seen, ours.label, ours.flops)[theirs.label]
    if not found.targets:
        raise ScalingError(found.headline)
    value, low, high = np.log([found.targets[0].multiplier, found.targets[0].low, found.targets[0].high])
    last = [min((r for r in case.seen if r.label == run.label), key=lambda r: r.metric) for run in (ours, theirs)]
    persists = questions.log_multiplier(*last, [run for run in best if run.flops < ours.flops / 9])
    right = (value * truth > 0, persists * truth > 0)
    return [Score(case.table, value - truth, low <= truth <= high, (high - low) / 2, persists - truth, right)]


QUESTIONS = {
    "optimal": (questions.optimal_runs, optimal_run),
    "single": (questions.single_runs, single_run),
    "chosen": (questions.chosen_models, chosen_model),
    "task": (questions.tasks, task),
    "multiplier": (questions.variant_pairs, multiplier),
}


def score(cases, method, plain=True):
    """The scores by table, and how many cases were declined."""
    tables, declined = defaultdict(list), 0
    for case in cases:
        try:
            for each in method(case, plain):
                tables[each.table].append(each)
        except ScalingError:
            declined += 1
    return dict(tables), declined


def summary(scores):
    """Mean absolute error, bias, coverage, half-width, the plain method's error, and how often each was right."""
    _, error, covered, half_width, plain, right = zip(*scores, strict=True)
    means = [np.abs(error), error, covered, half_width, np.abs(plain), *zip(*right, strict=True)]
    return np.array([np.nanmean(np.array(values, dtype=float)) for values in means])


def show(name, count, figures):
    error, bias, covered, half_width, plain, right, plain_right = figures
    winner = "" if math.isnan(right) else f"  winner {right:.0%}, plain {plain_right:.0%}"
    print(
        f"  {name:22}{count:5}  error {error:5.2f}  bias {bias:+5.2f}  covered {covered:4.0%}  ±{half_width:5.2f}"
        f"  plain {plain:5.2f}{winner}",
        flush=True,
    )


def main():
    warnings.simplefilter("ignore")
    folder, *names = sys.argv[1:] or sys.exit(__doc__)
    for name, (cases, method) in QUESTIONS.items():
        if name in names or not names:
            tables, declined = score(cases(Path(folder)), method)
            print(f"{name}: {method.__doc__} Cases declined: {declined}.")
            for table, scores in tables.items():
                show(table, len(scores), summary(scores))
            if tables:
                show("mean of tables", len(tables), np.nanmean([summary(each) for each in tables.values()], axis=0))
    for study in (studies.tuning, studies.mixtures):
        if study.__name__ in names or not names:
            study(Path(folder))


if __name__ == "__main__":
    main()
