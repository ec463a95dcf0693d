"""A target that is to be served, and the price of a plan."""

import re

import pytest
from click.testing import CliRunner
from in_process import run

from experiments.cli import main


def plan(ladder):
    return CliRunner().invoke(main, ["plan", str(ladder.file)])


def test_a_price_gives_hours_and_cost(fresh):
    fresh.edit("[recipe]", "[hardware]\nflops_per_second = 1e5\nprice_per_hour = 2.5\n[recipe]")
    flops, hours, cost = re.search(
        r"to train, (\S+) FLOPs.*about (\S+) core-hours, which cost (\S+)", plan(fresh).stdout, re.S
    ).groups()
    assert float(hours) == pytest.approx(float(flops) / 1e5 / 3600, rel=0.01)
    assert float(cost) == pytest.approx(2.5 * float(hours), rel=0.01)


def test_a_model_to_serve_needs_a_budget_and_a_sweep(fresh):
    fresh.edit("[5e9]", "[{ width = 8, tokens = 1e4, serve_tokens = 1e7 }]")
    assert "goes with `flops`" in plan(fresh).output
    fresh.edit("width = 8, tokens = 1e4", "flops = 5e9")
    fresh.edit("budgets = [4e8, 1e9, 2.5e9]\n", "")
    assert "needs a sweep" in plan(fresh).output


@pytest.mark.full
def test_a_model_to_serve_is_no_larger_and_is_forecast_to_match_the_optimal_one(finished):
    finished.edit("[5e9]", "[5e9, { flops = 5e9, serve_tokens = 1e8 }]")
    outcome = run(finished, until="forecast")
    (ladder,) = outcome["mixtures"].values()
    optimal, served = sorted(ladder["targets"], key=lambda target: bool(target["serving"]))
    assert served["params"] <= optimal["params"]
    assert served["tokens"] == pytest.approx(served["serving"]["tokens"], rel=0.05)
    assert served["low"] < optimal["forecast"] < served["high"]
    assert served["serving"]["saving_low"] <= served["serving"]["saving"] <= served["serving"]["saving_high"]
    assert run(finished, until="forecast")["new"] == []
