"""Runs from a known law."""

import math

import numpy as np
from hypothesis import strategies as st
from marin_scaling import IsoFlopRecord, LossSurface

LAW = LossSurface(E=1.7, A=400, B=410, alpha=0.34, beta=0.28)
BUDGETS = (1e18, 3e18, 1e19, 3e19, 1e20)
SIZES = (0.3, 0.55, 1.05, 1.8, 3.3)


def run(flops, params, law=LAW, label="runs", **fields):
    tokens = flops / (6 * params)
    return IsoFlopRecord(tokens, law.loss(params, tokens), flops, params, label, **fields)


def sweep(budgets=BUDGETS, sizes=SIZES, law=LAW, label="runs", noise=0.0, seed=0):
    """`sizes` are multiples of each budget's optimal size."""
    exact = [run(flops, size * law.optimal_split(flops)[0], law) for flops in budgets for size in sizes]
    return _noisy(exact, label, noise, seed)


def grid(sizes=(5e7, 1.1e8, 2.5e8, 6e8), lengths=(10, 20, 50, 100), law=LAW, noise=0.0):
    """`lengths` are tokens for each parameter."""
    return _noisy([run(6 * length * size**2, size, law) for size in sizes for length in lengths], "runs", noise, 0)


def _noisy(runs, label, noise, seed):
    rng = np.random.default_rng(seed)
    return [IsoFlopRecord(r.tokens, r.metric * math.exp(rng.normal(0, noise)), r.flops, r.params, label) for r in runs]


def lowest(flops, law=LAW):
    return law.loss(*law.optimal_split(flops))


@st.composite
def laws(draw, coupled=False):
    """At 1e8 parameters and 2e9 tokens, each term is of order one."""
    k = draw(st.floats(0.5, 0.9)) if coupled else 1.0
    alpha, beta = draw(st.floats(0.2, 0.45)) / k, draw(st.floats(0.2, 0.45)) / k
    a, b = draw(st.floats(0.5, 1.5)), draw(st.floats(0.5, 1.5))
    return LossSurface(E=draw(st.floats(0.8, 2.2)), A=a * 1e8**alpha, B=b * 2e9**beta, alpha=alpha, beta=beta, k=k)


def table(runs, separator=",", number=repr):
    rows = [[r.label, *map(number, (r.flops, r.params, r.tokens, r.metric))] for r in runs]
    return "".join(separator.join(row) + "\n" for row in [["label", "flops", "params", "tokens", "loss"], *rows])
