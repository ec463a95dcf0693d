"""A power law above a floor whose exponent may drift, averaged over all that the frontier leaves unknown.

For a given floor E, log(loss - E) is a line in log compute, plus noise, plus a random walk in its slope. That is a
linear Gaussian model, solved exactly. Floor, noise and drift lie on a grid, each cell weighted by its posterior.
"""

from dataclasses import dataclass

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


@dataclass(frozen=True)
class Trend:
    """The cells that carry weight. Arrays are [cell], [cell, point] or [cell, point or coefficient, the same]."""

    flops: Floats
    weight: Floats
    floor: Floats
    noise: Floats
    drift: Floats
    precision: Floats
    line: Floats
    line_covariance: Floats
    pull: Floats

    def predict(self, log_flops: Floats) -> tuple[Floats, Floats]:
        """The mean log loss of a new frontier point, and the variance of a normal with the same 95% interval."""
        seen, new = self.flops - self.flops[0], log_flops - self.flops[0]
        drift = self.drift[:, None] ** 2
        shared = drift[..., None] * _walk(seen[:, None], new)
        gain = self.precision @ shared
        mean = self.line @ _basis(new).T + (self.pull[:, None] @ shared)[:, 0]
        reach = _basis(new).T - _basis(seen).T @ gain
        variance = drift * _walk(new, new) - (shared * gain).sum(1) + (reach * (self.line_covariance @ reach)).sum(1)

        loss = np.logaddexp(np.log(self.floor + 1e-300)[:, None], mean)
        deviation = np.sqrt(np.maximum(variance, 0) * np.exp(2 * (mean - loss)) + self.noise[:, None] ** 2)
        centre = self.weight @ loss
        return centre, (_reach(self.weight, loss - centre, deviation) / Z_95) ** 2


def _reach(weight: Floats, mean: Floats, deviation: Floats) -> Floats:
    """How far from zero 95% of a mixture of normals lies. Its tails are heavy, so its variance would overstate it."""
    # By Chebyshev's inequality the answer is below 4.5 standard deviations.
    step = 4.5 * np.sqrt(weight @ (mean**2 + deviation**2)) / 2
    reach = step.copy()
    for _ in range(16):
        inside = weight @ (_erf((reach - mean) / deviation) + _erf((reach + mean) / deviation)) / 2
        step /= 2
        reach += np.where(inside < 0.95, step, -step)
    return reach


def _erf(z: Floats) -> Floats:
    """erf(z / sqrt 2) to within 4e-4. NumPy has none of its own."""
    return np.tanh(0.7978845608 * z * (1 + 0.044715 * z * z))


def fit_trend(frontier: Frontier) -> Trend:
    x, loss = frontier.flops - frontier.flops[0], np.exp(frontier.loss)
    share, noise_deviation, drift_deviation = (
        axis.ravel() for axis in np.meshgrid(_FLOORS, _DEVIATIONS, _DEVIATIONS, indexing="ij")
    )
    floor = share * loss.min()
    reducible = np.log(loss - floor[:, None])
    stretch = frontier.loss - reducible  # The log of d log(loss - E) / d log(loss).
    exponent = np.abs(np.polyfit(x, reducible.T, 1)[0])
    noise = _NOISE * frontier.noise * _NOISE_FACTOR**noise_deviation
    drift = exponent * _DRIFT * _DRIFT_FACTOR**drift_deviation

    scatter = (noise[:, None] ** 2 + frontier.doubt**2) * np.exp(2 * stretch)
    covariance = drift[:, None, None] ** 2 * _walk(x[:, None], x) + scatter[..., None] * np.eye(len(x))
    precision = np.linalg.inv(covariance)
    basis = _basis(x)
    line_covariance = np.linalg.inv(basis.T @ precision @ basis)
    line = (line_covariance @ basis.T @ precision @ reducible[..., None])[..., 0]
    residual = reducible - line @ basis.T
    pull = (precision @ residual[..., None])[..., 0]

    misfit = (residual * pull).sum(1) + np.linalg.slogdet(covariance)[1] - np.linalg.slogdet(line_covariance)[1]
    # The likelihood is of log loss, and the line's prior is flat in log loss and its slope, whatever the floor.
    jacobian = stretch.sum(1) - 2 * stretch.mean(1)
    log_weight = jacobian - (misfit + noise_deviation**2 + drift_deviation**2) / 2
    weight = np.exp(log_weight - log_weight.max())
    kept = weight > 1e-4
    cells = (floor, noise, drift, precision, line, line_covariance, pull)
    return Trend(frontier.flops, weight[kept] / weight[kept].sum(), *(array[kept] for array in cells))


def _basis(x: Floats) -> Floats:
    return np.stack([np.ones_like(x), x], axis=1)


def _walk(a: Floats, b: Floats) -> Floats:
    """The covariance of an integrated random walk that leaves zero in both directions."""
    near, far = np.minimum(abs(a), abs(b)), np.maximum(abs(a), abs(b))
    return np.where(a * b > 0, near**2 * (3 * far - near) / 6, 0.0)
