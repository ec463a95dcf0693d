"""A schedule of your own. In a ladder file: schedule = "root_decay.py:RootDecay"."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class RootDecay:
    """The 1 - sqrt cooldown of Hägele et al., arXiv 2405.18392. The recipe fills in `warmup` and `decay`."""

    warmup: float = 0.1
    decay: float = 0.2

    def __call__(self, step: NDArray[np.integer], steps: int) -> NDArray[np.float64]:
        """The share of the peak rate at each step."""
        rise = np.minimum((step + 1) / max(1, self.warmup * steps), 1)
        cooled = np.maximum(1 - (steps - step) / max(1, self.decay * steps), 0)
        return np.asarray(rise * (1 - np.sqrt(cooled)), dtype=np.float64)
