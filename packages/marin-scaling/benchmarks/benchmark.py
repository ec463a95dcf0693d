"""Every figure of marin-scaling beside its target: python benchmarks/benchmark.py FOLDER

FOLDER holds tables of runs. Published values are checked for the five tables that are known by name, and every
IsoFLOP sweep in any table is backtested. Rows with excluded=1 or split=heldout are never fitted.
"""

import argparse
import csv
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from backtests import Outcome, Runs, best_losses, every_cut, plain_forecast, ten_times_out
from ladders import FITTED_LAWS, OTHER_LAWS, simulate
from marin_scaling import (
    CompletedAdamH,
    ScalingError,
    ScalingWarning,
    fit_loss_surface,
    fit_scaling_laws,
    forecast_loss,
    predict_optimal_config,
    read_runs,
)

# Width, layers, parameters, tokens and batch.
DELPHI_TARGETS = {
    1e21: (2560, 26, 3_383_110_656, 46_256_881_664, 512),
    1e22: (3840, 37, 9_714_698_752, 160_369_213_440, 1024),
    1e23: (5376, 51, 24_963_098_112, 628_172_521_472, 2048),
}
DELPHI_INTERVAL = (-0.055, 0.035)
PORIAN_EXPONENTS = {"rw_tuned_short_const_standard_val": 0.497, "owt2_tuned_short_const_standard_val": 0.518}
HEADLINE_TABLES = ("delphi", "llama3", "chinchilla_epoch")


def show(name: str, measured: str, target: str = "", met: bool | None = None) -> None:
    verdict = "" if met is None else "met" if met else "MISSED"
    print(f"  {name:50} {measured:32} {target:28} {verdict}".rstrip(), flush=True)


def reproduce(name: str, value: float, published: str) -> None:
    """Met within one unit of the published value's last digit."""
    decimals = len(published.partition(".")[2])
    show(name, f"{value:.{decimals}f}", published, abs(value - float(published)) <= 10**-decimals)


def labelled(path: Path, **where: str) -> dict[str, Runs]:
    with path.open(encoding="utf-8-sig") as file:
        header = next(csv.reader(file))
    usual = {name: text for name, text in (("excluded", "0"), ("split", "fit")) if name in header}
    labels = defaultdict(list)
    for run in read_runs(path, where=usual | where):
        labels[run.label].append(run)
    return dict(labels)


def sweeps_in(folder: Path) -> tuple[dict[str, Runs], dict[str, Runs]]:
    """The IsoFLOP sweeps on fresh text, of four or more budgets: the five tuned ones, and all others."""
    headline, others = {}, {}
    for path in sorted(folder.glob("*.csv")):
        try:
            labels = labelled(path)
        except ScalingError:
            print(f"Passing over {path.name}, which is no table of sizes and losses.", file=sys.stderr)
            continue
        for label, runs in labels.items():
            is_fresh = not any(run.unique_tokens for run in runs)
            if is_fresh and len(best_losses(runs)) >= 4 and label in fit_scaling_laws(runs).scaling_fits:
                group = headline if path.stem in HEADLINE_TABLES or label in PORIAN_EXPONENTS else others
                group[path.stem if len(labels) == 1 else f"{path.stem} {label}"] = runs
    return headline, others


def delphi(path: Path) -> None:
    ((label, runs),) = labelled(path).items()
    recipe, fits = CompletedAdamH(), fit_scaling_laws(runs).scaling_fits
    reproduce("alpha", fits[label].alpha, "0.5684")
    reproduce("A", fits[label].A, "0.04758")
    trained = {(run.budget, run.params, run.tokens) for run in runs}
    planned = [(b, c.params, c.tokens) for b in {run.budget for run in runs} for c in recipe.candidates(b, 4096)]
    found = sum(run in trained for run in planned)
    show("the recipe's runs that are in the table", f"{found} of {len(planned)}", "78", found == len(planned) == 78)

    held_out = labelled(path, split="heldout")[label]
    for forecast in forecast_loss(runs, DELPHI_TARGETS):
        flops, wanted = forecast.flops, DELPHI_TARGETS[forecast.flops]
        width = predict_optimal_config(fits, flops, label, recipe).model_config.hidden_dim
        model = recipe.candidate(width, flops, 4096, wanted[-1])
        chosen = (width, model.model_config.num_layers, model.params, model.tokens, model.batch_size)
        show(f"{flops:g}: model", f"width {width}, {model.tokens:.4g} tokens", "Delphi's, exactly", chosen == wanted)
        outcome = Outcome(forecast, statistics.fmean(run.metric for run in held_out if run.budget == flops), 0)
        error = f"{describe(outcome)}, plain {plain_forecast(runs, flops) / outcome.observed - 1:+.2%}"
        show(f"{flops:g}: forecast error", error, "within 0.5%", abs(outcome.error) <= 0.005)
    low, high = forecast.low / forecast.loss - 1, forecast.high / forecast.loss - 1
    own = "inside {:+.1%} to {:+.1%}".format(*DELPHI_INTERVAL)
    show("1e+23: interval", f"{low:+.1%} to {high:+.1%}", own, DELPHI_INTERVAL[0] < low < high < DELPHI_INTERVAL[1])


def llama3(path: Path) -> None:
    ((label, runs),) = labelled(path).items()
    law, surface = fit_scaling_laws(runs).scaling_fits[label], fit_loss_surface(runs, objective="squared")
    reproduce("alpha", law.alpha, "0.5368")
    reproduce("A", law.A, "0.2994")
    for name, published in {"E": "0.6047", "alpha": "0.3100", "beta": "0.3136"}.items():
        reproduce(f"surface by squared error: {name}", getattr(surface, name), published)


def chinchilla_epoch(path: Path) -> None:
    (runs,) = labelled(path).values()
    surface = fit_loss_surface(runs)
    values = {"objective": "0.00101827", "E": "1.8172", "alpha": "0.3473", "beta": "0.3672"}
    for name, published in values.items():
        reproduce(f"surface: {name}", getattr(surface, name), published)
    # The objective is so flat along A and B that its published digits fix only three of theirs.
    for name, value, published in (("A", surface.A, 477.8), ("B", surface.B, 2143.9)):
        show(f"surface: {name}", f"{value:.1f}", f"{published} within 0.1%", abs(value / published - 1) <= 1e-3)


def gadre(path: Path) -> None:
    five = labelled(path, paper_fit="1")["rpj"]
    surface = fit_loss_surface(five, objective="squared", equal_exponents=True)
    held_out = labelled(path, split="heldout")
    longest, largest = (max(held_out["rpj"], key=key) for key in (lambda run: run.tokens, lambda run: run.params))
    for name, run, published in (("1.4B, multiplier 640", longest, "0.71"), ("6.9B", largest, "0.73")):
        error = abs(surface.loss(run.params, run.tokens) / run.metric - 1)
        reproduce(f"rpj from five runs, % error: {name}", 100 * error, published)
    # It has no sweep, so its runs of 20 tokens a parameter stand in for the optimal ones.
    for label, runs in labelled(path).items():
        balanced = sorted((run for run in held_out[label] if run.tokens == 20 * run.params), key=lambda r: r.params)
        for run, forecast in zip(balanced, forecast_loss(runs, [run.flops for run in balanced]), strict=True):
            show(f"{label}: forecast error at {run.params / 1e9:.1f}B", describe(Outcome(forecast, run.metric, 0)))


def porian(path: Path) -> None:
    laws = fit_scaling_laws(read_runs(path))
    for label, published in PORIAN_EXPONENTS.items():
        optima = [(minimum.flops, minimum.optimal_params) for minimum in laws.minima_records if minimum.label == label]
        exponent = np.polyfit(*np.log(optima).T, 1)[0]
        show(f"{label}: exponent", f"{exponent:.3f}", f"{published} within 0.02", abs(exponent - published) <= 0.02)


def describe(outcome: Outcome) -> str:
    return f"{outcome.error:+.2%} (±{outcome.half_width:.2%}{'' if outcome.covered else ', outside'})"


def ten_times(sweeps: dict[str, Runs], targets: tuple[float, float] | None) -> None:
    errors = []
    for name, runs in sweeps.items():
        try:
            outcome, plain = ten_times_out(runs)
        except ScalingError as error:
            show(name, f"no forecast: {error}")
            continue
        errors.append((abs(outcome.error), abs(plain)))
        show(name, describe(outcome), f"plain {plain:+.2%}")
    for index, average in enumerate((np.nanmedian, np.nanmean) if errors else ()):
        ours, plain = average(errors, axis=0)
        target, met = (f"at most {targets[index]:.1%}", ours <= targets[index]) if targets else ("", None)
        show(("median", "mean")[index], f"{ours:.2%}, plain {plain:.2%}", target, met)


def coverage(name: str, outcomes: list[Outcome], judged: bool = False) -> None:
    if not outcomes:
        return
    share = statistics.fmean(outcome.covered for outcome in outcomes)
    error = statistics.median(abs(outcome.error) for outcome in outcomes)
    width = statistics.median(outcome.half_width for outcome in outcomes)
    measured = f"{share:.1%} of {len(outcomes)}; {error:.2%}; ±{width:.1%}"
    show(name, measured, *(("90% to 99%", 0.9 <= share <= 0.99) if judged else ()))


def real_coverage(sweeps: dict[str, Runs]) -> None:
    outcomes = []
    for name, runs in sweeps.items():
        coverage(name, own := list(every_cut(runs)))
        outcomes += own
    for near, far in ((1, 5), (5, 30), (30, np.inf)):
        coverage(f"all, {near} to {far} times out", [o for o in outcomes if near <= o.distance < far])
    coverage("all", outcomes)


def simulated_coverage(seeds: Iterable[int]) -> None:
    every, tokens_covered = [], []
    for kind, families in (("laws of a fitted form", FITTED_LAWS), ("laws of no fitted form", OTHER_LAWS)):
        outcomes = []
        for family in families:
            own = []
            for ladder in (simulate(family, seed) for seed in seeds):
                (forecast,) = forecast_loss(ladder.runs, ladder.target)
                own.append(Outcome(forecast, ladder.loss, ladder.target / ladder.runs[-1].flops))
                tokens_covered.append(forecast.tokens_low <= ladder.tokens <= forecast.tokens_high)
            coverage(family.__name__, own)
            outcomes += own
        coverage(f"all {kind}", outcomes, judged=True)
        every += outcomes
    coverage("all", every, judged=True)
    show("the interval for the optimal tokens", f"{statistics.fmean(tokens_covered):.1%} of {len(tokens_covered)}")


def command_seconds() -> float:
    """The median of three new processes, on a simulated ladder of 8 budgets with 10 sizes each."""
    runs = simulate(FITTED_LAWS[1], 0, shape=(8, 10)).runs
    seconds = []
    with tempfile.TemporaryDirectory() as folder:
        table = Path(folder, "runs.csv")
        rows = (f"{run.flops},{run.params},{run.tokens},{run.metric}\n" for run in runs)
        table.write_text("flops,params,tokens,loss\n" + "".join(rows))
        command = [sys.executable, "-m", "marin_scaling", "fit", table, "--predict", "1e22", "1e23", "--json"]
        for _ in range(3):
            start = time.perf_counter()
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--ladders", type=int, default=100, help="simulated ladders of each law (default 100)")
    arguments = parser.parse_args()
    if not any(arguments.folder.glob("*.csv")):
        parser.error(f"There is no CSV file in {arguments.folder}.")
    warnings.simplefilter("ignore", ScalingWarning)

    for check in (delphi, llama3, chinchilla_epoch, gadre, porian):
        if (path := arguments.folder / f"{check.__name__}.csv").exists():
            print(f"{path.name}: measured, published")
            check(path)
    headline, others = sweeps_in(arguments.folder)
    print("Ten times out: error (interval), and the error of parabolas with a power law above a floor")
    ten_times(headline, (0.005, 0.012))
    print("Ten times out, other sweeps")
    ten_times(others, None)
    print("Real runs, from every cut to every larger budget: coverage; median error; median interval")
    real_coverage(headline | others)
    if arguments.ladders:
        print("Simulated ladders: coverage; median error; median interval")
        simulated_coverage(range(arguments.ladders))
    print("Speed")
    seconds = command_seconds()
    show("marin-scaling fit, 80 runs, import included", f"{seconds:.2f} s", "under 2 s", seconds < 2)


if __name__ == "__main__":
    main()
