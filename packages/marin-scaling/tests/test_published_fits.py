"""Published fits as plain numbers, so that they are tested without their tables."""

import math

import pytest
from marin_scaling import (
    CompletedAdamH,
    IsoFlopRecord,
    LossSurface,
    fit_loss_surface,
    fit_scaling_laws,
    forecast_loss,
    predict_optimal_config,
)
from sweeps import run, sweep

# The vertex of each budget's parabola: FLOPs, tokens and loss.
DELPHI = [
    (3e18, 1.47942e9, 3.58619),
    (9e18, 2.89820e9, 3.38575),
    (1.8e19, 4.20242e9, 3.27051),
    (3e19, 5.69724e9, 3.19491),
    (9e19, 1.02461e10, 3.04102),
    (1.8e20, 1.54029e10, 2.94636),
    (3e20, 2.08758e10, 2.88291),
]
LLAMA_3 = [
    (6e18, 4.40835e9, 0.90026),
    (1e19, 5.13508e9, 0.87805),
    (3e19, 7.55820e9, 0.83571),
    (6e19, 1.15330e10, 0.81263),
    (1e20, 1.53211e10, 0.79682),
    (3e20, 2.53085e10, 0.76408),
    (6e20, 4.09652e10, 0.74813),
    (1e21, 5.46011e10, 0.73604),
    (3e21, 9.81653e10, 0.71174),
    (1e22, 2.38237e11, 0.69312),
]
# arXiv 2404.10102's refit of Chinchilla, the additive surface of arXiv 2407.21783, and RedPajama's of arXiv 2403.08540.
CHINCHILLA = LossSurface(E=1.8172, A=477.8, B=2143.9, alpha=0.3473, beta=0.3672)
LLAMA_3_SURFACE = LossSurface(E=0.6047, A=59.14, B=155.1, alpha=0.3100, beta=0.3136)
OVER_TRAINING = LossSurface(E=1.837, A=166.2, B=287.2, alpha=0.2729, beta=0.2729)


def around(optima):
    """Off-centre runs on a parabola through each optimum, none of them at it."""
    return [
        IsoFlopRecord(tokens * k, loss * (1 + 0.01 * math.log(k) ** 2), flops, flops / (6 * tokens * k), "runs")
        for flops, tokens, loss in optima
        for k in (0.4, 0.75, 1.4, 2.2, 3)
    ]


@pytest.mark.parametrize(("optima", "published"), [(DELPHI, "0.5684 0.04758"), (LLAMA_3, "0.5368 0.2994")])
def test_the_optima_give_the_published_law(optima, published):
    law = fit_scaling_laws(around(optima)).scaling_fits["runs"]
    assert f"{law.alpha:.4f} {law.A:.4g}" == published


@pytest.mark.parametrize(("flops", "width", "loss"), [(1e21, 2560, 2.7594), (1e22, 3840, 2.5321), (1e23, 5376, 2.3546)])
def test_delphis_optima_choose_its_models_and_forecast_their_losses(flops, width, loss):
    laws = fit_scaling_laws(around(DELPHI)).scaling_fits
    assert predict_optimal_config(laws, flops, "runs", CompletedAdamH()).model_config.hidden_dim == width
    (forecast,) = forecast_loss(around(DELPHI), flops)
    assert forecast.loss == pytest.approx(loss, rel=0.01)


def test_chinchillas_surface_advises_chinchilla():
    assert CHINCHILLA.optimal_split(5.76e23) == pytest.approx((7e10, 1.4e12), rel=0.08)


@pytest.mark.parametrize(("law", "objective"), [(CHINCHILLA, "huber"), (LLAMA_3_SURFACE, "squared")])
def test_a_published_surface_comes_back_from_its_own_runs(law, objective):
    fitted = fit_loss_surface(sweep((6e18, 6e19, 6e20, 6e21), law=law), objective=objective)
    assert (fitted.E, fitted.alpha, fitted.beta) == pytest.approx((law.E, law.alpha, law.beta), abs=1e-4)


def test_five_small_runs_give_the_over_training_law():
    sizes = [(11e6, 20), (79e6, 20), (154e6, 20), (411e6, 20), (11e6, 320)]
    five = [run(6 * ratio * params**2, params, OVER_TRAINING) for params, ratio in sizes]
    fitted = fit_loss_surface(five, objective="squared", equal_exponents=True)
    assert fitted.loss(1.4e9, 9e11) == pytest.approx(OVER_TRAINING.loss(1.4e9, 9e11), rel=1e-4)
