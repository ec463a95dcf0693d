"""What runs say about the loss of any other run: a law, plus a Gaussian process for where its form is wrong.

Log loss = law + departure + noise. The departure is smooth in size and in tokens for each parameter, so near runs
correct the law and far points keep its whole uncertainty. Departure and noise are measured in e-folds of compute, which
lets one prior serve a laptop's models and a lab's. The law is linearised about its most probable parameters.
"""

import itertools
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from marin_scaling._arrays import Floats, evenly_spread
from marin_scaling._laws.points import Points
from marin_scaling._laws.repeats import PRIOR_MEAN, PRIOR_STD, Law

# In e-folds of compute, and the e-folds of size or of length over which a departure changes.
_DEPARTURE, _REACH = 0.3, 3.0
# Whole layers and heads give each size a departure of its own.
_OWN_DEPARTURE, _OWN_REACH = 0.09, 0.3
# A share of what the law says that repeats cost.
_REPEAT_DEPARTURE, _REPEAT_REACH = 0.25, 2.0
_NOISE = 0.05
# Both are scaled to the table: factors on a grid, each with its log prior.
_SCALES = [(2.0**a, 2.0**b, -(a * a + b * b / 2) / 2) for a, b in itertools.product(range(-2, 3), range(-3, 4))]
# Noise follows Student's t, so that a bad run loses its pull.
_FREEDOM = 4
_ROUNDS = 4
_MOST_POINTS = 300


@dataclass(frozen=True)
class Posterior:
    """`departure_scale` and `noise_scale` multiply their priors. `run_weights` are below 1 for a run that looks bad."""

    law: Law
    points: Points
    loss: Floats
    run_weights: Floats
    departure_scale: float = 1.0
    noise_scale: float = 1.0

    def mean(self, new: Points) -> Floats:
        """The expected log loss."""
        return self._prior_mean(new) + self._prior_covariance(new, self.points) @ self._pull

    def covariance(self, a: Points, b: Points) -> Floats:
        """Of the expected log losses, without the noise of a run."""
        explained = self._prior_covariance(a, self.points) @ self._precision @ self._prior_covariance(self.points, b)
        return self._prior_covariance(a, b) - explained

    def variance(self, new: Points) -> Floats:
        """Of one new run's log loss."""
        return np.maximum(np.diag(self.covariance(new, new)), 0) + self.noise(new)

    def variance_of_difference(self, a: Points, b: Points) -> Floats:
        """Of each expected log loss of `a` less that of its partner in `b`."""
        of_a, shared, of_b = (np.diag(self.covariance(*pair)) for pair in ((a, a), (a, b), (b, b)))
        return np.asarray(np.maximum(of_a - 2 * shared + of_b, 0))

    def noise(self, new: Points) -> Floats:
        """The variance between runs of one setting."""
        squared_scale = self.law.fall(new) ** 2 + self.law.cost_of_repeats(new) ** 2
        return (self.noise_scale * _NOISE) ** 2 * squared_scale + 1e-8

    def _prior_mean(self, new: Points) -> Floats:
        return np.asarray(self.law.log_loss(new) + self.law.slopes(new) @ (PRIOR_MEAN - self.law.parameters))

    def _prior_covariance(self, a: Points, b: Points) -> Floats:
        return self._law_covariance(a, b) + self.departure_scale**2 * self._departure(a, b)

    def _law_covariance(self, a: Points, b: Points) -> Floats:
        return np.asarray((self.law.slopes(a) * PRIOR_STD**2) @ self.law.slopes(b).T)

    def _departure(self, a: Points, b: Points) -> Floats:
        size, length, epochs, crowding = (
            np.subtract.outer(getattr(a, axis), getattr(b, axis)) for axis in ("size", "length", "epochs", "crowding")
        )
        smooth = _DEPARTURE**2 * _matern(np.hypot(size, length) / _REACH)
        own = _OWN_DEPARTURE**2 * _matern(np.abs(size) / _OWN_REACH)
        repeated = _REPEAT_DEPARTURE**2 * _matern(np.sqrt(size**2 + epochs**2 + crowding**2) / _REPEAT_REACH)
        fall, cost = (np.outer(scale(a), scale(b)) for scale in (self.law.fall, self.law.cost_of_repeats))
        return np.asarray(fall * (smooth + own) + cost * repeated)

    @cached_property
    def _scatter(self) -> Floats:
        return self.noise(self.points) / self.run_weights

    @cached_property
    def _precision(self) -> Floats:
        covariance = self._prior_covariance(self.points, self.points) + np.diag(self._scatter)
        return np.asarray(np.linalg.inv(covariance), dtype=np.float64)

    @cached_property
    def _pull(self) -> Floats:
        return self._precision @ (self.loss - self._prior_mean(self.points))

    def with_best_law(self, covariance: Floats | None = None) -> "Posterior":
        from scipy.optimize import least_squares

        if covariance is None:
            covariance = self.departure_scale**2 * self._departure(self.points, self.points) + np.diag(self._scatter)
        whiten = np.linalg.inv(np.linalg.cholesky(covariance))

        def residuals(parameters: Floats) -> Floats:
            misfit = replace(self.law, parameters=parameters).log_loss(self.points) - self.loss
            return np.concatenate([whiten @ misfit, (parameters - PRIOR_MEAN) / PRIOR_STD])

        def slopes(parameters: Floats) -> Floats:
            law = replace(self.law, parameters=parameters)
            return np.vstack([whiten @ law.slopes(self.points), np.diag(1 / PRIOR_STD)])

        best = least_squares(residuals, self.law.parameters, slopes, method="lm", x_scale="jac", ftol=1e-7, max_nfev=80)
        return replace(self, law=replace(self.law, parameters=best.x))

    def with_likely_scales(self) -> "Posterior":
        """The root mean square of each scale, under its posterior."""
        from scipy.linalg import solve_triangular

        law, departure = self._law_covariance(self.points, self.points), self._departure(self.points, self.points)
        scatter = np.diag(replace(self, noise_scale=1.0)._scatter)
        residual = self.loss - self._prior_mean(self.points)
        log_posterior = []
        for departure_scale, noise_scale, log_prior in _SCALES:
            factor = np.linalg.cholesky(law + departure_scale**2 * departure + noise_scale**2 * scatter)
            misfit = np.sum(solve_triangular(factor, residual, lower=True, check_finite=False) ** 2)
            log_posterior.append(log_prior - misfit / 2 - np.log(np.diag(factor)).sum())
        weight = np.exp(np.array(log_posterior) - max(log_posterior))
        departure_scale, noise_scale = np.sqrt(np.average(np.square(_SCALES)[:, :2], axis=0, weights=weight))
        return replace(self, departure_scale=departure_scale, noise_scale=noise_scale)

    def with_run_weights(self) -> "Posterior":
        scatter = self._scatter
        expected_square = (scatter * self._pull) ** 2 + scatter - scatter**2 * np.diag(self._precision)
        run_weights = (_FREEDOM + 1) / (_FREEDOM + np.maximum(expected_square, 0) / self.noise(self.points))
        return replace(self, run_weights=np.minimum(run_weights, 1))


def fit_posterior(points: Points, loss: Floats) -> Posterior:
    """`loss` is each point's log loss. Each round fits the law, then the scales, then each run's weight."""
    sample = evenly_spread(len(points), _MOST_POINTS)
    points, loss = points[sample], loss[sample]
    law = Law(PRIOR_MEAN, float(points.size.mean()), float(points.tokens.mean()), float(loss.min()))
    # Departures scale with the law's slope, so the first fit, which has no law yet, does without them.
    posterior = Posterior(law, points, loss, np.ones(len(loss))).with_best_law(0.02**2 * np.eye(len(loss)))
    for _ in range(_ROUNDS - 1):
        posterior = posterior.with_likely_scales().with_run_weights().with_best_law()
    return posterior.with_likely_scales()


def _matern(distance: Floats) -> Floats:
    """The Matérn 3/2 correlation."""
    scaled = np.sqrt(3) * distance
    return np.asarray((1 + scaled) * np.exp(-scaled))
