"""The loss of a run of any size and length."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from marin_scaling._arrays import Floats
from marin_scaling._errors import ScalingError
from marin_scaling._forecast.optimal import Forecaster, fit_forecaster
from marin_scaling._isoflop.laws import Sweep
from marin_scaling._laws.points import Costs, Points, settings_of
from marin_scaling._laws.posterior import Posterior, fit_posterior
from marin_scaling._records import IsoFlopRecord, epochs
from marin_scaling._screening import REPEATING

_FEWEST_SETTINGS = 3
# In logs: sizes or lengths that are this near are one.
_TIED = 0.1


@dataclass(frozen=True)
class ModelForecaster:
    """The surface's log loss. Where the `optimal` runs follow a trend, the surface gives only the height above it.

    `corpus` is the unique tokens that optimal runs are limited to: infinite unless the sweep itself repeats its text.
    """

    runs: Sequence[IsoFlopRecord]
    surface: Posterior
    optimal: Forecaster | None
    corpus: float

    @cached_property
    def points(self) -> Points:
        return Points.of(self.runs)

    @cached_property
    def costs(self) -> Costs:
        return Costs.of(self.runs)

    def mean(self, points: Points) -> Floats:
        if self.optimal is None:
            return self.surface.mean(points)
        height = self.surface.mean(points) - self.surface.mean(self._optima(self.optimal, points))
        return self.optimal.mean(points.flops) + height

    def variance(self, points: Points) -> Floats:
        if self.optimal is None:
            return self.surface.variance(points)
        of_height = self.surface.variance_of_difference(points, self._optima(self.optimal, points))
        return self.optimal.variance(points.flops) + of_height

    def _optima(self, optimal: Forecaster, points: Points) -> Points:
        return Points.at(points.flops, optimal.law.log_tokens(points.flops), math.log(self.corpus))


def fit_model_forecaster(sweep: Sweep) -> ModelForecaster:
    runs = [*sweep.usable, *sweep.cut_down]
    points, loss = settings_of(runs)
    if len(points) < _FEWEST_SETTINGS:
        raise ScalingError(
            f"A forecast of a chosen model needs {_FEWEST_SETTINGS} usable runs that differ in size or length. "
            f"There are {len(loss)}."
        )
    for name, values in (("size", points.size), ("length", points.tokens)):
        if np.ptp(values) < _TIED:
            raise ScalingError(f"The runs are all of one {name}, so nothing shows what another would do. Add some.")
    optimal = None
    if sweep.flops_match_budgets:
        with contextlib.suppress(ScalingError):
            optimal = fit_forecaster(sweep)
    corpus = max((run.tokens / epochs(run) for run in sweep.usable if epochs(run) > REPEATING), default=math.inf)
    return ModelForecaster(runs, fit_posterior(points, loss), optimal if optimal and optimal.trend else None, corpus)
