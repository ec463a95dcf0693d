"""Forecasts of chosen models, repeated text and tasks, on runs that they have not seen.

python benchmarks/chosen_models.py FOLDER
"""

import argparse
import statistics
import warnings
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from backtests import Outcome, Runs
from benchmark import coverage, describe, labelled, show, sweeps_in
from ladders import FITTED_LAWS, OTHER_LAWS, over_trained
from marin_scaling import Accuracy, ChosenModel, ScalingWarning, forecast_accuracy, forecast_models, read_runs

OLMO_LARGEST = ("3B-10xC", "7B-4T", "13B-5T")
OLMO_NOISY_TASKS = ("acc_winogrande", "acc_boolq")
MOST_EPOCHS = 64


def outcomes(seen: Runs, unseen: Runs) -> list[Outcome]:
    forecasts = forecast_models(seen, [ChosenModel(r.params, r.tokens, r.unique_tokens, r.flops) for r in unseen])
    return [Outcome(forecast, run.metric, 0) for forecast, run in zip(forecasts, unseen, strict=True)]


def olmo_runs(path: Path) -> tuple[Runs, Runs]:
    """The 16 runs to fit, and those of 3B parameters and more."""
    larger = [run for run in read_runs(path, accuracy="acc_*") if run.params > 2e9]
    return read_runs(path, where={"split": "fit"}, accuracy="acc_*"), larger


def olmo_tasks(seen: Runs, unseen: Runs) -> Iterator[dict[str, tuple[Accuracy, float]]]:
    """For each unseen run, each task's forecast and score, and the mean's."""
    for run, forecast in zip(unseen, forecast_accuracy(seen, [(r.params, r.tokens) for r in unseen]), strict=True):
        mean = (forecast.mean, statistics.fmean(score.accuracy for score in run.tasks))
        yield {score.task: (forecast.tasks[score.task], score.accuracy) for score in run.tasks} | {"mean": mean}


def eight_misses(tasks: dict[str, tuple[Accuracy, float]]) -> list[float]:
    return [abs(own.value - seen) for name, (own, seen) in tasks.items() if name not in (*OLMO_NOISY_TASKS, "mean")]


def olmo_ladder(path: Path) -> None:
    seen, unseen = olmo_runs(path)
    for run, outcome in zip(unseen, outcomes(seen, unseen), strict=True):
        show(f"{run.name}: loss", describe(outcome))
    covered = []
    for run, tasks in zip(unseen, olmo_tasks(seen, unseen), strict=True):
        misses, (mean, seen_mean) = 100 * np.array(eight_misses(tasks)), tasks.pop("mean")
        known = [(own, score) for own, score in tasks.values() if own.value is not None]
        covered += [own.low <= score <= own.high for own, score in known]
        width = 50 * statistics.median(own.high - own.low for own, _ in known)
        of_all = f"all ten: {100 * (mean.value - seen_mean):+.1f} (±{50 * (mean.high - mean.low):.1f})"
        show(
            f"{run.name}: eight tasks, in points",
            f"{misses.mean():.1f}, worst {misses.max():.1f}; ±{width:.0f}",
            of_all,
        )
    show("tasks inside their intervals", f"{sum(covered)} of {len(covered)}")


def gadre(path: Path) -> None:
    held_out = labelled(path, split="heldout")
    for label, seen in labelled(path).items():
        for run, outcome in zip(held_out[label], outcomes(seen, held_out[label]), strict=True):
            show(f"{label}: {run.params / 1e9:.1f}B, multiplier {run.tokens / run.params:.0f}", describe(outcome))


def median_seeds(runs: Runs) -> Runs:
    seeds = defaultdict(list)
    for run in runs:
        seeds[run.params, run.tokens, run.unique_tokens].append(run)
    return [replace(own[0], metric=statistics.median(run.metric for run in own)) for own in seeds.values()]


def repeats_held_out(runs: Runs, beyond: bool = False) -> list[Outcome]:
    """The settings above 2e21 FLOPs: those within 64 epochs, or else those `beyond`."""
    seen = [
        r for r in runs if r.flops <= 9.3e20 and r.unique_tokens > 1e9 and r.tokens <= MOST_EPOCHS * r.unique_tokens
    ]
    large = [run for run in median_seeds(runs) if run.flops > 2e21]
    return outcomes(seen, [run for run in large if (run.tokens > MOST_EPOCHS * run.unique_tokens) == beyond])


def repeats_explained(runs: Runs) -> float:
    """R² of the loss over the settings within 64 epochs. Each half of them is forecast from the other."""
    settings = [run for run in median_seeds(runs) if run.tokens <= MOST_EPOCHS * run.unique_tokens]
    even, odd = settings[::2], settings[1::2]
    both = [*outcomes(even, odd), *outcomes(odd, even)]
    forecast, observed = np.array([(each.forecast.loss, each.observed) for each in both]).T
    return 1 - np.mean((forecast - observed) ** 2) / observed.var()


def datablations(path: Path) -> None:
    runs = read_runs(path)
    show("R²", f"{repeats_explained(runs):.3f}")
    held_out = repeats_held_out(runs)
    errors = [abs(outcome.error) for outcome in held_out]
    show("held out: mean and worst error", f"{statistics.fmean(errors):.1%}, {max(errors):.1%}")
    coverage("held out: coverage; median error; interval", held_out)
    for outcome in repeats_held_out(runs, beyond=True):
        show(f"{outcome.forecast.tokens / outcome.forecast.unique_tokens:.0f} epochs", describe(outcome))


def long_runs_of(sweep: Runs) -> list[Outcome]:
    """The runs of the largest tenth of compute with 3 to 30 times the optimal tokens for each parameter."""
    largest = max(run.flops for run in sweep)
    seen, large = [r for r in sweep if r.flops <= 0.105 * largest], [r for r in sweep if r.flops > 0.105 * largest]
    best = min(large, key=lambda run: run.metric)
    return outcomes(seen, [r for r in large if 3 <= (r.tokens / r.params) / (best.tokens / best.params) <= 30])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--ladders", type=int, default=25, help="simulated ladders of each law (default 25)")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", ScalingWarning)

    for check in (olmo_ladder, gadre, datablations):
        if (path := arguments.folder / f"{check.__name__}.csv").exists():
            print(path.name)
            check(path)
    print("Over-trained runs of IsoFLOP sweeps: coverage; median error; median interval")
    for sweeps in sweeps_in(arguments.folder):
        every = []
        for name, sweep in sweeps.items():
            every += (own := long_runs_of(sweep))
            coverage(name, own)
        coverage("all", every)
    if arguments.ladders:
        print("Simulated sweeps, and a model with ten times the optimal tokens for each parameter")
        every = []
        for family in (*FITTED_LAWS, *OTHER_LAWS):
            cases = (over_trained(family, seed) for seed in range(arguments.ladders))
            every += (own := [outcomes(sweep, [run])[0] for sweep, run in cases])
            coverage(family.__name__, own)
        coverage("all", every)


if __name__ == "__main__":
    main()
