"""A power law above a floor whose exponent may drift, averaged over all that the frontier leaves unknown.

For a given floor E, log(loss - E) is a line in log compute, plus noise, plus a random walk in its slope. That is a
linear Gaussian model, solved exactly. Floor, noise and drift lie on a grid, each cell weighted by its posterior.
"""

import itertools
from dataclasses import dataclass

import numpy as np

from marin_scaling._arrays import Z_95, Floats

# A run's std in log loss, where nothing measures it, as a share of the fall in log loss over an e-fold of compute.
USUAL_NOISE = 0.1
# benchmarks/choose_priors.py chooses EXPONENT, DRIFT and NOISE_POWERS.
# The floor as a share of the lowest loss seen.
_FLOORS = np.linspace(0.0, 0.94, 36)
# Each prior is log-normal: a centre, and the factor that one standard deviation spans. A frontier point pools several
# runs, so its noise is a share of one run's. Drift is the exponent's relative change over an e-fold of compute.
EXPONENT = (0.12, 1.7)
_NOISE = (0.5, 2.0)
DRIFT = (0.035, 3.0)
# Small runs may stray further from a law: the noise grows as one of these powers of the largest budget over their own.
NOISE_POWERS = (0.0, 0.5, 1.0)
# In log FLOPs. Below this the noise grows no further, which keeps the matrices well conditioned.
_WIDEST = 7.0
_DEVIATIONS = np.linspace(-2.0, 2.0, 5)


@dataclass(frozen=True)
class Frontier:
    """Logarithms, by rising compute. `noise` is one run's std, and `std` each point's error on top of it."""

    flops: Floats
    loss: Floats
    std: Floats
    noise: float

    def first(self, count: int) -> "Frontier":
        return Frontier(self.flops[:count], self.loss[:count], self.std[:count], self.noise)


@dataclass(frozen=True)
class Trend:
    """The first axis of each array is the grid's cell. `precision` is the inverse covariance of the frontier's points,
    and `residuals` are theirs about the cell's `line`.
    """

    frontier: Frontier
    weight: Floats
    floor: Floats
    noise: Floats
    drift: Floats
    line: Floats
    line_covariance: Floats
    precision: Floats
    residuals: Floats

    def mean(self, log_flops: Floats) -> Floats:
        """The expected log loss."""
        return self.weight @ self._by_cell(log_flops)[0]

    def variance(self, log_flops: Floats) -> Floats:
        """Of a new run: that of a normal with the same 95% interval. The heavy tails would inflate the true one."""
        from scipy.special import ndtr

        mean, std = self._by_cell(log_flops)
        offset = mean - self.weight @ mean
        # By Chebyshev's inequality the interval is within 4.5 standard deviations. Bisection finds its end.
        low, high = np.zeros(len(log_flops)), 4.5 * np.sqrt(self.weight @ (offset**2 + std**2))
        for _ in range(20):
            reach = (low + high) / 2
            is_wide = self.weight @ (ndtr((reach - offset) / std) - ndtr((-reach - offset) / std)) > 0.95
            low, high = np.where(is_wide, low, reach), np.where(is_wide, reach, high)
        return (high / Z_95) ** 2 + self.frontier.noise**2

    def _by_cell(self, log_flops: Floats) -> tuple[Floats, Floats]:
        """The mean and the std of a new frontier point's log loss, as [cell, budget]."""
        seen, new = (flops - self.frontier.flops[0] for flops in (self.frontier.flops, log_flops))
        shared_drift = self.drift[..., None] ** 2 * _walk(seen[:, None], new)
        gain = self.precision @ shared_drift
        reducible = self.line @ _basis(new).T + np.einsum("cp,cpb->cb", self.residuals, gain)

        unseen_drift = self.drift**2 * _walk(new, new) - (shared_drift * gain).sum(1)
        leverage = _basis(new).T - _basis(seen).T @ gain
        variance = np.maximum(unseen_drift + (leverage * (self.line_covariance @ leverage)).sum(1), 0)
        loss = np.log(self.floor + np.exp(reducible))
        return loss, np.sqrt(variance * np.exp(reducible - loss) ** 2 + self.noise**2)


def fit_trend(frontier: Frontier) -> Trend:
    x, loss = frontier.flops - frontier.flops[0], np.exp(frontier.loss)
    grid = np.array(list(itertools.product(_FLOORS, _DEVIATIONS, _DEVIATIONS, NOISE_POWERS)))
    floor_share, noise_z, drift_z, noise_power = grid.T[..., None]
    floor = floor_share * loss.min()
    reducible = np.log(loss - floor)
    exponent = np.abs(np.polyfit(x, reducible.T, 1)[0])[:, None] + 1e-9
    exponent_z = np.log(exponent / EXPONENT[0]) / np.log(EXPONENT[1])
    noise = frontier.noise * _NOISE[0] * _NOISE[1] ** noise_z
    drift = exponent * DRIFT[0] * DRIFT[1] ** drift_z

    # An error in log loss is this many times as large in log(loss - floor).
    stretch = loss / (loss - floor)
    scatter = (noise**2 * np.exp(2 * noise_power * np.minimum(x[-1] - x, _WIDEST)) + frontier.std**2) * stretch**2
    covariance = drift[..., None] ** 2 * _walk(x[:, None], x) + scatter[..., None] * np.eye(len(x))
    basis, precision = _basis(x), np.linalg.inv(covariance)
    line_covariance = np.linalg.inv(basis.T @ precision @ basis)
    line = np.einsum("clp,cp->cl", line_covariance @ basis.T @ precision, reducible)
    residuals = reducible - line @ basis.T

    misfit = np.einsum("cp,cpq,cq->c", residuals, precision, residuals)
    volume = np.linalg.slogdet(covariance).logabsdet - np.linalg.slogdet(line_covariance).logabsdet
    # The likelihood is of log loss, and the line's prior is flat in log loss and its slope, whatever the floor.
    change_of_variable = np.log(stretch).sum(1) - 2 * np.log(stretch).mean(1)
    log_posterior = change_of_variable - (misfit + volume + (exponent_z**2 + noise_z**2 + drift_z**2)[:, 0]) / 2
    weight = np.exp(log_posterior - log_posterior.max())
    kept = weight > 1e-4
    cells = (array[kept] for array in (floor, noise, drift, line, line_covariance, precision, residuals))
    return Trend(frontier, weight[kept] / weight[kept].sum(), *cells)


def _basis(x: Floats) -> Floats:
    return np.stack([np.ones_like(x), x], axis=1)


def _walk(a: Floats, b: Floats) -> Floats:
    """The covariance of an integrated random walk that leaves zero in both directions."""
    near, far = np.minimum(abs(a), abs(b)), np.maximum(abs(a), abs(b))
    return np.where(a * b > 0, near**2 * (3 * far - near) / 6, 0.0)
