"""One loss by all three methods, each weighted by how well it predicts runs that it was not shown."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from marin_scaling._arrays import Floats, Indices
from marin_scaling._errors import ScalingError
from marin_scaling._mixture.formulas import fit_linear, fit_powers
from marin_scaling._mixture.points import MixturePoints, size_levels
from marin_scaling._mixture.process import fit_process


class Fit(Protocol):
    @property
    def noise(self) -> float: ...
    def mean(self, points: MixturePoints) -> Floats: ...
    def covariance(self, points: MixturePoints) -> Floats: ...


METHODS: Mapping[str, Callable[[MixturePoints, Floats], Fit]] = {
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
    def of(cls, points: MixturePoints, values: Floats) -> "Fits":
        trend = np.asarray(np.linalg.lstsq(points.terms, values)[0], np.float64)
        rest = values - points.terms @ trend
        spread = max(float(rest.std()), _LEAST_SPREAD)
        return cls(trend, spread, [fit(points, rest / spread) for fit in METHODS.values()])

    def means(self, points: MixturePoints) -> Floats:
        """A row for each method."""
        return np.asarray(points.terms @ self.trend + self.spread * np.array([fit.mean(points) for fit in self.fits]))

    def variances_of_a_run(self, points: MixturePoints) -> Floats:
        return self.spread**2 * np.array([np.diag(fit.covariance(points)) + fit.noise**2 for fit in self.fits])

    def variances_against_first(self, points: MixturePoints) -> Floats:
        covariances = self.spread**2 * np.array([fit.covariance(points) for fit in self.fits])
        own = np.diagonal(covariances, axis1=1, axis2=2)
        return np.asarray(np.maximum(own + own[:, :1] - 2 * covariances[:, 0], 0))


@dataclass(frozen=True)
class CrossValidation:
    """Of the runs in `rows`: each method's `errors` in log loss, and the `variances` that it expected of them."""

    rows: Indices
    errors: Floats
    variances: Floats

    @property
    def log_errors(self) -> Floats:
        return np.asarray(np.log(np.mean(self.errors**2, axis=1) + _LEAST_SPREAD**2))


@dataclass(frozen=True)
class LossModel:
    """`values` are the runs' log losses, and `misses` the held-out errors, `error_ratio` times as large as expected.

    Either is NaN for a run that has none.
    """

    values: Floats
    fits: Fits
    weights: Floats
    misses: Floats
    error_ratio: float

    def mean(self, points: MixturePoints) -> Floats:
        return self.weights @ self.fits.means(points)

    def std_against_first(self, points: MixturePoints) -> Floats:
        """The standard deviation of each point's log loss less the first's."""
        means = self.fits.means(points)
        variance = _pooled(self.weights, means - means[:, :1], self.fits.variances_against_first(points))
        return np.asarray(max(self.error_ratio, 1.0) * np.sqrt(variance))


def fit_loss_models(points: MixturePoints, log_losses: Mapping[str, Floats]) -> dict[str, LossModel]:
    """A method's record on the other losses counts as much as that on this one, since few runs say little of either."""
    validations = {name: _cross_validate(points, values) for name, values in log_losses.items()}
    overall = np.mean([test.log_errors for test in validations.values()], axis=0)
    models = {}
    for name, test in validations.items():
        values, score = log_losses[name], (test.log_errors + overall) / 2
        weights = np.exp(-math.sqrt(len(test.rows)) / 2 * (score - score.min()))
        weights /= weights.sum()
        misses = np.full(len(values), math.nan)
        misses[test.rows] = weights @ test.errors
        error_ratio = math.sqrt(np.mean(misses[test.rows] ** 2 / _pooled(weights, test.errors, test.variances)))
        known = np.isfinite(values)
        models[name] = LossModel(values, Fits.of(points[known], values[known]), weights, misses, error_ratio)
    return models


def _pooled(weights: Floats, means: Floats, variances: Floats) -> Floats:
    """The variance of the weighted mean: the methods' own, and their disagreement."""
    return np.asarray(weights @ (variances + (means - weights @ means) ** 2))


def _cross_validate(points: MixturePoints, values: Floats) -> CrossValidation:
    known = np.flatnonzero(np.isfinite(values))
    held, errors, variances = [], [], []
    for fold in _folds(points[known]):
        kept, rows = np.delete(known, fold), known[fold]
        fits = Fits.of(points[kept], values[kept])
        held.append(rows)
        errors.append(fits.means(points[rows]) - values[rows])
        variances.append(fits.variances_of_a_run(points[rows]))
    return CrossValidation(np.concatenate(held), np.hstack(errors), np.hstack(variances))


def _folds(points: MixturePoints) -> list[Indices]:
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
