"""A weighted mean of fitted losses, and the mixture at which it is lowest."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from marin_scaling._arrays import Floats
from marin_scaling._mixture.limits import Region, check_known, distance, shares
from marin_scaling._mixture.loss_model import LossModel
from marin_scaling._mixture.points import MixturePoints

_BEST_RUNS_TRIED = 2
_STEP, _LEAST_SHARE = 1e-6, 5e-5
# In log loss.
_NEGLIGIBLE = 1e-5
# A log loss above its limit costs this times the excess squared, which holds the excess well below the margin.
_PENALTY, _MARGIN = 1e4, 5e-4


@dataclass(frozen=True)
class Objective:
    """At the size of run `row` of `runs`."""

    runs: MixturePoints
    row: int
    models: Sequence[LossModel]
    weights: Floats
    limited: Sequence[tuple[LossModel, float]] = ()

    @classmethod
    def of(
        cls,
        runs: MixturePoints,
        models: Mapping[str, LossModel],
        weights: Mapping[str, float] | None,
        max_losses: Mapping[str, float] | None = None,
    ) -> "Objective":
        """At the largest size. Without `weights`, the losses count alike."""
        weights = weights or dict.fromkeys(models, 1.0)
        check_known([*weights, *(max_losses or {})], list(models), "loss")
        limited = [(models[name], most) for name, most in (max_losses or {}).items()]
        names = [name for name in models if weights.get(name)]
        counted = [models[name] for name in names]
        return cls(runs, runs.nearest(), counted, shares(weights, names, "The objective"), limited)

    def penalty(self, mixtures: Floats) -> Floats:
        points = self.runs.at_size_of(self.row, mixtures)
        excesses = (np.maximum(model.mean(points) - np.log(most) + _MARGIN, 0) for model, most in self.limited)
        return _PENALTY * sum((excess**2 for excess in excesses), np.zeros(len(mixtures)))

    def parts(self, mixtures: Floats) -> Floats:
        """Each loss times its weight, in a row of its own."""
        points = self.runs.at_size_of(self.row, mixtures)
        return np.asarray(self.weights[:, None] * np.exp([model.mean(points) for model in self.models]))

    def log(self, mixtures: Floats) -> Floats:
        return np.asarray(np.log(self.parts(mixtures).sum(axis=0)))

    def against_first(self, mixtures: Floats) -> tuple[Floats, Floats]:
        """Each mixture's log objective less the first's, and the standard deviation of that."""
        parts, points = self.parts(mixtures), self.runs.at_size_of(self.row, mixtures)
        totals = parts.sum(axis=0)
        stds = parts / totals * [model.std_against_first(points) for model in self.models]
        return np.log(totals / totals[0]), np.sqrt(np.sum(stds * (self._correlation() @ stds), axis=0))

    def lowest(self, region: Region, given: Floats, pull: float) -> Floats:
        """The best of several descents: from the given mixture, an even one and the best that were run."""
        tried = region.nearest(self.runs.shares)
        by_cost = np.argsort(self._cost(tried, given, 0), kind="stable")
        starts = [given, np.ones(len(given)), *tried[by_cost[:_BEST_RUNS_TRIED]]]
        ends = [region.nearest(given), *(self._descend(region, start, given, pull) for start in starts)]
        costs = self._cost(np.array(ends), given, pull)
        # Of mixtures that are as good as each other, the given one wins.
        return region.rounded(ends[int(np.argmax(costs <= costs.min() + _NEGLIGIBLE))])

    def _cost(self, mixtures: Floats, given: Floats, pull: float) -> Floats:
        return self.log(mixtures) + pull * distance(mixtures, given) + self.penalty(mixtures)

    def _descend(self, region: Region, start: Floats, given: Floats, pull: float) -> Floats:
        """In the square roots of the shares, in which a loss has a finite slope at zero."""
        from scipy.optimize import minimize

        if (region.caps > region.floors).sum() < 2:
            return region.nearest(start)
        scale = max(model.fits.spread for model in self.models) + pull

        def cost(roots: Floats) -> tuple[float, Floats]:
            squares = np.vstack([roots, roots + _STEP * np.eye(len(roots))]) ** 2
            costs = self._cost(squares / squares.sum(axis=1, keepdims=True), given, pull) / scale
            return costs[0], (costs[1:] - costs[0]) / _STEP

        # A share of exactly zero would never move.
        inside = region.nearest(0.98 * start / start.sum() + 0.02 / len(start))
        found = minimize(
            cost,
            np.sqrt(inside),
            jac=True,
            method="SLSQP",
            bounds=np.sqrt(np.column_stack([region.floors, region.caps])),
            constraints={"type": "eq", "fun": lambda roots: roots @ roots - 1, "jac": lambda roots: 2 * roots},
            options={"maxiter": 100, "ftol": 1e-7},
        )
        return region.nearest(np.where(found.x**2 < _LEAST_SHARE, 0, found.x**2))

    def _correlation(self) -> Floats:
        """Of the losses' errors, as cross-validation shows it. Errors are never counted on to cancel."""
        misses = np.nan_to_num([model.misses for model in self.models])
        misses /= np.linalg.norm(misses, axis=1, keepdims=True) + 1e-300
        return np.asarray(np.maximum(misses @ misses.T, np.eye(len(misses))))
