"""Mixture laws against RegMix's runs, and against simulated corpora whose best mixture is known."""

import math

import numpy as np
from marin_scaling import MixtureLimits, MixtureRun, design_mixtures, fit_mixture_law, next_mixtures
from scipy.stats import spearmanr

SHAPES = ("transfer", "exponential", "repeats")


def rank_scores(law, runs):
    """Spearman's correlation, averaged over the law's losses."""
    predicted = [law.predict(run.weights) for run in runs]
    return np.mean(
        [spearmanr([p[name] for p in predicted], [run.losses[name] for run in runs])[0] for name in predicted[0]]
    )


def drawn(runs, count, seed, leave_out=()):
    chosen = [runs[index] for index in np.random.default_rng(seed).choice(len(runs), count, replace=False)]
    return [MixtureRun(r.weights, {n: loss for n, loss in r.losses.items() if n not in leave_out}) for r in chosen]


class Corpus:
    """Sources s0, s1, ... with a loss each. The last is junk: it has no loss, helps none, and is given most weight.

    Under "transfer" a loss falls with its own source and a little with the others. "exponential" is the law of
    arXiv 2403.16952. "repeats" is "transfer" with a first source so small that too much of it harms every loss.
    """

    def __init__(self, rng, sources=4, shape="transfer", noise=0.003):
        self.rng, self.shape, self.noise = rng, shape, noise
        self.names = [f"s{index}" for index in range(sources)]
        self.helps = np.eye(sources - 1, sources) + rng.uniform(0, 0.25, (sources - 1, sources))
        self.helps[:, -1] = 0
        self.scales = rng.uniform(0.5, 1.5, sources - 1)
        self.limits = MixtureLimits(dict(zip(self.names, [*rng.uniform(0.3, 1, sources - 1), 1.2], strict=True)))

    def losses(self, weights):
        mixture = np.array([weights[name] for name in self.names]) / sum(weights.values())
        if self.shape == "exponential":
            return 2 + self.scales * np.exp(-3 * self.helps @ mixture)
        harm = 2 * max(mixture[0] - 0.2, 0) ** 2 if self.shape == "repeats" else 0
        return 1.5 + self.scales * (self.helps @ mixture + 0.01) ** -0.25 + harm

    def run(self, weights):
        """Half of the noise's variance is shared by a run's losses."""
        noise = (self.rng.normal() + self.rng.normal(size=len(self.scales))) * self.noise / math.sqrt(2)
        return MixtureRun(dict(weights), dict(zip(self.names, self.losses(weights) * np.exp(noise), strict=False)))

    def gain(self, weights):
        return 1 - self.losses(weights).mean() / self.losses(self.limits.given).mean()

    def best_gain(self):
        from scipy.optimize import minimize

        def cost(roots):
            return -self.gain(dict(zip(self.names, roots**2, strict=True)))

        return -minimize(cost, np.ones(len(self.names))).fun


def search(corpus, designed=10, rounds=2, size=4):
    runs = [corpus.run(weights) for weights in design_mixtures(corpus.limits, designed)]
    for _ in range(rounds):
        runs += map(corpus.run, next_mixtures(runs, corpus.limits, size))
    return fit_mixture_law(runs).propose(corpus.limits)
