"""One loss by all three methods, each weighted by how well it predicts runs that it was not shown."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from marin_scaling._arrays import Floats, Indices
from marin_scaling._errors import ScalingError
from marin_scaling._mixture.formulas import fit_linear, fit_powers
from marin_scaling._mixture.points import Points, size_levels
from marin_scaling._mixture.process import fit_process


class Fit(Protocol):
    @property
    def noise(self) -> float: ...
    def mean(self, points: Points) -> Floats: ...
    def covariance(self, points: Points) -> Floats: ...


METHODS: Mapping[str, Callable[[Points, Floats], Fit]] = {
    "powers": fit_powers,
    "linear": fit_linear,
    "process": fit_process,
}
_FOLDS, _ENOUGH_HELD_OUT, _MOST_HELD_OUT = 5, 100, 400
_LEAST_SPREAD = 1e-6


@dataclass(frozen=True)
class Fits:
    """Each method's fit to a log loss, from which its `trend` with the size is taken, in units of `spread`."""

    trend: Floats
    spread: float
    fits: list[Fit]

    @classmethod
    def of(cls, points: Points, values: Floats) -> "Fits":
        trend = np.asarray(np.linalg.lstsq(points.terms, values)[0], np.float64)
        rest = values - points.terms @ trend
        spread = max(float(rest.std()), _LEAST_SPREAD)
        return cls(trend, spread, [fit(points, rest / spread) for fit in METHODS.values()])

    def means(self, points: Points) -> Floats:
        """A row for each method."""
        return np.asarray(points.terms @ self.trend + self.spread * np.array([fit.mean(points) for fit in self.fits]))

    def variances_of_a_run(self, points: Points) -> Floats:
        return self.spread**2 * np.array([np.diag(fit.covariance(points)) + fit.noise**2 for fit in self.fits])

    def variances_against_first(self, points: Points) -> Floats:
        covariances = self.spread**2 * np.array([fit.covariance(points) for fit in self.fits])
        own = np.diagonal(covariances, axis1=1, axis2=2)
        return np.asarray(np.maximum(own + own[:, :1] - 2 * covariances[:, 0], 0))


@dataclass(frozen=True)
class Backtest:
    """Of the runs in `rows`: each method's `errors` in log loss, and the `variances` that it expected of them."""

    rows: Indices
    errors: Floats
    variances: Floats

    @property
    def log_errors(self) -> Floats:
        return np.asarray(np.log(np.mean(self.errors**2, axis=1) + _LEAST_SPREAD**2))


@dataclass(frozen=True)
class Blend:
    """`values` are the runs' log losses, and `misses` the backtest's errors, which were `surprise` times as expected.

    Either is NaN for a run that has none.
    """

    values: Floats
    fits: Fits
    weights: Floats
    misses: Floats
    surprise: float

    def mean(self, points: Points) -> Floats:
        return self.weights @ self.fits.means(points)

    def doubt_against_first(self, points: Points) -> Floats:
        """The standard deviation of each point's log loss less the first's."""
        means = self.fits.means(points)
        variance = _pooled(self.weights, means - means[:, :1], self.fits.variances_against_first(points))
        return np.asarray(max(self.surprise, 1.0) * np.sqrt(variance))


def fit_blends(points: Points, log_losses: Mapping[str, Floats]) -> dict[str, Blend]:
    """A method's record on the other losses counts as much as that on this one, since few runs say little of either."""
    backtests = {name: _backtest(points, values) for name, values in log_losses.items()}
    overall = np.mean([test.log_errors for test in backtests.values()], axis=0)
    blends = {}
    for name, test in backtests.items():
        values, score = log_losses[name], (test.log_errors + overall) / 2
        weights = np.exp(-math.sqrt(len(test.rows)) / 2 * (score - score.min()))
        weights /= weights.sum()
        misses = np.full(len(values), math.nan)
        misses[test.rows] = weights @ test.errors
        surprise = math.sqrt(np.mean(misses[test.rows] ** 2 / _pooled(weights, test.errors, test.variances)))
        known = np.isfinite(values)
        blends[name] = Blend(values, Fits.of(points[known], values[known]), weights, misses, surprise)
    return blends


def _pooled(weights: Floats, means: Floats, variances: Floats) -> Floats:
    """Methods that disagree add to the doubt."""
    return np.asarray(weights @ (variances + (means - weights @ means) ** 2))


def _backtest(points: Points, values: Floats) -> Backtest:
    known = np.flatnonzero(np.isfinite(values))
    held, errors, variances = [], [], []
    for fold in _folds(points[known]):
        kept, rows = np.delete(known, fold), known[fold]
        fits = Fits.of(points[kept], values[kept])
        held.append(rows)
        errors.append(fits.means(points[rows]) - values[rows])
        variances.append(fits.variances_of_a_run(points[rows]))
    return Backtest(np.concatenate(held), np.hstack(errors), np.hstack(variances))


def _folds(points: Points) -> list[Indices]:
    """Runs of one mixture are held out together, or each would give the others away."""
    mixtures = points.mixture_numbers
    # Dealt out size by size, so that no fold takes all the runs of one.
    by_size = list(dict.fromkeys(mixtures[np.argsort(size_levels(points.log_sizes), kind="stable")].tolist()))
    turns = np.argsort(by_size)[mixtures] % _FOLDS
    folds: list[Indices] = []
    for turn in np.unique(turns):
        rows, kept = np.flatnonzero(turns == turn), points.terms[turns != turn]
        # A run whose size the others say nothing of cannot be predicted.
        unseen = points.terms[rows] - points.terms[rows] @ np.linalg.pinv(kept) @ kept
        rows = rows[np.abs(unseen).max(axis=1) < 1e-6]
        if len(rows) and sum(map(len, folds)) < _ENOUGH_HELD_OUT:
            folds.append(rows[:_MOST_HELD_OUT])
    if sum(map(len, folds)) < 2:
        raise ScalingError("The runs are too few to tell mixtures from sizes. Run several mixtures at one size.")
    return folds
