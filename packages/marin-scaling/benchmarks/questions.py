"""Each question as cases from real tables: runs to fit, and a result at least ten times larger to forecast."""

import csv
import itertools
import math
import warnings
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
from backtests import Runs, best_losses, floor_law, up_to
from marin_scaling import IsoFlopRecord, ScalingError, fit_scaling_laws, read_runs

# Budgets such as 4.6e18 and 4.8e19 were meant to be ten times apart.
TEN = 9.5
# Tables that repeat another's runs, or are for another question.
NOT_FOR_LOSS = ("gadre_tasks", "datablations", "regmix", "steplaw_moe")
# The loss that a table's labels share, where it has several labels.
SHARED_LOSS = {"loss_to_loss": "common_loss"}
MOST_TARGETS = 12


@dataclass(frozen=True)
class Case:
    table: str
    name: str
    seen: Runs
    unseen: Runs


@cache
def labels_of(path: Path, metric: str = "loss", accuracy: str = "") -> dict[str, Runs]:
    """Each label's runs, less those that the table excludes, and of a tuning grid only each cell's best."""
    with path.open(encoding="utf-8-sig") as file:
        header = next(csv.reader(file))
    where = {name: text for name, text in (("excluded", "0"), ("best", "1")) if name in header}
    labels = defaultdict(list)
    with warnings.catch_warnings(action="ignore"):
        for run in read_runs(path, metric, where=where, accuracy=accuracy or ()):
            labels[run.label].append(replace(run, tasks=[task for task in run.tasks if "mean" not in task.task]))
    return dict(labels)


def every_label(folder: Path):
    for path in sorted(folder.glob("*.csv")):
        if path.stem not in NOT_FOR_LOSS:
            for label, runs in labels_of(path).items():
                yield path.stem, label, runs


def best_runs(runs: Runs) -> list[IsoFlopRecord]:
    """Of a sweep: each budget's best run, and the few large runs that were made to test it."""
    (budgets,) = fit_scaling_laws(runs).budgets.values()
    swept = best_losses(runs)
    if len(swept) < 4 or not any(run.budget for run in runs):
        return []
    kept = [budget for budget in budgets if budget.flops in swept or (budget.runs and budget.flops > max(swept))]
    return [min(budget.runs, key=lambda run: run.metric) for budget in kept]


def _ten_below(table: str, name: str, runs: Runs, line: Runs, last: int):
    """For each of the `last` runs of a line, the runs ten times smaller, if three of the line are among them."""
    for target in line[-last:]:
        limit = (target.budget or target.flops) / TEN
        if len(up_to(line, limit)) >= 3:
            yield Case(table, f"{name} {target.flops:.1e}", up_to(runs, limit), [target])


def optimal_runs(folder: Path) -> list[Case]:
    """The best run of each of a sweep's three largest budgets."""
    return [
        case
        for table, label, runs in every_label(folder)
        for case in _ten_below(table, label, runs, best_runs(runs), last=3)
    ]


def single_runs(folder: Path) -> list[Case]:
    """One run a budget: a sweep's best runs, or a grid's runs of equal tokens for each parameter."""
    cases = []
    for table, label, runs in every_label(folder):
        lines = defaultdict(list)
        for run in sorted(runs, key=lambda run: run.flops):
            lines[round(math.log(run.tokens / run.params), 1)].append(run)
        if len({run.params for run in runs}) == len(runs) < 10:
            lines = {0: sorted(runs, key=lambda run: run.flops)}
        elif best := best_runs(runs):
            lines = {0: best}
        elif table in ("gemstones", "oellm", "steplaw"):
            continue
        for line in lines.values():
            cases += _ten_below(table, label, line, line, last=2)
    return cases


def chosen_models(folder: Path, labels=None) -> list[Case]:
    """The runs of the largest third of compute, and of the largest thirtieth, from those ten times below them.

    Of a sweep's runs only those within 5% of the best count, since nobody would choose the others.
    """
    cases = []
    for table, label, runs in labels or every_label(folder):
        largest = max(run.flops for run in runs)
        for top in (largest, largest / 10):
            unseen = [run for run in runs if top / 3 < run.flops <= 1.05 * top]
            if not unseen:
                continue
            best = min(run.metric for run in unseen)
            unseen = sorted((run for run in unseen if not run.budget or run.metric < 1.05 * best), key=_flops)
            unseen = unseen[-MOST_TARGETS:]
            seen = [run for run in runs if run.flops <= unseen[0].flops / TEN]
            if len(seen) >= 3 and len({run.params for run in seen}) > 1:
                cases.append(Case(table, f"{label} {top:.1e}", seen, unseen))
    return cases


def tasks(folder: Path) -> list[Case]:
    """The runs above each of two cuts, by ten times or more, from the runs below it."""
    cases = []
    for path in sorted(folder.glob("*.csv")):
        try:
            labels = labels_of(path, "loss", "acc_*")
        except ScalingError:
            continue
        for label, runs in labels.items():
            largest = max(run.flops for run in runs)
            for limit in (largest / 17, largest / 170):
                seen = [run for run in runs if run.flops <= limit]
                beyond = [run for run in runs if run.flops >= TEN * max(map(_flops, seen))]
                cases.append(Case(path.stem, f"{label} {limit:.1e}", seen, sorted(beyond, key=lambda r: r.metric)[:3]))
    return cases


def variant_pairs(folder: Path) -> list[Case]:
    """Two labels' best runs at the largest budget that they share, from their runs ten times smaller."""
    cases = []
    for path in sorted(folder.glob("*.csv")):
        if path.stem in NOT_FOR_LOSS:
            continue
        labels = labels_of(path, SHARED_LOSS.get(path.stem, "loss"))
        for (first, ours), (second, theirs) in itertools.combinations(labels.items(), 2):
            # Porian's labels are comparable only on one data set, and with one count of FLOPs.
            if path.stem == "porian" and (first[:2] != second[:2] or "train" in first + second):
                continue
            best = [_best_by_budget(runs) for runs in (ours, theirs)]
            flops = max(best[0].keys() & best[1].keys())
            seen = up_to([*ours, *theirs], flops / TEN)
            if len({run.flops for run in seen if run.label == first}) >= 2:
                cases.append(
                    Case(path.stem, f"{first} {second}", seen, [best[0][flops], best[1][flops], *best[0].values()])
                )
    return cases


def log_multiplier(baseline: IsoFlopRecord, variant: IsoFlopRecord, best: Runs) -> float:
    """The gap between two runs, over the slope there of a power law with a floor through the baseline's `best`."""
    ordered = sorted(best, key=_flops)
    lowest = np.minimum.accumulate([run.metric for run in ordered])
    law = floor_law([(run.flops, run.metric) for run, low in zip(ordered, lowest, strict=True) if run.metric == low])
    slope = math.log(law(baseline.flops / 2) / law(2 * baseline.flops)) / math.log(4)
    return math.log(baseline.metric / variant.metric) / slope


def _best_by_budget(runs: Runs) -> dict[float, IsoFlopRecord]:
    by_falling_loss = sorted(runs, key=lambda run: -run.metric)
    return {float(f"{run.budget or run.flops:.1e}"): run for run in by_falling_loss}


def _flops(run: IsoFlopRecord) -> float:
    return run.flops
