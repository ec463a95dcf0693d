"""Tuned rates and batches against Step Law's grid, and against simulated searches."""

import math

import numpy as np
from marin_scaling import TuningRun, fit_tuning

THIN_BATCHES = (2**16, 2**18, 2**20)


def cells(runs):
    """By rising compute."""
    found = {}
    for run in sorted(runs, key=lambda run: run.params * run.tokens):
        found.setdefault((run.params, run.tokens), []).append(run)
    return list(found.values())


def thinned(cell, first=0):
    """Every third rate, and three batches. The rates are powers of the root of two."""
    on_grid = [run for run in cell if (round(2 * math.log2(run.learning_rate)) + 24 - first) % 3 == 0]
    return [run for run in on_grid if run.batch_tokens in THIN_BATCHES]


def excess(cell, rate, batch):
    """The loss above the cell's best run, interpolated in log rate and log batch."""
    batches = sorted({run.batch_tokens for run in cell})
    rows = [sorted((r.learning_rate, r.loss) for r in cell if r.batch_tokens == size) for size in batches]
    losses = [np.interp(math.log(rate), np.log([x for x, _ in row]), [y for _, y in row]) for row in rows]
    return float(np.interp(math.log(batch), np.log(batches), losses)) / min(run.loss for run in cell) - 1


def score(fitted, tested):
    """The mean excess in the tested cells, and how many of their best runs' settings lie in the intervals."""
    law = fit_tuning(run for cell in fitted for run in cell)
    excesses, covered = [], 0
    for cell in tested:
        best = min(cell, key=lambda run: run.loss)
        tuned = law.predict(best.params, best.tokens)
        excesses.append(excess(cell, tuned.learning_rate, tuned.batch_tokens))
        covered += tuned.learning_rate_low <= best.learning_rate <= tuned.learning_rate_high
        covered += tuned.batch_tokens_low <= best.batch_tokens <= tuned.batch_tokens_high
    return float(np.mean(excesses)), covered


def best_settings(params, tokens):
    return 0.004 * (params / 1e7) ** -0.35 * (tokens / 1e9) ** 0.15, 2**17 * (tokens / 1e9) ** 0.4


def search(sizes, rates, batches, rng=None, noise=0.001):
    """A valley that is steeper above the best rate than below, and a run that diverges at ten times that rate."""
    runs = []
    for params, tokens in sizes:
        best_rate, best_batch = best_settings(params, tokens)
        for rate in rates:
            for batch in batches:
                y = math.log(batch / best_batch) if len(batches) > 1 else 0
                x = math.log(rate / best_rate) - 0.3 * y
                above = 0.008 * x**2 * math.exp(0.2 * x) + 0.004 * y**2 + (rng.normal(0, noise) if rng else 0)
                loss = (2 + 300 * params**-0.34 + 400 * tokens**-0.28) * math.exp(above)
                runs.append(TuningRun(params, tokens, rate, batch, math.nan if x > math.log(10) else loss))
    return runs
