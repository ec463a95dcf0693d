"""A grid in factors of two, which grows towards its best point until that has a worse neighbour on every side."""

import math
from dataclasses import dataclass, field, replace

from experiments.runs import Multiples

_FARTHEST = 2**10


@dataclass
class Grid:
    start: Multiples
    has_adam_lr: bool
    batches: tuple[float, float]
    """The least and the greatest multiple of the batch that the recipe allows."""
    losses: dict[Multiples, float] = field(default_factory=dict)
    """NaN for a run that diverged."""

    @property
    def best(self) -> Multiples:
        """While every run has diverged, it is the one with the lowest rate."""

        def rank(point: Multiples) -> tuple[float, float]:
            return math.inf if math.isnan(self.losses[point]) else self.losses[point], point.learning_rate

        return min(self.losses, key=rank, default=self.start)

    @property
    def is_at_its_limit(self) -> bool:
        return not 1 / _FARTHEST < self.best.learning_rate < _FARTHEST

    def wanted(self) -> list[Multiples]:
        """The points to try next. The rates move together first, since they are usually wrong together."""
        alone = [("learning_rate",), ("adam_lr",)] if self.has_adam_lr else []
        together = ("learning_rate", "adam_lr") if self.has_adam_lr else ("learning_rate",)
        has_a_loss = math.isfinite(self.losses.get(self.best, math.nan))
        for settings in [together, *alone, ("batch",)] if has_a_loss else [together]:
            line = [self._moved(settings, factor) for factor in (0.5, 1, 2)]
            if untried := [point for point in line if point not in self.losses and self._allows(point)]:
                return untried
        return []

    def line(self, setting: str) -> dict[Multiples, float]:
        """The points that differ from the best in nothing but `setting`."""
        best = self.best
        return {p: loss for p, loss in self.losses.items() if replace(p, **{setting: getattr(best, setting)}) == best}

    def _moved(self, settings: tuple[str, ...], factor: float) -> Multiples:
        return replace(self.best, **{setting: getattr(self.best, setting) * factor for setting in settings})

    def _allows(self, point: Multiples) -> bool:
        rates = point.learning_rate, point.adam_lr
        is_near = min(rates) >= 1 / _FARTHEST and max(rates) <= _FARTHEST
        return is_near and self.batches[0] <= point.batch <= self.batches[1]
