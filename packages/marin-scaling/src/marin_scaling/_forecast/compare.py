"""Which label is better at a budget, and by how much compute."""

import math
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from marin_scaling._errors import ScalingError, ScalingWarning
from marin_scaling._forecast.optimal import Forecaster, as_budgets, fit_forecaster
from marin_scaling._isoflop.laws import fit_sweep
from marin_scaling._labels import by_label
from marin_scaling._table.reader import Runs

LARGEST_MULTIPLE = 1000.0


@dataclass(frozen=True)
class Comparison:
    """The best label at `flops` against one other.

    `worse` needs `compute_multiple` times the compute to match `better`; None means more than 1,000 times.
    The difference is `significant` when their 95% intervals do not overlap.
    """

    flops: float
    better: str
    worse: str
    better_loss: float
    worse_loss: float
    compute_multiple: float | None
    significant: bool


def compare_labels(records: Runs, flops: float | Iterable[float] | None = None) -> list[Comparison]:
    """At each of `flops`, by default the sweeps' budgets, one row for every label but the best.

    The labels' metrics must be comparable: one validation set, and one tokenizer or bits per byte.
    """
    forecasters, failures = {}, []
    for label, runs in by_label(records).items():
        try:
            forecasters[label] = fit_forecaster(fit_sweep(runs))
        except ScalingError as error:
            failures.append(f"Label {label!r} cannot be compared. {error}")
    if len(forecasters) < 2:
        raise ScalingError(" ".join(["A comparison needs 2 labels with a forecast.", *failures]))
    for failure in failures:
        warnings.warn(failure, ScalingWarning, stacklevel=2)
    return compare(forecasters, usual_budgets(forecasters) if flops is None else as_budgets(flops))


def usual_budgets(forecasters: Mapping[str, Forecaster]) -> list[float]:
    """The sweeps' budgets, or powers of ten among runs that are no sweep, within ten times of every label's runs."""
    ranges = [forecaster.flops_range for forecaster in forecasters.values()]
    smallest, largest = max(first for first, _ in ranges) / 10, min(last for _, last in ranges) * 10
    budgets: set[float] = set()
    for forecaster in forecasters.values():
        if forecaster.sweep.is_isoflop:
            budgets.update(budget.flops for budget in forecaster.sweep.budgets)
        else:
            first, last = (round(math.log10(flops)) for flops in forecaster.flops_range)
            budgets.update(10.0**power for power in range(first, last + 1))
    distinct: list[float] = []
    for budget in sorted(budgets):
        if smallest <= budget <= largest and (not distinct or budget > 1.05 * distinct[-1]):
            distinct.append(budget)
    return distinct


def compare(forecasters: Mapping[str, Forecaster], budgets: list[float]) -> list[Comparison]:
    rows = []
    for flops in budgets:
        forecasts = {label: forecaster.predict([flops])[0] for label, forecaster in forecasters.items()}
        better, *others = sorted(forecasts, key=lambda label: forecasts[label].loss)
        best = forecasts[better]
        for worse in others:
            other = forecasts[worse]
            multiple = _multiple(forecasters[worse], flops, best.loss)
            rows.append(Comparison(best.flops, better, worse, best.loss, other.loss, multiple, best.high < other.low))
    return rows


def _multiple(forecaster: Forecaster, flops: float, loss: float) -> float | None:
    extra = np.linspace(0, math.log(LARGEST_MULTIPLE), 29)
    curve = np.minimum.accumulate(forecaster.mean(math.log(flops) + extra))
    return math.exp(np.interp(-math.log(loss), -curve, extra)) if curve[-1] <= math.log(loss) else None
