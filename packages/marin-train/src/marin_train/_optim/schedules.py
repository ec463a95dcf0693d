"""Learning-rate schedules: the share of the peak rate at each step, worked out on the host.

Step i of n is the (i + 1)th update. Warm-up reaches the peak at its last step, and decay would reach its floor at step
n, so that no update is spent on a rate of zero.
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from marin_train._errors import TrainError, require_frozen_dataclass, require_range


class Schedule(Protocol):
    """A frozen dataclass that can be called. It runs in NumPy, and is never compiled."""

    def __call__(self, step: NDArray[np.integer], steps: int, /) -> NDArray[np.float64]:
        """The share of the peak rate at each of the given steps, from 0 to `steps - 1`, of a run of `steps`."""


@dataclass(frozen=True)
class WarmupStableDecay:
    """Delphi's: a linear rise over the first `warmup` of the run, and a linear fall over the last `decay`."""

    warmup: float = 0.1
    decay: float = 0.2
    floor: float = 0.0

    def __post_init__(self) -> None:
        require_range(self, "warmup", "decay", "floor", interval="[0, 1]")
        if self.warmup + self.decay > 1:
            raise TrainError(f"warmup ({self.warmup}) and decay ({self.decay}) are shares of the run, and exceed 1.")

    def __call__(self, step: NDArray[np.integer], steps: int) -> NDArray[np.float64]:
        left = _ramp(steps - step, self.decay * steps)
        return _ramp(step + 1, self.warmup * steps) * (self.floor + (1 - self.floor) * left)


@dataclass(frozen=True)
class Cosine:
    """A linear rise over the first `warmup` of the run, then half a cosine down to `floor` times the peak."""

    warmup: float = 0.01
    floor: float = 0.1

    def __post_init__(self) -> None:
        require_range(self, "warmup", "floor", interval="[0, 1]")

    def __call__(self, step: NDArray[np.integer], steps: int) -> NDArray[np.float64]:
        left: NDArray[np.float64] = (1 - np.cos(np.pi * _ramp(steps - step, (1 - self.warmup) * steps))) / 2
        return _ramp(step + 1, self.warmup * steps) * (self.floor + (1 - self.floor) * left)


def check_schedule(schedule: object) -> None:
    """Raises a `TrainError` that names what `schedule` lacks to be a `Schedule`."""
    require_frozen_dataclass(schedule, "schedule")
    if not callable(schedule):
        raise TrainError(f"The schedule {type(schedule).__name__} lacks the method __call__(self, step, steps).")
    shares_at(schedule, np.arange(1000), 1000)


def shares_at(schedule: Schedule, step: NDArray[np.integer], steps: int) -> NDArray[np.float64]:
    name = type(schedule).__name__
    try:
        shares = np.broadcast_to(np.asarray(schedule(step, steps), np.float64), step.shape)
    except Exception as error:
        raise TrainError(
            f"The schedule {name} failed with {error!r}. Its __call__(self, step, steps) takes a NumPy array of "
            "steps and the run's length, and gives a share of the peak rate for each step."
        ) from error
    for index in np.flatnonzero(~(np.isfinite(shares) & (shares >= 0)))[:1]:
        raise TrainError(
            f"The schedule {name} gives {shares[index]} at step {step[index]} of {steps}. "
            "A share of the peak rate must be finite and not negative."
        )
    return shares


def _ramp(position: NDArray[np.integer], length: float) -> NDArray[np.float64]:
    return np.asarray(np.minimum(position / max(length, 1), 1), np.float64)
