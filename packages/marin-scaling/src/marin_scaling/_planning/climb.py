"""A sweep that climbs: many sizes where runs are cheap, and only the likely best where they are costly."""

import functools
import math
import statistics
import warnings
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from marin_scaling._arrays import evenly_spread
from marin_scaling._errors import ScalingError, ScalingWarning
from marin_scaling._forecast.frontier import near_surface
from marin_scaling._forecast.optimal import fit_forecaster
from marin_scaling._grouping import group_by_budget
from marin_scaling._isoflop.laws import Sweep, fit_sweep
from marin_scaling._labels import only_label
from marin_scaling._laws.points import Points
from marin_scaling._planning.design import Design, checked_options, not_yet_run, same_runs
from marin_scaling._records import IsoFlopRecord, positive
from marin_scaling._screening import bad_size
from marin_scaling._table.reader import Runs, as_records

Grid = dict[float, list[IsoFlopRecord]]

_FEWEST_BUDGETS = 4
_OPENING_SIZES = 4
_USUAL_SHARE = 0.1
# Of each budget, only so many sizes about the likely optimum are weighed.
_NEAREST = 5
# The share of the forecast's variance that a run must remove to be worth training.
_LEAST_GAIN = 0.002
# The sizes of one budget differ a little in cost.
_SLACK = 1.04
# In log tokens. The target's neighbours are forecast too, since the climb must also find the best size.
_NEIGHBOURS = np.array([-0.5, 0.0, 0.5])


def can_climb(options: Runs) -> bool:
    """Whether a climb saves anything: it needs 4 budgets, and 3 sizes at the smallest two to find the optimum from."""
    return _climbable(group_by_budget(checked_options(options)))


def next_runs(
    finished: Runs,
    options: Runs,
    target_flops: float,
    *,
    interval: float | None = None,
    max_flops: float | None = None,
    min_runs: int = 1,
) -> list[IsoFlopRecord]:
    """The options to train next, as those that most narrow the forecast at `target_flops` for their cost.

    Call it with no finished runs, and again after each round until it gives none. It stops when the 95% interval is
    within `interval` (0.02 is ±2%), or before all the runs together would cost over `max_flops`. With neither, it
    spends a tenth of the options' FLOPs, or what a run at every budget needs. A round has `min_runs` runs where
    the plan has so many. The options' metrics are not read, and the order of neither list matters.
    """
    positive("target_flops", target_flops)
    for name, value in (("interval", interval), ("max_flops", max_flops), ("min_runs", min_runs)):
        positive(name, 1 if value is None else value)
    options, finished = checked_options(options), as_records(finished)
    finished = only_label(finished) if finished else []
    untried = not_yet_run(options, finished)
    grid, done = _on_one_grid(untried, finished, options)
    spent = sum(run.flops for run in done if run.flops > 0)
    left = (max_flops or math.inf) - spent
    if not _climbable(grid):
        if untried:
            _warn(f"A climb needs {_FEWEST_BUDGETS} budgets, with 3 sizes at the smallest two. This is the whole grid.")
        return _affordable(untried, left, finished)

    sweep = fit_sweep(done)
    still_open = set(untried)
    open_ = {budget: [run for run in runs if run in still_open] for budget, runs in grid.items()}
    if opening := _opening(sweep, grid, open_, min_runs):
        return _affordable(opening, left, finished)
    if not sweep.usable or (interval and _half_width(sweep, target_flops) <= interval):
        return []

    whole = sum(run.flops for runs in grid.values() for run in runs)
    usual = max(_USUAL_SHARE * whole, _least_climb(grid))
    # A wanted interval may come cheaply, so its allowance doubles only as each is used up.
    stages = [usual * 2**step for step in range(math.ceil(math.log2(whole / usual)) + 1)] if interval else []
    for allowance in stages or [max_flops or usual]:
        if plan := _plan(sweep, grid, open_, target_flops, min(allowance - spent, left)):
            return _first_round(plan, open_, min_runs)
    return []


def _on_one_grid(
    untried: Sequence[IsoFlopRecord], finished: Sequence[IsoFlopRecord], options: Sequence[IsoFlopRecord]
) -> tuple[Grid, list[IsoFlopRecord]]:
    """Every run by budget, and the finished ones with their budgets. The options need not list the finished."""
    twins = same_runs(finished, options)
    done = [replace(run, budget=twin.budget) if twin else run for run, twin in zip(finished, twins, strict=True)]
    grid = group_by_budget([*untried, *(run for run in done if not bad_size(run))])
    budgets = {run: budget for budget, runs in grid.items() for run in runs}
    if strays := sum(run not in budgets for run in untried):
        _warn(f"{strays} of the options are never chosen, for lack of a declared budget.")
    return grid, [replace(run, budget=budgets.get(run)) for run in done]


def _climbable(grid: Grid) -> bool:
    sizes = [len({run.params for run in runs}) for runs in grid.values()]
    return len(sizes) >= _FEWEST_BUDGETS and min(sizes[:2]) >= 3


def _least_climb(grid: Grid) -> float:
    """The opening with two more sizes, two sizes at the second budget, and one at each further budget."""
    first, second, *others = (statistics.median(run.flops for run in runs) for runs in grid.values())
    return _SLACK * ((_OPENING_SIZES + 2) * first + 2 * second + sum(others))


def _opening(sweep: Sweep, grid: Grid, untried: Grid, min_runs: int) -> list[IsoFlopRecord]:
    """Sizes across the smallest budget, and then more on its downhill side until its best lies between two others."""
    for budget, runs in grid.items():
        options = sorted(untried[budget], key=lambda run: run.params)
        usable = [run for run in sweep.usable if run.budget == budget]
        if len(runs) - len(options) < 3 and options:
            # The ends of a wide grid are far from any optimum.
            margin = max(0, len(options) - _OPENING_SIZES) // 3
            inner = options[margin : len(options) - margin]
            return [inner[index] for index in evenly_spread(len(inner), max(_OPENING_SIZES, min_runs))]
        if len({run.params for run in usable}) < 3:
            if options:
                return options[: max(2, min_runs)]
            continue
        best, sizes = min(usable, key=lambda run: run.metric).params, [run.params for run in usable]
        beyond = [run for run in options if run.params > best] if best == max(sizes) else []
        beyond = [run for run in reversed(options) if run.params < best] if best == min(sizes) else beyond
        return beyond[: max(2, min_runs)]
    return []


def _plan(sweep: Sweep, grid: Grid, untried: Grid, target_flops: float, allowance: float) -> list[IsoFlopRecord]:
    """How best to spend all that is left: the likeliest size at each new budget, then the best gains for their cost.

    Gains alone would skip budgets, since they take the surface's form on trust and only more budgets can check it.
    """
    posterior = near_surface(sweep)
    if posterior is None:
        return []
    reached = {run.budget for run in sweep.usable}
    options: list[IsoFlopRecord] = []
    first_at_budget: list[int] = []
    for budget in reversed(grid):
        optimum = posterior.law.optimal_points(np.log([budget])).tokens[0]
        near = sorted(grid[budget], key=lambda run: abs(math.log(run.tokens) - optimum))[:_NEAREST]
        near = [run for run in near if run in untried[budget]]
        left = allowance - sum(options[index].flops for index in first_at_budget)
        if budget not in reached:
            first_at_budget += [len(options) + index for index, run in enumerate(near) if run.flops <= left][:1]
        options += near
    if not options:
        return []
    tokens = posterior.law.optimal_points(np.log([target_flops])).tokens + _NEIGHBOURS
    design = Design.of(posterior, options, Points.of(options).fresh(), Points.at(math.log(target_flops), tokens))
    design = functools.reduce(Design.adding, first_at_budget, design)
    return [options[index] for index in design.filled(allowance, _LEAST_GAIN).chosen]


def _first_round(plan: list[IsoFlopRecord], untried: Grid, min_runs: int) -> list[IsoFlopRecord]:
    """The plan's smallest budgets. What they show will improve the choice at the others."""
    chosen: list[IsoFlopRecord] = []
    for runs in untried.values():
        if len(chosen) < min_runs:
            chosen += [run for run in runs if run in plan]
    return chosen


def _half_width(sweep: Sweep, target_flops: float) -> float:
    """Infinite until a third budget has checked the trend."""
    try:
        forecaster = fit_forecaster(sweep)
    except ScalingError:
        return math.inf
    (forecast,) = forecaster.predict([target_flops])
    return forecast.high / forecast.loss - 1 if len(forecaster.frontier.flops) > 2 else math.inf


def _affordable(runs: list[IsoFlopRecord], left: float, finished: Sequence[IsoFlopRecord]) -> list[IsoFlopRecord]:
    within = [run for run, total in zip(runs, np.cumsum([run.flops for run in runs]), strict=True) if total <= left]
    if runs and not finished and len(within) < min(3, len(runs)):
        needed = sum(run.flops for run in runs[:3])
        raise ScalingError(f"The first 3 runs cost {needed:.3g} FLOPs, and only {left:.3g} are allowed.")
    return within


def _warn(message: str) -> None:
    warnings.warn(message, ScalingWarning, stacklevel=3)
