"""Print the figures of docs/study-methods.md: python benchmarks/studies.py FOLDER [variants] [tuning] [mixtures].

FOLDER holds marin_optimizers.csv, steplaw.csv and regmix.csv. The simulations need none of them.
"""

import os
import sys
import time
import warnings
from pathlib import Path

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import mixture_trials
import numpy as np
import tuning_trials
import variant_trials
from marin_scaling import (
    ScalingWarning,
    compare_variants,
    fit_mixture_law,
    fit_tuning,
    read_mixture_runs,
    read_runs,
    read_tuning_runs,
)

TRIALS = int(os.environ.get("TRIALS", "200"))


def variants(folder):
    rng = np.random.default_rng(0)
    print(f"Studies of equal variants with a verdict, of {TRIALS}: one seed at noise 0.5%, 1.5% and 3%; two seeds;")
    print("seeds added while close, and how often they were")
    for name, structure in variant_trials.STRUCTURES.items():
        once = [
            np.mean([variant_trials.has_verdict(rng, structure=structure, **settings) for _ in range(TRIALS)])
            for settings in ({}, {"noise": 0.015}, {"noise": 0.03}, {"seeds": 2})
        ]
        print(f"  {name}:", *(f"{share:.1%}" for share in (*once, *growing(rng, TRIALS, structure=structure))))
    print(f"Of {TRIALS // 2} with eight equal variants: one seed; seeds added while close, and how often they were")
    for name in ("independent", "half shared by a label"):
        settings = {"structure": variant_trials.STRUCTURES[name], "variants": 8}
        once = np.mean([variant_trials.has_verdict(rng, **settings) for _ in range(TRIALS // 2)])
        print(f"  {name}:", *(f"{share:.1%}" for share in (once, *growing(rng, TRIALS // 2, **settings))))
    print(f"Judged better, of {TRIALS // 4}, for multipliers of 1.1, 1.3 and 2: one seed, three, and added while close")
    for noise in (0.005, 0.015):
        for truth in (1.1, 1.3, 2):
            settings = {"multiplier": truth, "noise": noise}
            fixed = [variant_trials.comparisons(TRIALS // 4, rng, seeds=seeds, **settings) for seeds in (1, 3)]
            grown = [variant_trials.add_seeds(rng, **settings)[-1][0] for _ in range(TRIALS // 4)]
            shares = (np.mean([found.verdict == "better" for found in each]) for each in (*fixed, grown))
            print(f"  noise {noise:.1%}, multiplier {truth}:", *(f"{share:.0%}" for share in shares))
    if (path := folder / "marin_optimizers.csv").exists():
        runs = read_runs(path)
        for comparison in compare_variants(runs, runs[0].label).values():
            print(comparison.summary, *(f"{point.multiplier:.2f}" for point in comparison.budgets))


def growing(rng, count, **settings):
    """The share of studies with a verdict at any look, and the share that added seeds."""
    studies = [variant_trials.add_seeds(rng, **settings) for _ in range(count)]
    decided = [any(found.verdict != "undecided" for look in looks for found in look) for looks in studies]
    return np.mean(decided), np.mean([len(looks) > 1 for looks in studies])


def tuning(folder):
    rng, covered = np.random.default_rng(0), []
    sizes = [(params, ratio * params) for params in (1e7, 3e7, 1e8) for ratio in (20, 80)]
    for _ in range(TRIALS // 2):
        rates, batches = (least * 2 ** (rng.random() + np.arange(5)) for least in (5e-4, 2**14))
        tuned = fit_tuning(tuning_trials.search(sizes, rates, batches, rng)).predict(1e9, 2e10)
        rate, batch = tuning_trials.best_settings(1e9, 2e10)
        covered.append(tuned.learning_rate_low <= rate <= tuned.learning_rate_high)
        covered.append(tuned.batch_tokens_low <= batch <= tuned.batch_tokens_high)
    print(f"Simulated searches, ten times out in size: {np.mean(covered):.0%} of the intervals hold the truth")
    if (path := folder / "steplaw.csv").exists():
        for name, (excess, inside) in steplaw(path).items():
            print(f"Step Law, {name}: {excess:.3%} above the best run, {inside} of 12 best settings in their intervals")


def steplaw(path):
    (runs,) = read_tuning_runs(path).values()
    cells = tuning_trials.cells(runs)
    small, tested = cells[:7], cells[-6:]
    grids = {"full grid": small}
    grids |= {f"thin grid {first}": [tuning_trials.thinned(cell, first) for cell in small] for first in range(3)}
    return {name: tuning_trials.score(grid, tested) for name, grid in grids.items()}


def mixtures(folder):
    rng = np.random.default_rng(0)
    print(f"Searches of 18 runs over 4 sources, in {TRIALS // 20} trials")
    for shape in mixture_trials.SHAPES:
        corpora = [mixture_trials.Corpus(rng, shape=shape) for _ in range(TRIALS // 20)]
        found = [(corpus, mixture_trials.search(corpus)) for corpus in corpora]
        share = np.mean([corpus.gain(p.weights) / corpus.best_gain() for corpus, p in found])
        covered = np.mean([p.gain_low <= corpus.gain(p.weights) <= p.gain_high for corpus, p in found])
        junk = max(p.weights[corpus.names[-1]] for corpus, p in found)
        print(f"  {shape}: {share:.1%} of the best gain, {covered:.0%} covered, junk at most {junk:.1%}")
    if (path := folder / "regmix.csv").exists():
        for count in (64, 32):
            start, scores = time.process_time(), regmix(path, count, draws=range(5))
            seconds = (time.process_time() - start) / 5
            print(
                f"RegMix from {count} runs, at 1M, 60M and 1B:", *(100 * scores).round(2), f"({seconds:.1f} s a draw)"
            )


def regmix(path, count, draws):
    """Without Pile-CC's loss, which its own weight nearly decides."""
    splits = ("train_1m", "test_1m", "test_60m", "test_1b")
    train, *tests = (read_mixture_runs(path, where={"split": split}) for split in splits)
    laws = [fit_mixture_law(mixture_trials.drawn(train, count, seed, ["loss_pile_cc"])) for seed in draws]
    return np.mean([[mixture_trials.rank_scores(law, test) for test in tests] for law in laws], axis=0)


if __name__ == "__main__":
    warnings.simplefilter("ignore", ScalingWarning)
    folder, *names = sys.argv[1:]
    for study in (variants, tuning, mixtures):
        if study.__name__ in names or not names:
            study(Path(folder))
