import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from marin_scaling import ScalingError, fit_loss_surface
from sweeps import LAW, laws, run, sweep

WIDE = {"budgets": (1e17, 1e18, 1e19, 1e20, 1e21), "sizes": (0.1, 0.3, 1, 3, 10)}


def parameters(surface):
    return surface.E, surface.A, surface.B, surface.alpha, surface.beta, surface.k


@settings(max_examples=12)
@given(laws(), st.sampled_from(["huber", "squared"]))
def test_the_five_parameters_come_back(law, objective):
    surface = fit_loss_surface(sweep(law=law, **WIDE), objective=objective)
    assert parameters(surface) == pytest.approx(parameters(law), rel=1e-5)
    assert surface.converged
    assert surface.warnings == ()


@settings(max_examples=8)
@given(laws(coupled=True))
@pytest.mark.full
def test_the_coupled_forms_six_come_back(law):
    surface = fit_loss_surface(sweep(law=law, **WIDE), "coupled")
    assert parameters(surface) == pytest.approx(parameters(law), rel=1e-4)


@pytest.mark.parametrize("objective", ["huber", "squared"])
def test_the_objective_is_the_stated_sum_at_a_minimum(objective):
    runs = sweep(noise=0.004, **WIDE)

    def total(surface):
        fitted, seen = np.array([(surface.loss(r.params, r.tokens), r.metric) for r in runs]).T
        size = np.abs(np.log(fitted / seen))
        huber = np.where(size <= 1e-3, size**2 / 2, 1e-3 * (size - 5e-4))
        return (huber if objective == "huber" else (fitted - seen) ** 2).sum()

    surface = fit_loss_surface(runs, objective=objective)
    assert surface.objective == pytest.approx(total(surface))
    assert surface.objective < total(LAW)
    for name in ("E", "A", "B", "alpha", "beta"):
        for factor in (0.9999, 1.0001):
            assert total(replace(surface, **{name: getattr(surface, name) * factor})) > surface.objective


def test_equal_exponents_need_only_five_runs():
    law = replace(LAW, beta=LAW.alpha)
    runs = [run(6 * n * n * ratio, n, law) for n, ratio in ((1e7, 20), (1e7, 320), (8e7, 20), (1.5e8, 20), (4e8, 20))]
    assert parameters(fit_loss_surface(runs, equal_exponents=True)) == pytest.approx(parameters(law), rel=1e-4)


@given(laws(coupled=True), st.floats(17, 25), st.floats(4, 9))
def test_the_optimal_split_spends_the_budget_and_beats_its_neighbours(law, exponent, cost):
    params, tokens = law.optimal_split(10**exponent, cost)
    assert cost * params * tokens == pytest.approx(10**exponent)
    assert all(law.loss(params * shift, tokens / shift) > law.loss(params, tokens) for shift in (0.99, 1.01))


def test_an_over_trained_run_is_predicted_past_a_diverged_one():
    runs = sweep(**WIDE)
    runs[7] = replace(runs[7], metric=math.nan)
    surface = fit_loss_surface(runs)
    assert [left.record for left in surface.left_out] == [runs[7]]
    assert surface.loss(1e9, 1e13) == pytest.approx(LAW.loss(1e9, 1e13))


def test_a_parameter_at_its_bound_is_reported():
    surface = fit_loss_surface(sweep(law=replace(LAW, E=-0.3), **WIDE))
    assert surface.E == 0
    assert "E stopped at the end" in surface.warnings[0]


@pytest.mark.parametrize(
    ("runs", "options", "message"),
    [
        ([], {}, "no runs"),
        (sweep()[:5], {}, "at least 6 usable runs"),
        (sweep(np.geomspace(1e17, 1e21, 8), [1]), {}, "lie on one line"),
        ([run(flops, 1e8) for flops in np.geomspace(1e17, 1e20, 8)], {}, "at least 3 model sizes"),
        (sweep() + sweep(label="other"), {}, "2 labels"),
        (sweep(), {"form": "cubic"}, "Unknown form"),
        (sweep(), {"objective": "mean"}, "Unknown objective"),
        (sweep(), {"delta": 0}, "delta must be"),
    ],
)
def test_what_cannot_be_fitted_is_refused(runs, options, message):
    with pytest.raises(ScalingError, match=message):
        fit_loss_surface(runs, **options)
