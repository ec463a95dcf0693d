"""The loss surface with repeated text counted, and what published fits lead one to expect of its parameters.

Repeats do two things. Each epoch is worth less than the last (Muennighoff et al., arXiv 2305.16264), and a model that
is large for its corpus learns it by heart, which adds a penalty (after arXiv 2605.01640).
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from marin_scaling._arrays import Floats
from marin_scaling._laws.points import Points
from marin_scaling._laws.surface import Form, LossSurface


class Prior(NamedTuple):
    mean: float
    deviation: float


# Each parameter may take any real value. Losses are shares of the lowest seen, and sizes are about the runs' centre.
_PRIORS = {
    "logit of the floor": Prior(0.0, 1.5),
    "log of the reducible loss": Prior(-0.5, 3.0),
    "log of the model's term over the data's": Prior(0.0, 3.0),
    "log of the mean exponent": Prior(math.log(0.28), 0.6),
    "log of alpha over beta": Prior(0.0, 0.3),
    "log of k": Prior(math.log(0.6), 0.7),
    "log of the repeats after which an epoch is worth 1/e": Prior(math.log(15), 1.0),
    "log of the penalty at 16 epochs, with a parameter for each unique token": Prior(math.log(0.02), 1.5),
    "log of the penalty's exponent in log epochs": Prior(math.log(3.5), 0.4),
    "log of its exponent in parameters for each unique token": Prior(0.0, 0.4),
}
_ADDITIVE = {"log of k": Prior(0.0, 1e-4)}
# Far outside every prior, and short of overflow.
_LARGEST_PARAMETER = 25.0
_STEP = 1e-5


def priors(form: Form) -> tuple[Floats, Floats]:
    mean, deviation = np.array(list((_PRIORS | _ADDITIVE if form == "additive" else _PRIORS).values())).T
    return mean, deviation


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

    def on_fresh_text(self) -> LossSurface:
        floor, level, balance, exponent, skew, log_k = self.parameters[:6].tolist()
        alpha, beta, k = math.exp(exponent + skew / 2), math.exp(exponent - skew / 2), math.exp(log_k)
        log_a = (self.loss + level + balance / 2 + alpha * self.size) / k
        log_b = (self.loss + level - balance / 2 + beta * self.tokens) / k
        a, b = (math.exp(min(value, 700)) / 2 for value in (log_a, log_b))
        return LossSurface(
            E=math.exp(self.loss) / (1 + math.exp(-floor)), A=a, B=b, alpha=alpha / k, beta=beta / k, k=k
        )

    def _log_loss(self, parameters: NDArray[np.float64], points: Points) -> Floats:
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
