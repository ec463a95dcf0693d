import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from marin_scaling import ScalingError, TuningPrior, TuningRun, fit_tuning
from marin_scaling._tuning.grid import grid_edges
from tuning_trials import best_settings, search

SIZES = [(params, ratio * params) for params in (1e7, 3e7, 1e8) for ratio in (20, 80)]
RATES, BATCHES = 5e-4 * 2.0 ** np.arange(8), 2.0 ** np.arange(14, 21)
ONE_SIZE = [(1e7, 1e9)]


def test_the_laws_hold_ten_times_out_past_diverged_runs():
    law = fit_tuning(search(SIZES, RATES, BATCHES, np.random.default_rng(0)))
    tuned, (rate, batch) = law.predict(1e9, 2e10), best_settings(1e9, 2e10)
    assert (tuned.learning_rate, tuned.batch_tokens) == pytest.approx((rate, batch), rel=0.25)
    assert tuned.learning_rate_low < rate < tuned.learning_rate_high < 3 * rate
    assert tuned.batch_tokens_low < batch < tuned.batch_tokens_high < 3 * batch
    assert list(law.exponents.values()) == pytest.approx([-0.35, 0.15, 0, 0.4], abs=0.1)
    assert (law.edges, len(law.warnings), "count as diverged" in law.warnings[0]) == ((), 1, True)


def test_a_diverged_run_counts_alike_with_a_loss_and_without():
    runs = search(SIZES, RATES, BATCHES)
    finite = [replace(run, loss=10.9) if math.isnan(run.loss) else run for run in runs]
    assert fit_tuning(finite).predict(1e9, 2e10) == fit_tuning(runs).predict(1e9, 2e10)


@given(st.floats(-8, 8))
def test_following_the_edges_brackets_the_best_rate(octaves):
    rates = [0.004 * 2 ** (octaves + step) for step in (-1, 0, 1)]
    for _ in range(10):
        rates += [edge.next_value for edge in grid_edges(search(ONE_SIZE, rates, [2**17]))]
    law = fit_tuning(search(ONE_SIZE, rates, [2**17]))
    assert (law.edges, law.predict(1e7, 1e9).learning_rate) == ((), pytest.approx(0.004, rel=0.3))


@pytest.mark.parametrize(
    ("batches", "direction", "value"), [(BATCHES[:3], "higher", 2**17), (BATCHES[4:], "lower", 2**17)]
)
def test_a_batch_at_the_edge_is_said(batches, direction, value):
    law = fit_tuning(search(ONE_SIZE, RATES, batches))
    assert [(edge.setting, edge.direction, edge.next_value) for edge in law.edges] == [
        ("batch_tokens", direction, value)
    ]
    assert "at the grid's edge" in law.warnings[0]


def test_one_size_follows_the_prior_and_says_so():
    runs = search(ONE_SIZE, RATES[:6], BATCHES)
    law = fit_tuning(runs)
    here, larger = law.predict(1e7, 1e9), law.predict(1e9, 1e9)
    assert larger.learning_rate == pytest.approx(here.learning_rate / 10)
    assert larger.learning_rate_high / larger.learning_rate > 3 * here.learning_rate_high / here.learning_rate
    assert "one size and one length" in law.warnings[-1]
    assert fit_tuning(runs, TuningPrior(rate_params=0)).predict(1e9, 1e9).learning_rate == here.learning_rate


def test_a_setting_that_was_not_varied_has_no_interval():
    tuned = fit_tuning(search(SIZES, RATES, [2**17])).predict(1e9, 2e10)
    assert (tuned.batch_tokens, tuned.batch_tokens_low) == (pytest.approx(2**17), None)


@settings(max_examples=5)
@given(st.permutations(search(SIZES[:3], RATES[1:5], BATCHES[1:4])))
def test_the_order_of_runs_does_not_matter(runs):
    assert fit_tuning(runs) == fit_tuning(search(SIZES[:3], RATES[1:5], BATCHES[1:4]))


@pytest.mark.parametrize(
    ("runs", "message"),
    [
        ([], "nothing is tuned"),
        (search(SIZES, [0.002], [2**17]), "nothing is tuned"),
        (search(ONE_SIZE, [0.1, 0.2], [2**17]), "Every run of the grid diverged.*lower one, such as 0.05"),
        ([TuningRun(1e7, 1e9, 0.1, None, 3), TuningRun(1e7, 1e9, 0.2, 64, 3)], "others have none"),
    ],
)
def test_what_cannot_be_tuned_is_refused(runs, message):
    with pytest.raises(ScalingError, match=message):
        fit_tuning(runs)
