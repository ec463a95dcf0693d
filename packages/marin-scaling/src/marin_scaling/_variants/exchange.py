"""What a gain in loss is worth in compute: the slope of the baseline's best loss against its FLOPs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from marin_scaling._arrays import Floats
from marin_scaling._errors import ScalingError
from marin_scaling._variants.pairs import Valley, bottom

WIDEST = math.log(1000)
_FLOOR_SHARES = np.linspace(0, 0.9, 19)
_NARROWEST_SPAN = math.log(1.4)


@dataclass(frozen=True)
class Exchange:
    """Curves loss = floor + exp(level + slope * (log FLOPs - centre)), each with a weight. Arrays are [curve, 1].

    `slope_std` is the relative error of any one curve's slope.
    """

    centre: float
    weight: Floats
    floor: Floats
    level: Floats
    slope: Floats
    slope_std: float

    def log_loss(self, log_flops: Floats) -> Floats:
        return self.weight @ np.log(self.floor + self._reducible(log_flops))

    def rate(self, log_flops: float, gain: float) -> float:
        """The fall in log loss for each e-fold of compute, on the way from `log_flops` to a loss lower by `gain`."""
        extra = np.linspace(-WIDEST, WIDEST, 140)
        curve = self.log_loss(np.append(log_flops + extra, log_flops))
        fall = curve[-1] - curve[:-1]
        return max(float(np.interp(gain, fall, fall / extra)), abs(gain) / WIDEST)

    def rate_std(self, log_flops: float) -> float:
        """The relative error of the rate."""
        return math.hypot(self.slope_std, self._std(self._log_rates(log_flops)))

    def bend_std(self, first: float, last: float) -> float:
        """The error in how fast the log rate changes between two log FLOPs."""
        return self._std(self._log_rates(last) - self._log_rates(first)) / (last - first)

    def _reducible(self, log_flops: Floats) -> Floats:
        return np.exp(np.clip(self.level + self.slope * (log_flops - self.centre), -300, 300))

    def _log_rates(self, log_flops: float) -> Floats:
        reducible = self._reducible(np.array([log_flops]))
        return np.asarray(np.log(-self.slope * reducible / (self.floor + reducible))[:, 0])

    def _std(self, values: Floats) -> float:
        return math.sqrt(self.weight @ (values - self.weight @ values) ** 2)


def fit_exchange(baseline: Sequence[Valley]) -> Exchange:
    flops = np.log([valley.flops for valley in baseline])
    if len(flops) < 2 or np.ptp(flops) < _NARROWEST_SPAN:
        raise ScalingError("The baseline needs usable runs at two budgets well apart, to say what compute buys.")
    x, loss = flops - flops.mean(), np.exp([bottom(valley.sizes, valley.losses)[1] for valley in baseline])
    floor = _FLOOR_SHARES[:, None] * loss.min()
    reducible = np.log(loss - floor)
    level, slope = reducible.mean(1, keepdims=True), (reducible @ x / (x @ x))[:, None]
    if slope.max() > -1e-6:
        raise ScalingError("The baseline's loss does not fall as its compute grows, so no gain can be put in compute.")

    # A prior counts as one more residual: a tenth of the fall for each e-fold of compute.
    residuals = np.log(floor + np.exp(level + slope * x)) - np.log(loss)
    squares = (residuals**2).sum(1) + (0.1 * slope[0, 0]) ** 2
    freedom = len(x) - 1
    weight = (squares / squares.min()) ** (-freedom / 2)
    slope_std = math.sqrt(squares.min() / freedom / (x @ x)) / -slope[0, 0]
    return Exchange(float(flops.mean()), weight / weight.sum(), floor, level, slope, slope_std)
