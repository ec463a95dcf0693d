"""A sweep that climbs: after each round, only the runs that most narrow the forecast for their cost."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from marin_scaling import CandidateConfig, IsoFlopRecord, ScalingError, can_climb, next_runs

from experiments.errors import LadderError
from experiments.runs import Lab, Measured, Rounds, Variant
from experiments.studies.ladder.sweep import mostly_diverged
from experiments.studies.scope import Scope

# Of the recipe's sizes for a budget. The others are far too large or too small to say where its minimum is.
_SIZES_OFFERED = 7


def climbing_options(scope: Scope, variant: Variant) -> dict[IsoFlopRecord, CandidateConfig]:
    count = scope.sweep.sizes if "sizes" in scope.sweep.model_fields_set else _SIZES_OFFERED
    options = {}
    for budget in scope.budgets:
        for size in variant.recipe.likeliest(budget, count):
            name = f"{budget:g}:{size.params}"
            options[IsoFlopRecord(size.tokens, math.nan, size.flops, size.params, variant.name, budget, name)] = size
    return options


def will_climb(scope: Scope, variant: Variant) -> bool:
    """With too few budgets, a climb saves nothing."""
    return scope.sweep.strategy == "climb" and can_climb(list(climbing_options(scope, variant)))


def climb(lab: Lab, scope: Scope, variant: Variant) -> Rounds[list[Measured]]:
    """A round is chosen only when the last has finished, so the order in which runs finish changes nothing."""
    options = {option.name: (option, size) for option, size in climbing_options(scope, variant).items()}
    measured: list[Measured] = []
    while not mostly_diverged(measured):
        records = [each.record(variant.scoring.metric) for each in measured]
        names = yield from lab.deciding(
            "Choose the next runs",
            f"climb/{variant.name}",
            choose_runs,
            finished=tuple(_mean_over_seeds(records, len(scope.sweep.all_seeds))),
            options=tuple(option for option, _ in options.values()),
            **_goal(scope, variant),
        )
        if not names:
            break
        chosen = [options.pop(name) for name in names]
        runs = [run for each, size in chosen for run in scope.sweep_runs(variant, each.budget or each.flops, size)]
        measured += yield from lab.measuring("Sweep", runs, variant.scoring)
    return measured


def check_max_flops(scope: Scope, variant: Variant) -> None:
    if not scope.sweep.max_flops:
        return
    if will_climb(scope, variant):
        try:
            choose_runs((), list(climbing_options(scope, variant)), **_goal(scope, variant))
        except ScalingError as error:
            per_seed = " That is for each seed." if scope.sweep.seeds else ""
            raise LadderError(f"sweep.max_flops: {error}{per_seed}") from error
    elif (cost := sum(run.flops for run in scope.grid_runs(variant))) > scope.sweep.max_flops:
        raise LadderError(
            f"sweep.max_flops: with so few budgets the sweep is a grid, which costs {cost:.3g} FLOPs. Raise the "
            "limit, or add budgets so that it can climb."
        )


def choose_runs(
    finished: Sequence[IsoFlopRecord],
    options: Sequence[IsoFlopRecord],
    target_flops: float,
    interval: float | None,
    max_flops: float | None,
    round_size: int,
) -> list[str | None]:
    chosen = next_runs(finished, options, target_flops, interval=interval, max_flops=max_flops, min_runs=round_size)
    return [option.name for option in chosen]


def _goal(scope: Scope, variant: Variant) -> dict[str, Any]:
    """Each option is trained for every seed, so the choice is made with one seed's share of `max_flops`."""
    sweep = scope.sweep
    return {
        "target_flops": scope.largest_target_flops(variant) or 10 * max(scope.budgets),
        "interval": sweep.interval,
        "max_flops": sweep.max_flops and sweep.max_flops / len(sweep.all_seeds),
        "round_size": sweep.round_size,
    }


def _mean_over_seeds(records: Sequence[IsoFlopRecord], seeds: int) -> Iterator[IsoFlopRecord]:
    for start in range(0, len(records), seeds):
        yield replace(records[start], metric=fmean(each.metric for each in records[start : start + seeds]), tasks=())
