"""A loss of any smooth shape: a Gaussian process on the logs of the weights and of the size."""

import math
from dataclasses import dataclass

import numpy as np

from marin_scaling._arrays import Floats, evenly_spread
from marin_scaling._mixture.points import MixturePoints

# Shares below this look alike.
_SMALL_SHARE = 0.003
# The work grows with the cube of the runs.
_MOST_RUNS, _MOST_RUNS_FOR_LENGTHS = 1200, 128
_USUAL_LENGTH, _USUAL_NOISE, _LEAST_VARIANCE = 6.0, 0.1, 1e-5
_LEVEL_VARIANCE = 25.0


@dataclass(frozen=True)
class Kernel:
    """Matérn 5/2 with a length for each input, plus a level for each size."""

    lengths: Floats
    variance: float
    noise: float

    def between(self, first: MixturePoints, second: MixturePoints) -> Floats:
        shape, _ = _matern(_inputs(first) / self.lengths, _inputs(second) / self.lengths)
        return np.asarray(self.variance * shape + _LEVEL_VARIANCE * first.terms @ second.terms.T)

    def solve(self, runs: MixturePoints, values: Floats) -> Floats:
        from scipy.linalg import cho_factor, cho_solve

        among = self.between(runs, runs) + (self.noise**2 + _LEAST_VARIANCE) * np.eye(len(runs.shares))
        return np.asarray(cho_solve(cho_factor(among), values))


@dataclass(frozen=True)
class Process:
    kernel: Kernel
    runs: MixturePoints
    coefficients: Floats

    @property
    def noise(self) -> float:
        return self.kernel.noise

    def mean(self, points: MixturePoints) -> Floats:
        return self.kernel.between(points, self.runs) @ self.coefficients

    def covariance(self, points: MixturePoints) -> Floats:
        across = self.kernel.between(self.runs, points)
        return self.kernel.between(points, points) - across.T @ self.kernel.solve(self.runs, across)


def fit_process(points: MixturePoints, values: Floats) -> Process:
    few, many = (evenly_spread(len(values), most) for most in (_MOST_RUNS_FOR_LENGTHS, _MOST_RUNS))
    kernel = _likeliest_kernel(points[few], values[few])
    return Process(kernel, points[many], kernel.solve(points[many], values[many]))


def _inputs(points: MixturePoints) -> Floats:
    return np.hstack([np.log(points.shares + _SMALL_SHARE), points.log_sizes])


def _matern(first: Floats, second: Floats) -> tuple[Floats, Floats]:
    """The kernel, and minus twice its derivative by the squared distance."""
    from scipy.spatial.distance import cdist

    reach = math.sqrt(5) * cdist(first, second)
    decay = np.exp(-reach)
    return (1 + reach + reach**2 / 3) * decay, 5 / 3 * (1 + reach) * decay


def _likeliest_kernel(points: MixturePoints, values: Floats) -> Kernel:
    """By marginal likelihood. The prior ties the lengths together, since few runs cannot tell each apart."""
    from scipy.linalg import cho_factor, cho_solve
    from scipy.optimize import minimize

    inputs, identity = _inputs(points), np.eye(len(values))
    inputs = inputs - inputs.mean(axis=0)
    count = inputs.shape[1]
    levels = _LEVEL_VARIANCE * points.terms @ points.terms.T + _LEAST_VARIANCE * identity
    # The logs of the lengths, of the amplitude and of the noise.
    usual = np.log([*[_USUAL_LENGTH * math.sqrt(points.shares.shape[1])] * count, 1.0, _USUAL_NOISE])
    prior = np.diag([*[1.0] * count, 1.5**2, 1.0])
    prior[:count, :count] += 1.0
    precision = np.linalg.inv(prior)

    def cost(logs: Floats) -> tuple[float, Floats]:
        scaled, (variance, noise) = inputs / np.exp(logs[:count]), np.exp(2 * logs[count:])
        shape, slope = _matern(scaled, scaled)
        factor = cho_factor(variance * shape + noise * identity + levels, check_finite=False)
        inverse = cho_solve(factor, identity, check_finite=False)
        coefficients = inverse @ values
        by_entry = inverse - np.outer(coefficients, coefficients)
        by_distance = variance * by_entry * slope
        by_length = by_distance.sum(axis=1) @ scaled**2 - np.sum(by_distance @ scaled * scaled, axis=0)
        gradient = np.array([*by_length, variance * np.sum(by_entry * shape), noise * np.trace(by_entry)])
        pull = precision @ (logs - usual)
        return (values @ coefficients + (logs - usual) @ pull) / 2 + np.log(np.diag(factor[0])).sum(), gradient + pull

    bounds = [(centre - 5, centre + 5) for centre in usual]
    logs = minimize(cost, usual, jac=True, method="L-BFGS-B", bounds=bounds, options={"maxiter": 40, "ftol": 1e-4}).x
    return Kernel(np.exp(logs[:count]), math.exp(2 * logs[count]), math.exp(logs[count + 1]))
