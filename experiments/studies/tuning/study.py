"""Tuning one arm: a grid at each of two small budgets, and then a law through their best rates."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Annotated

from marin_scaling import CandidateConfig, TuningRun
from pydantic import AfterValidator, Field

from experiments.errors import LadderError
from experiments.runs import Arm, Lab, Measured, Multiples, Rounds, Run
from experiments.studies.tuning.grid import Grid
from experiments.studies.tuning.law import RateTables, TunedRates, fit_rates
from experiments.tables import Positive, Table, distinct

# About how many runs a grid takes: the first, which may start far from the best, and a later one.
_RUNS_IN_FIRST_GRID, _RUNS_IN_A_GRID = 24, 12


class Tune(Table):
    budgets: Annotated[list[Positive], Field(min_length=1, max_length=10), AfterValidator(distinct)] | None = None
    max_flops: Positive | None = None
    batch: bool = True


@dataclass(frozen=True)
class Tuning:
    arm: Arm
    """With the tuned recipe."""
    rates: TunedRates
    measured: list[Measured]
    notes: list[str]


@dataclass(frozen=True)
class Tuner:
    settings: Tune
    budgets: Sequence[float]
    """What the tuned recipe is for: the sweep's budgets, or else the targets'."""
    cost: float
    """Of the runs that it is for. Tuning usually costs less, and stops at twice this."""
    seed: int

    @property
    def allowance(self) -> float:
        return self.settings.max_flops or 2 * self.cost

    def probes(self, arm: Arm) -> list[tuple[float, CandidateConfig]]:
        """The budgets to tune at, each with its likeliest model."""
        probes = []
        for budget in sorted(self.settings.budgets or self._default_budgets(arm)):
            if not (likeliest := arm.recipe.likeliest(budget, 1)):
                raise LadderError(f"tune.budgets: the recipe has no model for {budget:g} FLOPs. List other budgets.")
            probes.append((budget, likeliest[0]))
        return probes

    def first_runs(self, arm: Arm) -> list[Run]:
        budget, candidate = self.probes(arm)[0]
        return [self._run(arm, budget, candidate, point) for point in self._grid(arm, candidate, Multiples()).wanted()]

    def tune(self, lab: Lab, arm: Arm) -> Rounds[Tuning]:
        scoring = replace(arm.scoring, tasks={})
        allowance = self.allowance
        measured: list[Measured] = []
        grids: list[tuple[CandidateConfig, Grid]] = []
        notes: list[str] = []
        for budget, candidate in self.probes(arm):
            grid = self._grid(arm, candidate, grids[-1][1].best if grids else Multiples())
            while (points := grid.wanted()) and len(points) * candidate.flops <= allowance:
                runs = [self._run(arm, budget, candidate, point) for point in points]
                results = yield from lab.measuring("Tuning", runs, scoring)
                grid.losses |= {p: getattr(r.scores, scoring.metric) for p, r in zip(points, results, strict=True)}
                measured += results
                allowance -= len(points) * candidate.flops
            notes += _doubts(grid, budget, is_cut_short=bool(points))
            if any(map(math.isfinite, grid.losses.values())):
                grids.append((candidate, grid))
        if not grids:
            raise LadderError("\n".join([f"No tuning run of {arm.name!r} gave a loss.", *notes]))
        adam_lr = _table(grids, "adam_lr") if grids[0][1].has_adam_lr else ()
        tables = RateTables(_table(grids, "learning_rate"), adam_lr, grids[-1][1].best.batch)
        rates = yield from lab.deciding("Fit the rates", f"tuning/{arm.name}", fit_rates, tables)
        return Tuning(replace(arm, recipe=replace(arm.recipe, tuned=rates)), rates, measured, notes)

    def _default_budgets(self, arm: Arm) -> set[float]:
        """The largest budget whose grid is affordable, and a far smaller one, where being far off costs little."""
        smallest = min(self.budgets)
        affordable = (self.allowance - _RUNS_IN_FIRST_GRID * smallest) / _RUNS_IN_A_GRID
        if within := [budget for budget in self.budgets if budget <= affordable]:
            return {smallest, max(within)}
        smaller = {float(f"{self.allowance / _RUNS_IN_A_GRID / ratio:.1g}") for ratio in (4, 24)}
        return {budget for budget in smaller if arm.recipe.candidates(budget)} or {smallest}

    def _grid(self, arm: Arm, candidate: CandidateConfig, start: Multiples) -> Grid:
        rules, own = arm.recipe.heuristic, candidate.batch_size
        batches = (rules.min_batch / own, rules.max_batch / own) if self.settings.batch else (1, 1)
        has_adam_lr = hasattr(arm.run(candidate, "tuning").optimizer, "adam_lr")
        return Grid(replace(start, batch=min(max(start.batch, batches[0]), batches[1])), has_adam_lr, batches)

    def _run(self, arm: Arm, budget: float, candidate: CandidateConfig, point: Multiples) -> Run:
        return arm.run(candidate, "tuning", point, budget=budget, seed=self.seed)


def _table(grids: Sequence[tuple[CandidateConfig, Grid]], rate: str) -> tuple[TuningRun, ...]:
    """The runs that differ from their grid's best in `rate` alone. Their rates are multiples of the recipe's."""
    return tuple(
        TuningRun(candidate.params, candidate.tokens, getattr(point, rate), None, loss)
        for candidate, grid in grids
        for point, loss in grid.line(rate).items()
    )


def _doubts(grid: Grid, budget: float, is_cut_short: bool) -> Iterator[str]:
    if is_cut_short:
        yield f"Tuning at {budget:g} FLOPs stopped before the best rates were bracketed. Raise tune.max_flops."
    elif grid.is_at_its_limit:
        yield (
            f"Tuning at {budget:g} FLOPs reached {grid.best.learning_rate:g} times the recipe's rate without "
            "bracketing the best. Start nearer, with `overrides.learning_rate`."
        )
