"""A sweep that climbs: after each round, only the runs that most narrow the forecast for their cost."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from marin_scaling import CandidateConfig, IsoFlopRecord, ScalingError, can_climb, next_runs

from experiments.errors import LadderError
from experiments.runs import Arm, Lab, Measured, Rounds
from experiments.studies.ladder.settings import Sweep
from experiments.studies.ladder.sweep import grid_runs, mostly_diverged, sweep_runs

# Of the recipe's sizes for a budget. The others are far too large or too small to say where its minimum is.
_SIZES_OFFERED = 7


@dataclass(frozen=True)
class Choice:
    finished: tuple[IsoFlopRecord, ...]
    options: tuple[IsoFlopRecord, ...]
    target_flops: float
    interval: float | None
    max_flops: float | None
    round_size: int


def climbing_options(arm: Arm, budgets: Sequence[float], settings: Sweep) -> dict[IsoFlopRecord, CandidateConfig]:
    count = settings.sizes if "sizes" in settings.model_fields_set else _SIZES_OFFERED
    return {
        IsoFlopRecord(
            size.tokens, math.nan, size.flops, size.params, arm.name, budget, f"{budget:g}:{size.params}"
        ): size
        for budget in budgets
        for size in arm.recipe.likeliest(budget, count)
    }


def climb(lab: Lab, arm: Arm, budgets: Sequence[float], settings: Sweep, target_flops: float) -> Rounds[list[Measured]]:
    """A round is chosen only when the last is whole, so the order in which runs finish changes nothing."""
    options = {option.name: (option, size) for option, size in climbing_options(arm, budgets, settings).items()}
    measured: list[Measured] = []
    choice = _first_choice(arm, budgets, settings, target_flops)
    while not mostly_diverged(measured):
        names = yield from lab.deciding("Choose the next runs", f"climb/{arm.name}", choose_runs, choice)
        if not names:
            break
        chosen = [options.pop(name) for name in names]
        runs = [run for each, size in chosen for run in sweep_runs(arm, each.budget or each.flops, size, settings)]
        measured += yield from lab.measuring("Sweep", runs, arm.scoring)
        records = [each.record(arm.scoring.metric) for each in measured]
        finished = tuple(_mean_over_seeds(records, len(settings.all_seeds)))
        choice = replace(choice, finished=finished, options=tuple(option for option, _ in options.values()))
    return measured


def check_climb(arm: Arm, budgets: Sequence[float], settings: Sweep, target_flops: float) -> None:
    if not settings.max_flops:
        return
    if can_climb(list(climbing_options(arm, budgets, settings))):
        try:
            choose_runs(_first_choice(arm, budgets, settings, target_flops))
        except ScalingError as error:
            raise LadderError(f"sweep.max_flops: {error}" + " That is for each seed." * bool(settings.seeds)) from error
    elif (cost := sum(run.flops for run in grid_runs(arm, budgets, settings))) > settings.max_flops:
        raise LadderError(
            f"sweep.max_flops: with so few budgets the sweep is a grid, which costs {cost:.3g} FLOPs. Raise the "
            "limit, or add budgets so that it can climb."
        )


def _first_choice(arm: Arm, budgets: Sequence[float], settings: Sweep, target_flops: float) -> Choice:
    """Each option is trained for every seed, so the choice is made as if for one."""
    options = tuple(climbing_options(arm, budgets, settings))
    allowance = settings.max_flops and settings.max_flops / len(settings.all_seeds)
    return Choice((), options, target_flops or 10 * max(budgets), settings.interval, allowance, settings.round_size)


def _mean_over_seeds(records: Sequence[IsoFlopRecord], seeds: int) -> Iterator[IsoFlopRecord]:
    for start in range(0, len(records), seeds):
        yield replace(records[start], metric=fmean(each.metric for each in records[start : start + seeds]), tasks=())


def choose_runs(choice: Choice) -> list[str | None]:
    limits = {"interval": choice.interval, "max_flops": choice.max_flops}
    chosen = next_runs(choice.finished, choice.options, choice.target_flops, **limits, min_runs=choice.round_size)
    return [option.name for option in chosen]
