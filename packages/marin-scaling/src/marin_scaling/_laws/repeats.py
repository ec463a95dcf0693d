"""The loss surface with repeated text counted, and what published fits lead one to expect of its parameters.

Repeats do two things. Each epoch is worth less than the last (Muennighoff et al., arXiv 2305.16264), and a model that
is large for its corpus learns it by heart, which adds a penalty (after arXiv 2605.01640).
"""

import math
from dataclasses import dataclass

import numpy as np

from marin_scaling._arrays import Floats
from marin_scaling._laws.points import LOG_6, Points

# Normal priors, as a mean and a std. Losses are shares of the lowest seen, and sizes are about the runs' centre.
_PRIORS = {
    "logit of the floor": (0.0, 1.5),
    "log of the reducible loss": (-0.5, 3.0),
    "log of the model's term over the data's": (0.0, 1.5),
    "log of the mean exponent": (math.log(0.28), 0.6),
    "log of alpha over beta": (0.0, 0.3),
    "log of k": (math.log(0.6), 0.7),
    "log of the repeats after which an epoch is worth 1/e": (math.log(15), 1.0),
    "log of the penalty at 16 epochs, with a parameter for each unique token": (math.log(0.02), 1.5),
    "log of the penalty's exponent in log epochs": (math.log(3.5), 0.4),
    "log of its exponent in parameters for each unique token": (0.0, 0.4),
}
PRIOR_MEAN, PRIOR_STD = np.array(list(_PRIORS.values())).T
# Far outside every prior, and short of overflow.
_LARGEST_PARAMETER = 25.0
_STEP = 1e-5


@dataclass(frozen=True)
class Law:
    """`parameters` are in the order of the priors. The others are the logarithms that they are relative to."""

    parameters: Floats
    size: float
    tokens: float
    loss: float

    def log_loss(self, points: Points) -> Floats:
        return self._log_loss(self.parameters, points)

    def slopes(self, points: Points) -> Floats:
        """The log loss's derivatives, as [point, parameter]."""
        steps = _STEP * np.eye(len(self.parameters))
        up, down = (self._log_loss((self.parameters + step).T[..., None], points) for step in (steps, -steps))
        return (up - down).T / (2 * _STEP)

    def fall(self, points: Points) -> Floats:
        """How fast the log loss on fresh text falls with log compute, as size and tokens grow together."""
        before, after = (Points(points.size + step, points.tokens + step, 0 * points.epochs) for step in (-0.05, 0.05))
        return (self.log_loss(before) - self.log_loss(after)) / 0.2

    def cost_of_repeats(self, points: Points) -> Floats:
        return self.log_loss(points) - self.log_loss(points.fresh())

    def optimal_points(self, log_flops: Floats) -> Points:
        """The runs on fresh text with the lowest loss: where the two terms fall equally fast."""
        _, _, balance, exponent, skew, log_k = np.clip(self.parameters[:6], -_LARGEST_PARAMETER, _LARGEST_PARAMETER)
        alpha, beta = math.exp(exponent + skew / 2), math.exp(exponent - skew / 2)
        growth = log_flops - LOG_6 - self.size - self.tokens
        return Points.at(log_flops, self.tokens + (alpha * growth - balance - skew * math.exp(log_k)) / (alpha + beta))

    def _log_loss(self, parameters: Floats, points: Points) -> Floats:
        bounded = np.clip(parameters, -_LARGEST_PARAMETER, _LARGEST_PARAMETER)
        floor, level, balance, exponent, skew, log_k, log_patience, penalty, by_epochs, by_crowding = bounded
        alpha, beta, k = np.exp(exponent + skew / 2), np.exp(exponent - skew / 2), np.exp(log_k)

        repeats, patience = np.expm1(points.epochs), np.exp(log_patience)
        useful_tokens = points.tokens - points.epochs + np.log1p(-patience * np.expm1(-repeats / patience))
        model_term = balance / 2 - alpha * (points.size - self.size)
        data_term = -balance / 2 - beta * (useful_tokens - self.tokens)
        reducible = level + k * (np.logaddexp(model_term / k, data_term / k) - math.log(2))
        without_penalty = np.logaddexp(-np.logaddexp(0, -floor), reducible)

        log_epochs = np.log(np.maximum(points.epochs, 1e-300) / math.log(16))
        by_heart = penalty + np.exp(by_epochs) * log_epochs + np.exp(by_crowding) * points.crowding
        return np.asarray(self.loss + np.logaddexp(without_penalty, by_heart))
