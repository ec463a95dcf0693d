"""From a loss to a task's accuracy: a sigmoid between chance and a ceiling, averaged over all that fit the runs."""

import itertools
from dataclasses import dataclass

import numpy as np

from marin_scaling._arrays import Floats

# benchmarks/choose_priors.py tries other values of STEEPNESS, SHORTFALL_SCALE and LOSS_POWER.
# Of the sigmoid's logit: its rise as log loss falls by 1, and its value at the best run.
_STEEPNESSES = np.geomspace(1.5, 60, 20)
_LOGITS = np.linspace(-6, 5, 34)
# The steepness is log-normal: a centre, and the factor that one standard deviation spans.
STEEPNESS = (6.0, 1.8)
# The share of the way from the best accuracy seen to 1 that is never gained, and the scale of its exponential prior.
_SHORTFALLS = np.array([0.0, 0.1, 0.25, 0.45, 0.65, 0.85, 1.0])
SHORTFALL_SCALE = 0.25
# A run counts as the best loss over its own, to this power: the weakest models say little about strong ones.
LOSS_POWER = 8.0
# A weak model scores a little off chance, since it prefers short or common answers.
_OFF_CHANCE = 0.02
# A prior counts as one more residual where there are few. Real ones are correlated, so more runs than this add nothing.
_USUAL_NOISE = 0.01
_MOST_INDEPENDENT = 12
# The share of a forecast rise, beyond the best run, that is taken to be error of the form.
_RISE_STD = 0.2
# Gauss-Hermite's three points of a standard normal.
_NODES, _NODE_WEIGHTS = np.array([-(3**0.5), 0, 3**0.5]), np.array([1, 4, 1]) / 6


@dataclass(frozen=True)
class Link:
    """`curves` is [steepness, logit, floor, ceiling] x curve. `best` is the lowest log loss seen."""

    curves: Floats
    weight: Floats
    best: float
    noise: float

    def predict(self, log_loss: Floats, variance: Floats) -> tuple[Floats, Floats]:
        """The mean and the variance of each run's accuracy, from those of its log loss."""
        accuracy = self._accuracy(log_loss[:, None] + np.sqrt(variance)[:, None] * _NODES)
        mean = accuracy @ self.weight @ _NODE_WEIGHTS
        spread = (accuracy - mean[:, None, None]) ** 2 @ self.weight @ _NODE_WEIGHTS
        rise = np.maximum(mean - self._accuracy(np.array(self.best)) @ self.weight, 0)
        return mean, spread + self.noise**2 + (_RISE_STD * rise) ** 2

    def _accuracy(self, log_loss: Floats) -> Floats:
        steepness, logit, floor, ceiling = self.curves
        return np.asarray(floor + (ceiling - floor) * _sigmoid(logit + steepness * (self.best - log_loss[..., None])))


def fit_link(log_loss: Floats, accuracy: Floats, chance: float | None) -> Link:
    shapes = np.array(list(itertools.product(_STEEPNESSES, _LOGITS)))
    ends, log_prior = _ends(accuracy, chance)
    log_prior = log_prior - (np.log(shapes[:, :1] / STEEPNESS[0]) / np.log(STEEPNESS[1])) ** 2 / 2
    height = log_loss - log_loss.min()
    share = np.exp(-LOSS_POWER * height) / np.exp(-LOSS_POWER * height).sum()
    runs = 1 / (share @ share)
    risen = _sigmoid(shapes[:, 1:] - shapes[:, :1] * height)
    # For one shape the accuracy is linear in the two ends, so the squared error is a quadratic form in them.
    basis = np.stack([1 - risen, risen], axis=1)
    quadratic = np.einsum("ei,sij,ej->se", ends, basis * share @ basis.transpose(0, 2, 1), ends, optimize=True)
    mean_square = quadratic - 2 * (basis * share @ accuracy) @ ends.T + share @ accuracy**2
    variance = (runs * mean_square + _USUAL_NOISE**2) / max(1, runs - 2)

    log_posterior = log_prior - min(runs, _MOST_INDEPENDENT) / 2 * np.log(variance)
    weight = np.exp(log_posterior - log_posterior.max())
    shape, end = np.nonzero(weight > 1e-3)
    weight = weight[shape, end] / weight[shape, end].sum()
    curves = np.hstack([shapes[shape], ends[end]]).T
    return Link(curves, weight, float(log_loss.min()), float(weight @ variance[shape, end]) ** 0.5)


def _ends(accuracy: Floats, chance: float | None) -> tuple[Floats, Floats]:
    """Pairs of a floor and a ceiling, and the log prior of each."""
    if chance is None:
        floors = np.linspace(0, np.quantile(accuracy, 0.25) + _OFF_CHANCE, 16)
    else:
        floors = np.maximum(chance + _OFF_CHANCE * np.linspace(-3, 3, 13), 0)
    floor, shortfall = np.array(list(itertools.product(floors, _SHORTFALLS))).T
    log_prior = -shortfall / SHORTFALL_SCALE - (0 if chance is None else ((floor - chance) / _OFF_CHANCE) ** 2 / 2)
    return np.stack([floor, 1 - shortfall * (1 - accuracy.max())], axis=1), log_prior


def _sigmoid(logit: Floats) -> Floats:
    return np.asarray((1 + np.tanh(logit / 2)) / 2)
