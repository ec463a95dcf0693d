"""A sweep that climbs: after each round, only the runs that most narrow the forecast for their cost."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from marin_scaling import CandidateConfig, IsoFlopRecord, next_runs

from experiments.runs import Arm, Lab, Measured, Rounds
from experiments.studies.ladder.settings import Sweep
from experiments.studies.ladder.sweep import mostly_diverged, sweep_runs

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
    options = climbing_options(arm, budgets, settings)
    by_name = {option.name: (option, candidate) for option, candidate in options.items()}
    measured: list[Measured] = []
    while not mostly_diverged(measured):
        finished = tuple(each.record(arm.scoring.metric) for each in measured)
        untried = tuple(option for option, _ in by_name.values())
        choice = Choice(finished, untried, target_flops, settings.interval, settings.max_flops, settings.round_size)
        names = yield from lab.deciding("Choose the next runs", f"climb/{arm.name}", choose_runs, choice)
        if not names:
            break
        chosen = [by_name.pop(name) for name in names]
        runs = [
            run for option, size in chosen for run in sweep_runs(arm, option.budget or option.flops, size, settings)
        ]
        measured += yield from lab.measuring("Sweep", runs, arm.scoring)
    return measured


def choose_runs(choice: Choice) -> list[str | None]:
    limits = {"interval": choice.interval, "max_flops": choice.max_flops}
    chosen = next_runs(choice.finished, choice.options, choice.target_flops, **limits, min_runs=choice.round_size)
    return [option.name for option in chosen]
