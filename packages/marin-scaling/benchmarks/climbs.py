"""Climbing sweeps, replayed on real grids and on simulated ones: python benchmarks/climbs.py FOLDER"""

import argparse
import math
import statistics
import warnings
from dataclasses import replace
from pathlib import Path

from backtests import Outcome, Runs, best_losses, up_to
from benchmark import DELPHI_TARGETS, coverage, describe, labelled, show, sweeps_in
from ladders import FITTED_LAWS, OTHER_LAWS, simulate
from marin_scaling import IsoFlopRecord, ScalingWarning, forecast_loss, next_runs


def climb(grid: Runs, target: float, **limits: float) -> list[IsoFlopRecord]:
    """The runs that `next_runs` asks for. It is shown a loss only after it has chosen the run."""
    known = {replace(run, metric=math.nan, name=str(index)): run for index, run in enumerate(grid)}
    finished: list[IsoFlopRecord] = []
    while chosen := next_runs(finished, known, target, **limits):
        finished += [known[option] for option in chosen]
    return finished


def share(runs: Runs, grid: Runs) -> float:
    return sum(run.flops for run in runs) / sum(run.flops for run in grid)


def delphi(path: Path) -> tuple[float, list[Outcome]]:
    """The share of the sweep's FLOPs that a climb takes, and its forecasts of the three large runs."""
    (grid,), (large,) = (labelled(path, split=split).values() for split in ("fit", "heldout"))
    runs = climb(grid, max(DELPHI_TARGETS))
    observed = {flops: statistics.fmean(run.metric for run in large if run.budget == flops) for flops in DELPHI_TARGETS}
    return share(runs, grid), [Outcome(each, observed[each.flops], 0) for each in forecast_loss(runs, observed)]


def ten_times_out(sweep: Runs) -> tuple[float, Outcome]:
    target, observed = max(best_losses(sweep).items())
    grid = [run for run in up_to(sweep, target / 10) if run.budget]
    runs = climb(grid, target)
    return share(runs, grid), Outcome(forecast_loss(runs, target)[0], observed, 10)


def simulated(family, seed: int) -> tuple[float, Outcome]:
    """From 4 to 8 budgets of 7 sizes."""
    ladder = simulate(family, seed, shape=(4 + seed % 5, 7))
    runs = climb(ladder.runs, ladder.target)
    return share(runs, ladder.runs), Outcome(forecast_loss(runs, ladder.target)[0], ladder.loss, 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--ladders", type=int, default=25, help="simulated ladders of each law (default 25)")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", ScalingWarning)

    if (path := arguments.folder / "delphi.csv").exists():
        spent, outcomes = delphi(path)
        print(f"Delphi's large runs, from {spent:.1%} of the sweep's FLOPs")
        for outcome in outcomes:
            show(f"{outcome.forecast.flops:g}", describe(outcome))
    for sweeps in sweeps_in(arguments.folder):
        print("Ten times out: error (interval), and the share of the grid's FLOPs")
        errors = []
        for name, sweep in sweeps.items():
            spent, outcome = ten_times_out(sweep)
            errors.append(abs(outcome.error))
            show(name, describe(outcome), f"{spent:.1%}")
        show("mean", f"{statistics.fmean(errors or [math.nan]):.2%}")
    if arguments.ladders:
        print("Simulated climbs: coverage; median error; median interval")
        families = [*FITTED_LAWS, *OTHER_LAWS]
        every = []
        for family in families:
            every += (own := [simulated(family, seed) for seed in range(arguments.ladders)])
            coverage(family.__name__, [outcome for _, outcome in own])
        coverage("all", [outcome for _, outcome in every])
        show("median share of the grid's FLOPs", f"{statistics.median(spent for spent, _ in every):.1%}")


if __name__ == "__main__":
    main()
