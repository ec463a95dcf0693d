"""A climbing sweep, replayed on a grid whose every loss is known."""

import math
from dataclasses import replace

from backtests import Runs
from marin_scaling import IsoFlopRecord, next_runs


def climb(grid: Runs, target: float, **limits: float) -> list[IsoFlopRecord]:
    """The runs that `next_runs` asks for. It is shown a loss only after it has chosen the run."""
    known = {replace(run, metric=math.nan, name=str(index)): run for index, run in enumerate(grid)}
    finished: list[IsoFlopRecord] = []
    while chosen := next_runs(finished, known, target, **limits):
        finished += [known[option] for option in chosen]
    return finished


def share(runs: Runs, grid: Runs) -> float:
    return sum(run.flops for run in runs) / sum(run.flops for run in grid)
