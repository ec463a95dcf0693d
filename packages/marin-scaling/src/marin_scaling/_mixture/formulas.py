"""Two formulas for a loss, each a curve of one number that sums up the mixture.

A standardised log loss is `level + scale × (exp(bend × u) − 1) / bend`, whose level and scale depend on the size.
Every parameter has a normal prior, so that a fit exists even with fewer runs than sources.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from marin_scaling._arrays import Floats
from marin_scaling._mixture.points import MixturePoints

# From standard normal parameters and mixtures: each mixture's u, and its derivatives by the parameters.
Summary = Callable[[Floats, Floats], tuple[Floats, Floats]]

# A weight that was rounded to zero may not have been zero, and a model that never saw a source still predicts it.
_LEAST_SHARE = 1e-4
# The priors' standard deviations.
_WORTH, _COMMON_POWER, _OWN_POWER = 2.5, 1.0, 0.5
_LEVEL, _SCALE, _SCALE_BY_SIZE, _BEND = 30.0, 1.5, 0.5, 0.2
_USUAL_NOISE, _LEAST_NOISE = 0.2, 0.01


def _powers(parameters: Floats, shares: Floats) -> tuple[Floats, Floats]:
    """u = −log Σ C_i w_i^g_i: each source helps by its worth C, with diminishing returns (arXiv 2507.09404)."""
    common, (worths, own) = parameters[0], parameters[1:].reshape(2, -1)
    worth = np.exp(_WORTH * (worths - worths.max()))
    worth /= worth.sum()
    power = (1 + np.tanh((_COMMON_POWER * common + _OWN_POWER * own) / 2)) / 2
    logs = np.log(shares + _LEAST_SHARE)
    helps = worth * np.exp(power * logs)
    total = helps.sum(axis=1)
    parts = helps / total[:, None]
    by_power = -parts * logs * power * (1 - power)
    slopes = [_COMMON_POWER * by_power.sum(axis=1), _WORTH * (worth - parts), _OWN_POWER * by_power]
    return -np.log(total) - math.log(len(worth)) / 2, np.column_stack(slopes)


def _linear(parameters: Floats, shares: Floats) -> tuple[Floats, Floats]:
    """u = Σ t_i w_i, as in arXiv 2403.16952. A source may do harm."""
    slopes = (shares - 1 / len(parameters)) * math.sqrt(len(parameters))
    return slopes @ parameters, slopes


@dataclass(frozen=True)
class Formula:
    summary: Summary
    parameters: Floats
    parameter_covariance: Floats
    noise: float

    def mean(self, points: MixturePoints) -> Floats:
        return _curve(self.summary, self.parameters, points)[0]

    def covariance(self, points: MixturePoints) -> Floats:
        slopes = _curve(self.summary, self.parameters, points)[1]
        return np.asarray(slopes @ self.parameter_covariance @ slopes.T)


def fit_powers(points: MixturePoints, values: Floats) -> Formula:
    return _fit(_powers, 2 * points.shares.shape[1] + 1, points, values)


def fit_linear(points: MixturePoints, values: Floats) -> Formula:
    return _fit(_linear, points.shares.shape[1], points, values)


def _curve(summary: Summary, parameters: Floats, points: MixturePoints) -> tuple[Floats, Floats]:
    terms = points.terms
    (scale, bend), levels, by_size, own = np.split(parameters, [2, 2 + terms.shape[1], 2 + 2 * terms.shape[1]])
    u, slopes = summary(own, points.shares)
    scales = np.exp(np.clip(_SCALE * scale + _SCALE_BY_SIZE * terms @ by_size, -20, 20))
    # Kept off zero, where the quotients below have limits but no values.
    bend = math.copysign(max(abs(_BEND * bend), 1e-5), bend)
    rise = np.expm1(np.minimum(bend * u, 20))
    effect = scales * rise / bend
    derivatives = [
        _SCALE * effect,
        _BEND * (scales * u * (1 + rise) - effect) / bend,
        _LEVEL * terms,
        _SCALE_BY_SIZE * effect[:, None] * terms,
        (scales * (1 + rise))[:, None] * slopes,
    ]
    return _LEVEL * terms @ levels + effect, np.column_stack(derivatives)


def _fit(summary: Summary, own: int, points: MixturePoints, values: Floats) -> Formula:
    """The likeliest parameters at a usual noise, and again at the noise that this fit shows."""
    parameters, noise = np.zeros(2 + 2 * points.terms.shape[1] + own), _USUAL_NOISE
    for _ in range(2):
        parameters = _likeliest(summary, parameters, points, values, noise)
        fitted, slopes = _curve(summary, parameters, points)
        covariance = np.linalg.inv(slopes.T @ slopes / noise**2 + np.eye(len(parameters)))
        spent = len(parameters) - np.trace(covariance)
        # The usual noise counts as one more run.
        variance = (np.sum((fitted - values) ** 2) + _USUAL_NOISE**2) / (max(len(values) - spent, 0) + 1)
        noise = max(math.sqrt(variance), _LEAST_NOISE)
    return Formula(summary, parameters, np.asarray(covariance, np.float64), noise)


def _likeliest(summary: Summary, start: Floats, points: MixturePoints, values: Floats, noise: float) -> Floats:
    from scipy.optimize import least_squares

    def misfit(parameters: Floats) -> Floats:
        return np.concatenate([(_curve(summary, parameters, points)[0] - values) / noise, parameters])

    def slopes(parameters: Floats) -> Floats:
        return np.vstack([_curve(summary, parameters, points)[1] / noise, np.eye(len(parameters))])

    return np.asarray(least_squares(misfit, start, slopes, method="lm", x_scale=1.0, ftol=1e-4, max_nfev=60).x)
