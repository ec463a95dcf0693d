"""The lowest loss that each level of compute can reach, as far as the runs show it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from marin_scaling._arrays import Floats, column, evenly_spread, log_column
from marin_scaling._errors import ScalingError
from marin_scaling._isoflop.budget import Budget
from marin_scaling._isoflop.grouping import group_by_budget
from marin_scaling._laws.points import Points, settings_of
from marin_scaling._laws.posterior import Posterior, fit_posterior
from marin_scaling._laws.surface import Form, LossSurface, solve_surface
from marin_scaling._records import IsoFlopRecord

# In log loss: the height above a budget's best run at which a run's pull on the valley floor is down to a quarter,
# and the height above the frontier up to which a surface is asked to fit.
_VALLEY_FLOOR = 0.02
_NEAR = 0.05
_WALL = 0.1
_HUBER_DELTA = 0.01
# The share of a surface's correction to a run that is taken to be error.
_CORRECTION_ERROR = 0.3
_MOST_POINTS = 32
_MOST_RUNS = 512


class Point(NamedTuple):
    flops: float
    loss: float
    std: float


@dataclass(frozen=True)
class Frontier:
    """Logarithms, by rising compute. `noise` is one run's std, and `std` each point's error on top of it."""

    flops: Floats
    loss: Floats
    std: Floats
    noise: float


def near_surface(runs: Sequence[IsoFlopRecord], form: Form) -> LossSurface | None:
    """A surface through the runs near the frontier, or None if they do not determine one.

    No form fits the walls of a wide grid, and forecasts do not need them. Sizes are flops / (6 tokens), so that
    the surface's optimum is right however the table counts parameters and FLOPs.
    """
    flops, tokens, loss = (log_column(runs, field) for field in ("flops", "tokens", "metric"))
    logs = np.stack([flops - tokens - math.log(6), tokens, loss])
    height = loss - _lower_hull(runs, flops)
    for subset in (logs[:, height <= max(_NEAR, np.median(height))], logs):
        try:
            sample = subset[:, evenly_spread(subset.shape[1], _MOST_RUNS)]
            return solve_surface(sample, form, "huber", _HUBER_DELTA, quick=True)
        except ScalingError:
            continue
    return None


def near_posterior(runs: Sequence[IsoFlopRecord], form: Form) -> Posterior:
    """As `near_surface`, for runs so few that priors must help. Whatever they repeat is part of their loss."""
    height = log_column(runs, "metric") - _lower_hull(runs, log_column(runs, "flops"))
    near = [run for run, above in zip(runs, height, strict=True) if above <= max(_WALL, np.median(height))]
    points, loss = settings_of(near)
    return fit_posterior(points.fresh(), loss, form)


def lowest_loss(surface: LossSurface, log_flops: Floats) -> Floats:
    return np.log([surface.loss(*surface.optimal_split(flops)) for flops in np.exp(log_flops)])


def climbed_frontier(budgets: Sequence[Budget], posterior: Posterior) -> Frontier:
    """A bracketed budget gives its valley floor. Any other gives the mean of its runs, each moved to the optimum."""
    surface, points = posterior.law.on_fresh_text(), []
    for budget in (budget for budget in budgets if budget.runs):
        optimum = Points.at(math.log(budget.flops), np.log([surface.optimal_split(budget.flops)[1]]))
        noise = math.sqrt(posterior.noise(optimum)[0])
        if budget.bracketed:
            floor, _, _ = _valley_floor(budget, slope=-posterior.law.fall(optimum)[0])
            # A parabola's vertex is about as sure as the mean of half its runs.
            points.append(Point(math.log(budget.flops), floor, noise / math.sqrt(len(budget.runs) / 2)))
        else:
            points.append(_moved_to(optimum, budget.runs, posterior))
    flops, loss, std = _thinned(np.array(points)).T
    return Frontier(flops, loss, std, noise)


def _moved_to(optimum: Points, runs: Sequence[IsoFlopRecord], posterior: Posterior) -> Point:
    """Every run counts, since the best of a few would flatter its budget."""
    own = Points.of(runs).fresh()
    both = own + optimum
    # Each row takes the optimum's loss from one run's.
    less_optimum = np.hstack([np.eye(len(runs)), -np.ones((len(runs), 1))])
    moved = log_column(runs, "metric") - less_optimum @ posterior.mean(both)
    errors = less_optimum @ posterior.covariance(both, both) @ less_optimum.T + np.diag(posterior.noise(own))
    weight = 1 / np.diag(errors)
    weight /= weight.sum()
    return Point(float(optimum.flops[0]), float(weight @ moved), math.sqrt(weight @ errors @ weight))


def trace_frontier(runs: Sequence[IsoFlopRecord], budgets: Sequence[Budget], surface: LossSurface | None) -> Frontier:
    """A bracketed budget gives its valley floor. Elsewhere the best run counts, moved to the optimum by `surface`."""
    bracketed = [budget for budget in budgets if budget.bracketed]
    groups = [budget.runs for budget in budgets if budget.runs and not budget.bracketed]
    grouped = {run for budget in budgets for run in budget.tried}
    first, last = (bracketed[0].flops, bracketed[-1].flops) if bracketed else (0.0, 0.0)
    loose = [replace(run, budget=None) for run in runs if run not in grouped and not first <= run.flops <= last]
    points = _believable([_best_run(group, surface) for group in (*groups, *group_by_budget(loose).values())], runs)

    rough = [*points, *(_best_run(budget.runs, None) for budget in bracketed)]
    slope = _slope(np.array(rough).reshape(-1, 3))
    # A prior counts as one more residual: a tenth of the fall in loss per e-fold of compute.
    squares, freedom = (0.1 * slope) ** 2, 1.0
    for budget in bracketed:
        floor, budget_squares, budget_freedom = _valley_floor(budget, slope)
        points.append(Point(math.log(budget.flops), floor, 0.0))
        squares, freedom = squares + budget_squares, freedom + budget_freedom

    flops, loss, std = _thinned(np.array(sorted(points)).reshape(-1, 3)).T
    return Frontier(flops, loss, std, max(math.sqrt(squares / freedom), 1e-4))


def _slope(points: Floats) -> float:
    return float(np.polyfit(points[:, 0], points[:, 1], 1)[0]) if len(points) and np.ptp(points[:, 0]) > 0.1 else 0.0


def _best_run(runs: Sequence[IsoFlopRecord], surface: LossSurface | None) -> Point:
    best = min(runs, key=lambda run: run.metric)
    seeds = [run for run in runs if (run.params, run.tokens) == (best.params, best.tokens)]
    flops, correction = math.log(best.flops), 0.0
    if surface:
        fitted = surface.loss(best.flops / (6 * best.tokens), best.tokens)
        correction = math.log(fitted) - lowest_loss(surface, np.array([flops]))[0]
    return Point(flops, float(log_column(seeds, "metric").mean()) - correction, _CORRECTION_ERROR * correction)


def _believable(points: list[Point], runs: Sequence[IsoFlopRecord]) -> list[Point]:
    """A point above what other runs reached is not on the frontier. Its height adds to its std, or rules it out."""
    hull = _lower_hull(runs, np.array([point.flops for point in points]))
    heights = [max(0.0, point.loss - reached) for point, reached in zip(points, hull.tolist(), strict=True)]
    return [
        point._replace(std=point.std + height) for point, height in zip(points, heights, strict=True) if height <= _NEAR
    ]


def _valley_floor(budget: Budget, slope: float) -> tuple[float, float, float]:
    """The minimum of a parabola that favours the best runs; its weighted squared residuals, and their freedom."""
    size = log_column(budget.runs, "tokens")
    size -= size.mean()
    loss = log_column(budget.runs, "metric") - slope * np.log(column(budget.runs, "flops") / budget.flops)
    scale = 1 / (1 + ((loss - loss.min()) / _VALLEY_FLOOR) ** 2)
    design = np.vander(size, 3) * scale[:, None]
    inverse = np.linalg.pinv(design)
    a, b, c = inverse @ (loss * scale)
    squares = np.sum((design @ [a, b, c] - loss * scale) ** 2)
    freedom = np.sum(scale**2 * (1 - np.sum(design * inverse.T, axis=1)))
    inside = a > 0 and size[0] < -b / (2 * a) < size[-1]
    return float(c - b * b / (4 * a) if inside else loss.min()), float(squares), float(freedom)


def _thinned(points: Floats) -> Floats:
    """The surest point of each stretch, where there are too many."""
    if len(points) <= _MOST_POINTS:
        return points
    return np.array([stretch[stretch[:, 2].argmin()] for stretch in np.array_split(points, _MOST_POINTS)])


def _lower_hull(runs: Sequence[IsoFlopRecord], log_flops: Floats) -> Floats:
    """The falling, convex curve of log loss that touches the best runs from below."""
    x, y = log_column(runs, "flops"), log_column(runs, "metric")
    hull: list[tuple[float, float]] = []
    for px, py in sorted(zip(x.tolist(), y.tolist(), strict=True)):
        if hull and py >= hull[-1][1]:
            continue
        while len(hull) > 1:
            (ax, ay), (bx, by) = hull[-2:]
            if (bx - ax) * (py - ay) > (by - ay) * (px - ax):
                break
            hull.pop()
        hull.append((px, py))
    corners = np.array(hull)
    return np.asarray(np.interp(log_flops, corners[:, 0], corners[:, 1]))
