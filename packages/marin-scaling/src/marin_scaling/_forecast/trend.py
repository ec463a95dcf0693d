"""A power law above a floor whose exponent may drift, averaged over all that the frontier leaves unknown.

For a given floor E, log(loss - E) is a line in log compute, plus noise, plus a random walk in its slope. That is a
linear Gaussian model, solved exactly. Floor, noise and drift lie on a grid, each cell weighted by its posterior.
"""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from marin_scaling._arrays import Floats
from marin_scaling._forecast.frontier import Frontier

# The floor as a share of the lowest loss seen: all are equally likely.
_FLOORS = np.linspace(0.0, 0.94, 48)
# Noise and drift are log-normal: a centre, and the factor that one standard deviation spans. A frontier point pools
# several runs, so its noise is a share of one run's. Drift is the exponent's relative change over an e-fold of compute.
_NOISE, _NOISE_FACTOR = 0.5, 2.0
_DRIFT, _DRIFT_FACTOR = 0.07, 3.0
_DEVIATIONS = np.linspace(-2.0, 2.0, 5)
Z_95 = 1.96


class _Cells(NamedTuple):
    """What the frontier leaves unknown, one entry for each cell of the grid."""

    floor: Floats
    noise: Floats
    drift: Floats


class _Lines(NamedTuple):
    """Each cell's line through log(loss - floor), by generalised least squares. The first axis is the cell."""

    coefficients: Floats
    covariance: Floats
    precision: Floats
    """The inverse of the points' covariance."""
    pull: Floats
    """The precision times the residuals: how far each point bends the forecast away from the line."""
    log_likelihood: Floats


@dataclass(frozen=True)
class Trend:
    """The cells that carry weight, and the log compute of the points that they were fitted to."""

    flops: Floats
    weight: Floats
    cells: _Cells
    lines: _Lines

    def predict(self, log_flops: Floats) -> tuple[Floats, Floats]:
        """The mean log loss of a new frontier point, and the variance of a normal with the same 95% interval."""
        reducible, variance = self._log_reducible(log_flops)
        loss = np.log(self.cells.floor[:, None] + np.exp(reducible))
        reducible_share = np.exp(reducible - loss)
        std = np.sqrt(variance * reducible_share**2 + self.cells.noise[:, None] ** 2)
        centre = self.weight @ loss
        return centre, (_half_width(self.weight, loss - centre, std) / Z_95) ** 2

    def _log_reducible(self, log_flops: Floats) -> tuple[Floats, Floats]:
        """The mean and the variance of log(loss - floor), as [cell, budget]."""
        seen, new = self.flops - self.flops[0], log_flops - self.flops[0]
        lines, drift_variance = self.lines, self.cells.drift[:, None] ** 2
        shared_drift = drift_variance[..., None] * _walk(seen[:, None], new)
        mean = lines.coefficients @ _basis(new).T + np.einsum("cp,cpb->cb", lines.pull, shared_drift)

        gain = lines.precision @ shared_drift
        unseen_drift = drift_variance * _walk(new, new) - (shared_drift * gain).sum(1)
        leverage = _basis(new).T - _basis(seen).T @ gain
        line_variance = (leverage * (lines.covariance @ leverage)).sum(1)
        return mean, np.maximum(unseen_drift + line_variance, 0)


def _half_width(weight: Floats, mean: Floats, std: Floats) -> Floats:
    """How far from zero 95% of a mixture of normals lies. Its tails are heavy, so its variance would overstate it."""
    from scipy.optimize import brentq
    from scipy.special import ndtr

    def excess(reach: float, means: Floats, stds: Floats) -> float:
        return float(weight @ (ndtr((reach - means) / stds) - ndtr((-reach - means) / stds))) - 0.95

    # By Chebyshev's inequality the answer is below 4.5 standard deviations.
    limits = 4.5 * np.sqrt(weight @ (mean**2 + std**2))
    return np.array([brentq(excess, 0, limit, (mean[:, i], std[:, i])) for i, limit in enumerate(limits)])


def fit_trend(frontier: Frontier) -> Trend:
    x, loss = frontier.flops - frontier.flops[0], np.exp(frontier.loss)
    floor_share, noise_z, drift_z = np.array(list(itertools.product(_FLOORS, _DEVIATIONS, _DEVIATIONS))).T
    floor = floor_share * loss.min()
    log_reducible = np.log(loss - floor[:, None])
    exponent = np.abs(np.polyfit(x, log_reducible.T, 1)[0])
    noise = _NOISE * frontier.noise * _NOISE_FACTOR**noise_z
    cells = _Cells(floor, noise, drift=exponent * _DRIFT * _DRIFT_FACTOR**drift_z)

    # An error in log loss is this many times as large in log(loss - floor).
    stretch = loss / (loss - floor[:, None])
    scatter = (noise[:, None] ** 2 + frontier.std**2) * stretch**2
    covariance = cells.drift[:, None, None] ** 2 * _walk(x[:, None], x) + scatter[..., None] * np.eye(len(x))
    lines = _fit_lines(x, log_reducible, covariance)

    # The likelihood is of log loss, and the line's prior is flat in log loss and its slope, whatever the floor.
    change_of_variable = np.log(stretch).sum(1) - 2 * np.log(stretch).mean(1)
    log_posterior = lines.log_likelihood + change_of_variable - (noise_z**2 + drift_z**2) / 2
    weight = np.exp(log_posterior - log_posterior.max())
    kept = weight > 1e-4
    cells, lines = _Cells(*(array[kept] for array in cells)), _Lines(*(array[kept] for array in lines))
    return Trend(frontier.flops, weight[kept] / weight[kept].sum(), cells, lines)


def _fit_lines(x: Floats, y: Floats, covariance: Floats) -> _Lines:
    basis, precision = _basis(x), np.linalg.inv(covariance).astype(np.float64)
    line_covariance = np.linalg.inv(basis.T @ precision @ basis).astype(np.float64)
    coefficients = np.einsum("clp,cp->cl", line_covariance @ basis.T @ precision, y)
    residual = y - coefficients @ basis.T
    pull = np.einsum("cpq,cq->cp", precision, residual)
    volume = np.linalg.slogdet(covariance).logabsdet - np.linalg.slogdet(line_covariance).logabsdet
    return _Lines(coefficients, line_covariance, precision, pull, -((residual * pull).sum(1) + volume) / 2)


def _basis(x: Floats) -> Floats:
    return np.stack([np.ones_like(x), x], axis=1)


def _walk(a: Floats, b: Floats) -> Floats:
    """The covariance of an integrated random walk that leaves zero in both directions."""
    near, far = np.minimum(abs(a), abs(b)), np.maximum(abs(a), abs(b))
    return np.where(a * b > 0, near**2 * (3 * far - near) / 6, 0.0)
