"""[tune]: the grid that brackets the best rates, and what the recipe then does with them."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from in_process import run

from experiments.runs import Multiples
from experiments.studies.tuning.grid import Grid


@given(st.floats(-6, 6), st.floats(-6, 6), st.floats(-2, 2))
def test_the_grid_ends_within_a_step_of_the_best_even_if_it_starts_where_runs_diverge(rate, adam_lr, batch):
    def loss(point):
        errors = (
            math.log2(point.learning_rate) - rate,
            math.log2(point.adam_lr) - adam_lr,
            math.log2(point.batch) - batch,
        )
        return math.nan if errors[0] > 3 else sum(error**2 for error in errors)

    grid = Grid(Multiples(), has_adam_lr=True, batches=(1 / 8, 8))
    while points := grid.wanted():
        grid.losses |= {point: loss(point) for point in points}
    assert loss(grid.best) <= 3 * 0.5**2 + 1e-9


@pytest.mark.full
def test_rates_that_are_far_too_low_are_raised_before_the_sweep(fresh, undisturbed):
    fresh.edit("max_batch = 8", "max_batch = 8, learning_rate = 1.4e-3, adam_lr = 4.4e-3")
    fresh.edit("[recipe]", "[tune]\n[sweep]\nexpected = { alpha = 0.7, A = 0.02 }\n[recipe]")
    tuned = run(fresh, until="tune")
    assert {row["role"] for row in tuned["rows"]} == {"tuning"}
    assert tuned["tuning"]["mixture"]["learning_rate"]["value"] > 3
    assert sum(float(row["flops"]) for row in tuned["rows"]) <= 2 * 3 * (4e8 + 1e9 + 2.5e9)

    outcome = run(fresh)
    assert outcome["target"]["observed"] < 1.05 * undisturbed.outcome["target"]["observed"]
    assert run(fresh)["new"] == []
