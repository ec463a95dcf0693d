"""What helps to find out what hurt a run: the loss of each source, and the steps at which the loss jumps."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from marin_train._training.data import TrainingData
from marin_train._training.metrics import Metrics

_LEVEL_STEPS, _SPREAD_STEPS, _FEWEST_STEPS = 8, 64, 16
# Eight mean deviations are over six standard deviations of normal noise.
_DEVIATIONS, _LEAST_RISE = 8, 0.02


def loss_by_source(data: TrainingData, first_step: int, by_row: NDArray[Any]) -> list[Metrics]:
    """For each step of `by_row`, which is [steps, rows, 2]. Data that does not name its rows' sources gives none."""
    steps, rows, _ = by_row.shape
    losses: list[Metrics] = [{} for _ in range(steps)]
    if not hasattr(data, "row_sources"):
        return losses
    names, sources = np.unique(data.row_sources(first_step * rows, (first_step + steps) * rows), return_inverse=True)
    cells = np.repeat(np.arange(steps), rows) * len(names) + sources
    nats, weights = (np.bincount(cells, column).tolist() for column in by_row.reshape(-1, 2).T)
    keys = [f"train/{name}/loss" for name in names]
    for cell in np.flatnonzero(weights).tolist():
        step, source = divmod(cell, len(names))
        losses[step][keys[source]] = nats[cell] / weights[cell]
    return losses


class SpikeWatch:
    """Compares each step's loss with moving averages of the loss and of its deviation."""

    def __init__(self) -> None:
        self._steps, self._level, self._spread = 0, 0.0, 0.0

    def observe(self, loss: float) -> Metrics:
        """Takes each step in turn. For a spike, it gives the key that marks its record."""
        self._steps += 1
        usual = self._level if self._steps > 1 else loss
        limit = max(_DEVIATIONS * self._spread, _LEAST_RISE * usual)
        is_spike = self._steps > _FEWEST_STEPS and loss - usual > limit
        change = limit if is_spike else loss - usual  # One spike must not hide the next.
        self._level = usual + change / min(self._steps, _LEVEL_STEPS)
        self._spread += (abs(change) - self._spread) / min(self._steps, _SPREAD_STEPS)
        return {"train/spike_over": usual} if is_spike else {}
