"""Simulated IsoFLOP ladders, whose true optimal loss is known at every budget."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from marin_scaling import IsoFlopRecord

# A law takes the parameters and the tokens, each as a multiple of those that are balanced at the first budget.
Law = Callable[[np.ndarray, np.ndarray], np.ndarray]
FIRST_BUDGET = 1e18
BALANCED_PARAMS = 1e8
BALANCED_TOKENS = FIRST_BUDGET / (6 * BALANCED_PARAMS)


def additive(rng: np.random.Generator) -> Law:
    floor, alpha, beta = rng.uniform(0.3, 0.65), *rng.uniform(0.22, 0.42, 2)
    return lambda n, d: floor + (1 - floor) * (beta * n**-alpha + alpha * d**-beta) / (alpha + beta)


def coupled(rng: np.random.Generator) -> Law:
    floor, k = rng.uniform(0.2, 0.6), rng.uniform(0.3, 0.8)
    alpha, beta = rng.uniform(0.18, 0.35, 2) / k
    return lambda n, d: floor + (1 - floor) * ((beta * n**-alpha + alpha * d**-beta) / (alpha + beta)) ** k


def two_powers(rng: np.random.Generator) -> Law:
    """Each term is the sum of a fast and a slow power, so the exponents fall with scale."""
    floor, share, fast, slow = rng.uniform(0.2, 0.5), rng.uniform(0.2, 0.5), rng.uniform(0.45, 0.7), 0.2
    return lambda n, d: floor + (1 - floor) * sum(share * x**-fast + (1 - share) * x**-slow for x in (n, d)) / 2


def broken(rng: np.random.Generator) -> Law:
    """The exponents change by up to a fifth at a knee, which may lie beyond the last budget."""
    base, knee, change = additive(rng), 10 ** rng.uniform(0.3, 1.5), rng.uniform(-0.2, 0.2)
    return lambda n, d: base(*(x * (1 + (x / knee) ** 2) ** (change / 2) for x in (n, d)))


def logarithmic(rng: np.random.Generator) -> Law:
    """No power law and no floor: the loss falls as a power of the logarithm."""
    offset, power = rng.uniform(6, 12), rng.uniform(0.8, 1.5)
    return lambda n, d: sum((1 + np.log(x + 0.01) / offset) ** -power for x in (n, d)) / 2


def stepped(rng: np.random.Generator) -> Law:
    """Tiny models: almost no floor, and a ripple where depth changes in whole layers."""
    floor, alpha, phase = rng.uniform(0.0, 0.3), rng.uniform(0.2, 0.26), rng.uniform(0, 2 * math.pi)
    return lambda n, d: (
        (floor + (1 - floor) * ((n ** (-2 * alpha) + d ** (-2 * alpha)) / 2) ** 0.5)
        * (1 + 0.005 * np.sin(4 * np.log(n) + phase))
    )


FITTED_LAWS = [additive, coupled]
OTHER_LAWS = [two_powers, broken, logarithmic, stepped]


@dataclass(frozen=True)
class Ladder:
    """`loss` is a new optimal run's at `target`, with its noise; `tokens` is the true optimum there."""

    runs: list[IsoFlopRecord]
    target: float
    loss: float
    tokens: float
    law: Law
    noise: float


def simulate(family: Callable[[np.random.Generator], Law], seed: int, shape: tuple[int, int] | None = None) -> Ladder:
    """3 to 8 budgets of 4 to 8 sizes, off centre, with 0.1% to 1% noise, and a target 3 to 100 times further.

    `shape` fixes the numbers of budgets and sizes. A `stepped` ladder is a laptop's: 4 or 5 of each, 10 times out.
    """
    rng = np.random.default_rng(seed)
    law = family(rng)
    budgets, sizes = (rng.integers(4, 6), rng.integers(4, 6)) if family is stepped else rng.integers((3, 4), 9)
    budgets, sizes = shape or (budgets, sizes)
    noise = rng.uniform(0.005, 0.01) if family is stepped else 10 ** rng.uniform(-3, -2)
    growths = rng.uniform(2, 3.2) ** np.arange(budgets)
    width = rng.uniform(0.9, 1.6)

    def optimum(growth: float) -> tuple[float, float]:
        n = math.sqrt(growth) * np.geomspace(0.05, 20, 601)
        losses = law(n, growth / n)
        return n[losses.argmin()], 3.5 * losses.min()

    runs = []
    for growth in growths:
        n = optimum(growth)[0] * np.exp(np.linspace(-width, width, sizes) + rng.normal(0, 0.25))
        losses = 3.5 * law(n, growth / n) * np.exp(rng.normal(0, noise, sizes))
        for size, loss in zip(n, losses, strict=True):
            tokens, params = BALANCED_TOKENS * growth / size, BALANCED_PARAMS * size
            runs.append(IsoFlopRecord(tokens, loss, FIRST_BUDGET * growth, params, family.__name__))
    growth = growths[-1] * (10 if family is stepped else rng.choice([3, 10, 30, 100]))
    size, loss = optimum(growth)
    loss *= math.exp(rng.normal(0, noise))
    return Ladder(runs, FIRST_BUDGET * growth, loss, BALANCED_TOKENS * growth / size, law, noise)


def over_trained(family: Callable[[np.random.Generator], Law], seed: int) -> tuple[list[IsoFlopRecord], IsoFlopRecord]:
    """A ladder's runs, and a new run at its target with ten times the optimal tokens for each parameter."""
    ladder = simulate(family, seed)
    tokens = ladder.tokens * math.sqrt(10)
    params = ladder.target / (6 * tokens)
    loss = 3.5 * ladder.law(np.array(params / BALANCED_PARAMS), np.array(tokens / BALANCED_TOKENS))
    loss *= math.exp(np.random.default_rng([seed, 1]).normal(0, ladder.noise))
    return ladder.runs, IsoFlopRecord(tokens, loss, ladder.target, params, family.__name__)
