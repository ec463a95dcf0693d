"""The lowest loss that each level of compute can reach, as far as the runs show it."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from marin_scaling._arrays import Floats, column, evenly_spread, log_column
from marin_scaling._errors import ScalingError
from marin_scaling._grouping import group_by_budget
from marin_scaling._isoflop.budget import Budget
from marin_scaling._isoflop.laws import Sweep
from marin_scaling._laws.points import Points, settings_of
from marin_scaling._laws.posterior import Posterior, fit_posterior
from marin_scaling._laws.trend import USUAL_NOISE, Frontier
from marin_scaling._records import IsoFlopRecord

# In log loss: the height above a budget's best run at which a run's weight in the valley floor is down to a quarter,
# and the height above the frontier up to which the surface is fitted.
_VALLEY_FLOOR = 0.02
_WALL = 0.1
# In log tokens. Runs that scatter less about a line in compute follow one recipe, and do not show the best size.
_ONE_LINE = 0.3
_LEAST_RANGE = 1.5
# In log loss per e-fold of compute. Real sweeps fall hundreds of times as fast.
_LEAST_FALL = 1e-4
_MOST_POINTS = 32


def near_surface(sweep: Sweep) -> Posterior | None:
    """The surface through the runs near the frontier, or None if they are one model for each level of compute.

    No form fits the walls of a wide grid. Any text that these runs repeat is part of their loss.
    """
    runs = sweep.usable
    flops, tokens, loss = (log_column(runs, field) for field in ("flops", "tokens", "metric"))
    off_the_line = tokens - np.vander(flops, 2) @ np.linalg.lstsq(np.vander(flops, 2), tokens)[0]
    if off_the_line.std() < _ONE_LINE and all(len({run.params for run in b.runs}) < 2 for b in sweep.budgets):
        return None
    height = loss - _lower_hull(flops, loss)
    points, losses = settings_of([runs[index] for index in np.flatnonzero(height <= max(_WALL, np.median(height)))])
    return fit_posterior(points.fresh(), losses)


def require_two_budgets(runs: Sequence[IsoFlopRecord]) -> None:
    flops = [run.budget or run.flops for run in runs]
    if not flops or max(flops) < _LEAST_RANGE * min(flops):
        raise ScalingError(
            f"A forecast needs usable runs at 2 or more budgets, at least {_LEAST_RANGE} times apart. Add a budget."
        )


def trace_frontier(sweep: Sweep, surface: Posterior | None) -> Frontier:
    """A bracketed budget gives its valley floor. Any other gives the mean of its runs, each moved to the best size."""
    bracketed = [budget for budget in sweep.budgets if budget.bracketed]
    first, last = (bracketed[0].flops, bracketed[-1].flops) if bracketed else (0.0, 0.0)
    grouped = {run for budget in sweep.budgets for run in budget.tried}
    loose = [replace(run, budget=None) for run in sweep.usable if run not in grouped and not first <= run.flops <= last]
    groups = [budget.runs for budget in sweep.budgets if budget.runs and not budget.bracketed]
    points = [_at_best_size(runs, surface) for runs in (*groups, *group_by_budget(loose).values())]

    rough = [*points, *((math.log(budget.flops), math.log(budget.optimal_loss or 1), 0.0) for budget in bracketed)]
    flops, loss, _ = np.array(rough).T
    slope = float(np.polyfit(flops, loss, 1)[0]) if np.ptp(flops) > 0.1 else 0.0
    if slope > -_LEAST_FALL:
        raise ScalingError(
            "The best loss does not fall as compute grows, so there is no trend to extend. "
            "Check that the metric is better when lower, or add larger budgets."
        )
    # The usual noise counts as one more residual.
    squares, freedom = (USUAL_NOISE * slope) ** 2, 1.0
    for budget in bracketed:
        floor, budget_squares, budget_freedom = _valley_floor(budget, slope)
        points.append((math.log(budget.flops), floor, 0.0))
        squares, freedom = squares + budget_squares, freedom + budget_freedom

    # Where there are too many points, each stretch keeps its surest.
    stretches = np.array_split(np.array(sorted(points)), min(len(points), _MOST_POINTS))
    flops, loss, std = np.array([stretch[stretch[:, 2].argmin()] for stretch in stretches]).T
    return Frontier(flops, loss, std, max(math.sqrt(squares / freedom), 1e-4))


def _at_best_size(runs: Sequence[IsoFlopRecord], surface: Posterior | None) -> tuple[float, float, float]:
    """Log FLOPs, log loss and its std. Every run counts, since the best of a few would flatter its budget."""
    runs = [runs[index] for index in evenly_spread(len(runs), _MOST_POINTS)]
    flops, loss = log_column(runs, "flops").mean(keepdims=True), log_column(runs, "metric")
    if surface is None:
        return flops[0], loss.mean(), 0.0
    own = Points.of(runs).fresh()
    both = own + surface.law.optimal_points(flops)
    # Each row takes the optimum's loss from one run's.
    less_optimum = np.hstack([np.eye(len(runs)), -np.ones((len(runs), 1))])
    errors = less_optimum @ surface.covariance(both, both) @ less_optimum.T + np.diag(surface.noise(own))
    weight = 1 / np.diag(errors)
    weight /= weight.sum()
    return flops[0], float(weight @ (loss - less_optimum @ surface.mean(both))), math.sqrt(weight @ errors @ weight)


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


def _lower_hull(flops: Floats, loss: Floats) -> Floats:
    """At each run, the falling, convex curve that touches the best runs from below."""
    hull: list[tuple[float, float]] = []
    for x, y in sorted(zip(flops.tolist(), loss.tolist(), strict=True)):
        if hull and y >= hull[-1][1]:
            continue
        while len(hull) > 1:
            (ax, ay), (bx, by) = hull[-2:]
            if (bx - ax) * (y - ay) > (by - ay) * (x - ax):
                break
            hull.pop()
        hull.append((x, y))
    corners = np.array(hull)
    return np.asarray(np.interp(flops, corners[:, 0], corners[:, 1]))
