import contextlib
import itertools
import math
import statistics
from dataclasses import astuple, replace
from types import SimpleNamespace

import ladders
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from marin_scaling import (
    IsoFlopRecord,
    ScalingError,
    ScalingWarning,
    best_candidate,
    compare_labels,
    fit_loss_surface,
    fit_scaling_laws,
    forecast_loss,
)
from marin_scaling._display.analysis import Question, analyse
from sweeps import BUDGETS, LAW, SIZES, laws, lowest, run, sweep

few = settings(max_examples=6)


def width(forecast):
    return math.log(forecast.high / forecast.low)


@few
@given(laws() | laws(coupled=True))
@pytest.mark.full
def test_an_exact_law_is_forecast_and_intervals_widen_with_distance(law):
    forecasts = forecast_loss(sweep(law=law), [1e20, 1e21, 1e22, 1e23])
    assert forecasts[1].loss == pytest.approx(lowest(1e21, law), rel=0.006)
    for forecast in forecasts:
        assert forecast.low < lowest(forecast.flops, law) < forecast.high
        assert forecast.tokens_low < law.optimal_split(forecast.flops)[1] < forecast.tokens_high
        assert 6 * forecast.params * forecast.tokens == pytest.approx(forecast.flops)
    for near, far in itertools.pairwise(forecasts):
        assert far.loss < near.loss
        assert width(far) > 1.2 * width(near)
        assert far.tokens_high / far.tokens_low > near.tokens_high / near.tokens_low


@few
@given(laws())
@pytest.mark.full
def test_the_interval_allows_for_a_bend_that_no_run_shows(law):
    (forecast,) = forecast_loss(sweep(law=law), 1e22)
    fall = (lowest(1e22, law) - law.E) / (lowest(1e20, law) - law.E)
    for change in (0.92, 1.08):
        assert forecast.low < law.E + (lowest(1e20, law) - law.E) * fall**change < forecast.high


@few
@given(st.floats(0.01, 100), st.floats(1e-6, 1e3), st.permutations(sweep(noise=0.003)))
@pytest.mark.full
def test_neither_units_nor_row_order_matter(loss_unit, flops_unit, runs):
    (plain,) = forecast_loss(sweep(noise=0.003), 1e21)
    scaled = [replace(r, metric=r.metric * loss_unit, flops=r.flops * flops_unit) for r in runs]
    (forecast,) = forecast_loss(scaled, 1e21 * flops_unit)
    assert (forecast.low, forecast.high) == pytest.approx((plain.low * loss_unit, plain.high * loss_unit), rel=1e-4)
    assert (forecast.params, forecast.tokens) == pytest.approx((plain.params, plain.tokens), rel=1e-4)


@few
@given(st.integers(0, 100))
@pytest.mark.full
def test_the_interval_holds_one_runs_noise_even_inside_the_sweep(seed):
    (forecast,) = forecast_loss(sweep(sizes=np.geomspace(0.1, 10, 16), noise=0.005, seed=seed), 1e19)
    assert 0.8 < width(forecast) / (2 * 1.96 * 0.005) < 1.6


def test_a_bend_shows_in_the_backtest_and_widens_the_interval():
    budgets = np.geomspace(1e17, 1e20, 7)
    kinked = [replace(r, metric=r.metric * min(1, r.flops / budgets[4]) ** -0.04) for r in sweep(budgets)]
    smooth, bent = (analyse(runs, Question([1e21]))[0] for runs in (sweep(budgets), kinked))
    assert smooth.forecaster.backtest_error() < 0.005 < bent.forecaster.backtest_error()
    assert width(bent.forecasts[0]) > 1.5 * width(smooth.forecasts[0])


def test_a_grid_whose_runs_share_their_compute_is_still_a_grid():
    runs = [run(6 * n * d, n) for n in (5e7, 1e8, 2e8, 4e8) for d in (2e9, 4e9, 8e9, 16e9, 32e9) if n * d < 4e18]
    assert analyse(runs, Question())[0].sweep.design == "grid"


def test_a_grid_that_is_no_sweep_works_through_the_surface():
    runs = [run(6 * n * n * ratio, n) for n in (1.1e7, 4.3e7, 1.5e8, 4.1e8) for ratio in (5, 19, 83, 310)]
    (forecast,) = forecast_loss(runs, 1e22)
    assert forecast.loss == pytest.approx(lowest(1e22), rel=0.003)
    assert (forecast.params, forecast.tokens) == pytest.approx(LAW.optimal_split(1e22), rel=0.05)
    assert "comes from the loss surface" in forecast.warnings[0]


@few
@given(st.integers(0, 100), st.sampled_from([30, 100, 400]))
@pytest.mark.full
def test_runs_that_share_their_compute_by_chance_make_no_sweep(seed, count):
    rng = np.random.default_rng(seed)
    runs = [run(c, (c / 120) ** 0.5 * rng.lognormal()) for c in 10 ** rng.uniform(17, 21, count)]
    assert fit_scaling_laws(runs).budgets["runs"] == ()
    assert forecast_loss(runs, 1e22)[0].tokens == pytest.approx(LAW.optimal_split(1e22)[1], rel=0.02)


def test_one_run_a_budget_is_continued_with_a_warning():
    (forecast,) = forecast_loss(sweep(sizes=[1]), 1e21)
    assert forecast.loss == pytest.approx(lowest(1e21), rel=0.005)
    assert "No run shows the best size" in forecast.warnings[0]


def test_biased_parabolas_are_set_against_the_surface():
    law = replace(LAW, A=1e8**0.5, B=2e9**0.2, alpha=0.5, beta=0.2)
    (analysis,) = analyse(sweep(law=law, sizes=np.geomspace(1 / 16, 16, 8)), Question())
    assert analysis.forecaster.surface_law.alpha == pytest.approx(0.5 / 0.7, abs=0.01)
    assert any("surface disagrees with the parabolas" in note for note in analysis.warnings)


def test_parameters_follow_the_tables_own_count_of_flops():
    (forecast,) = forecast_loss([replace(r, params=r.params / 1.5) for r in sweep()], 1e21)
    assert 9 * forecast.params * forecast.tokens == pytest.approx(1e21)


def test_forecasts_say_when_nothing_checks_them():
    assert "too few budgets for a backtest" in forecast_loss(sweep(BUDGETS[:2]), 1e19)[0].warnings[-1]
    assert "never been checked" in forecast_loss(sweep(), 1e25)[0].warnings[-1]


@pytest.mark.parametrize(
    ("runs", "flops", "message"),
    [
        (sweep(BUDGETS[:1]), 1e21, "2 or more budgets"),
        ([replace(r, metric=math.nan) for r in sweep()], 1e21, "2 or more budgets"),
        ([replace(r, metric=3.0) for r in sweep()], 1e21, "better when lower"),
        ([replace(r, metric=1 / r.metric) for r in sweep()], 1e21, "better when lower"),
        (sweep(BUDGETS[:2]), 21, "too far from the runs"),
        (sweep(BUDGETS[:2]), math.nan, "finite number"),
    ],
)
def test_what_cannot_be_forecast_is_refused(runs, flops, message):
    with pytest.raises(ScalingError, match=message):
        forecast_loss(runs, flops)


@st.composite
def wild_runs(draw):
    size = st.sampled_from([1e3, 1e6, 1e7, 3e7, 1e8, 1e9, 1e12]) | st.floats(1e-3, 1e30)
    loss = st.floats(2, 4) | st.floats(2.9, 3) | st.floats()
    params, tokens = draw(size), draw(size)
    flops = draw(st.just(6 * params * tokens) | st.sampled_from([1e17, 1e18, 1e19]) | st.floats())
    return IsoFlopRecord(tokens, draw(loss), flops, params, "runs", draw(st.sampled_from([None] * 6 + [1e18, 1e19])))


@settings(max_examples=20)
@given(st.integers(0, 15), st.lists(wild_runs(), min_size=1, max_size=14))
@pytest.mark.full
def test_any_table_gives_finite_numbers_or_a_reason(sane, wild):
    runs = sweep()[:sane] + wild
    assert "runs" in fit_scaling_laws(runs).warnings
    with contextlib.suppress(ScalingError):
        assert math.isfinite(fit_loss_surface(runs).loss(1e9, 1e10))
    with contextlib.suppress(ScalingError):
        (forecast,) = forecast_loss(runs, 1e21)
        assert np.isfinite(astuple(forecast)[:8]).all()
        assert forecast.low <= forecast.loss <= forecast.high


@pytest.mark.full
@pytest.mark.parametrize("families", [ladders.FITTED_LAWS, ladders.OTHER_LAWS], ids=["fitted", "other"])
def test_intervals_cover_simulated_ladders_without_being_vague(families):
    errors = []
    for family, seed in itertools.product(families, range(5000, 5000 + 60 // len(families))):
        ladder = ladders.simulate(family, seed)
        (forecast,) = forecast_loss(ladder.runs, ladder.target)
        errors.append(abs(math.log(ladder.loss / forecast.loss)) / (width(forecast) / 2))
    assert statistics.fmean(error <= 1 for error in errors) >= 0.9
    assert statistics.median(errors) > 0.15


def test_a_label_that_needs_twice_the_compute_is_found_to():
    slow = [replace(r, label="slow", flops=2 * r.flops, tokens=2 * r.tokens) for r in sweep()]
    near, far = compare_labels(sweep() + slow, [1e19, 1e25])
    assert (near.better, near.worse, near.significant, far.significant) == ("runs", "slow", True, False)
    assert near.compute_multiple == pytest.approx(2, rel=0.02)


def test_a_label_without_a_forecast_is_named():
    short = sweep(BUDGETS[:1], label="short")
    with pytest.raises(ScalingError, match="'short' cannot be compared"):
        compare_labels(sweep(BUDGETS[:2]) + short)
    hopeless = sweep(BUDGETS[:3], law=replace(LAW, E=20), label="hopeless")
    with pytest.warns(ScalingWarning, match="'short' cannot be compared"):
        rows = compare_labels(sweep(BUDGETS[:3]) + hopeless + short)
    assert [(row.flops, row.compute_multiple) for row in rows] == [(flops, None) for flops in BUDGETS[:3]]


@pytest.mark.parametrize("sizes", [[SIZES] * 5, [SIZES, SIZES, (1.05,), (0.9,), (1.05,)]], ids=["grid", "climb"])
def test_the_best_candidate_may_have_fewer_tokens_than_the_optimum(sizes):
    runs = [each for flops, own in zip(BUDGETS, sizes, strict=True) for each in sweep([flops], own)]
    params, tokens = LAW.optimal_split(1e21)
    candidates = [SimpleNamespace(tokens=tokens * share, flops=1e21) for share in (0.4, 0.93, 2.4)]
    best = min(candidates, key=lambda each: LAW.loss(params * tokens / each.tokens, each.tokens))
    assert best_candidate(runs, candidates) is best is candidates[1]


def test_among_coarse_widths_the_best_candidate_is_the_one_with_the_best_forecast():
    costs = {1142: 4116, 5324: 21072, 62644: 310752}
    losses = {
        4e8: (4.5059, 4.0938, 5.2944),
        7e8: (4.5224, 3.9927, 4.9221),
        1e9: (4.5012, 3.9003, 4.8215),
        2.5e9: (4.4638, 3.7491, 4.4390),
    }
    runs = [
        IsoFlopRecord(flops / cost, loss, flops, params, "runs", flops)
        for flops, row in losses.items()
        for (params, cost), loss in zip(costs.items(), row, strict=True)
    ]
    candidates = [SimpleNamespace(tokens=5e9 / cost, flops=5e9) for cost in costs.values()]
    assert best_candidate(runs, candidates) is candidates[1]
