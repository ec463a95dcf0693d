import json
import math
from dataclasses import replace

import climbs
import ladders
import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st
from marin_scaling import ScalingError, ScalingWarning, can_climb, forecast_law, forecast_loss, next_runs
from marin_scaling._cli import main
from sweeps import BUDGETS, LAW, lowest, sweep, table

TARGET = 1e21
GRID = sweep(sizes=np.geomspace(0.2, 6, 7), noise=0.002)
OPTIONS = [replace(run, metric=math.nan) for run in GRID]


@pytest.fixture(scope="module")
def climbed():
    return climbs.climb(GRID, TARGET)


def test_a_climb_finds_the_optimum_and_its_loss_for_a_fraction_of_the_grid(climbed):
    (forecast,) = forecast_loss(climbed, TARGET)
    assert climbs.share(climbed, GRID) < 0.16
    assert {run.flops for run in climbed} == set(BUDGETS)
    assert forecast.low < lowest(TARGET) < forecast.high < 1.1 * forecast.low
    assert forecast_law(climbed).optimal_tokens(TARGET) == pytest.approx(LAW.optimal_split(TARGET)[1], rel=0.35)


@settings(max_examples=5)
@given(st.permutations(range(len(GRID))), st.integers(0, 9))
def test_the_choice_depends_on_neither_order_nor_the_options_losses(climbed, order, count):
    def settings_of(runs):
        return [(run.params, run.tokens) for run in runs]

    finished = climbed[:count]
    chosen = next_runs(finished, OPTIONS, TARGET)
    shuffled = [GRID[index] for index in order]
    assert settings_of(next_runs([run for run in shuffled if run in finished], shuffled, TARGET)) == settings_of(chosen)
    assert not set(settings_of(chosen)) & set(settings_of(finished))


@pytest.mark.full
def test_it_stops_at_the_compute_allowed_or_the_interval_asked(climbed):
    assert 1e19 < sum(run.flops for run in climbs.climb(GRID, TARGET, max_flops=3e19)) <= 3e19
    (reached,) = forecast_loss(climbed, TARGET)
    half_width = reached.high / reached.loss - 1
    assert next_runs(climbed, OPTIONS, TARGET, interval=1.01 * half_width) == []
    assert next_runs(climbed, OPTIONS, TARGET, interval=0.5 * half_width)


def test_a_round_keeps_the_workers_busy(climbed):
    assert len(next_runs(climbed[:4], OPTIONS, TARGET, min_runs=4)) >= 4


def test_a_grid_that_misses_the_optimum_is_followed_downhill():
    lopsided = sweep(sizes=np.geomspace(0.01, 1.8, 10))
    first = [run for run in climbs.climb(lopsided, TARGET, max_flops=2e19) if run.flops == BUDGETS[0]]
    assert max(run.params for run in first) > min(first, key=lambda run: run.metric).params


def test_diverged_and_rounded_runs_are_not_asked_for_again():
    opening = next_runs([], OPTIONS, TARGET)
    finished = [replace(run, tokens=1.01 * run.tokens, flops=1.01 * run.flops) for run in opening]
    assert not set(next_runs(finished, OPTIONS, TARGET)) & set(opening)


def test_too_few_budgets_give_the_whole_grid():
    few = [run for run in OPTIONS if run.flops <= BUDGETS[2]]
    assert (can_climb(few), can_climb(OPTIONS)) == (False, True)
    with pytest.warns(ScalingWarning, match="whole grid"):
        assert set(next_runs([], few, TARGET)) == set(few)


@pytest.mark.parametrize(
    ("options", "limits", "message"),
    [
        (OPTIONS, {"max_flops": 1e18}, "only 1e\\+18 are allowed"),
        (OPTIONS, {"interval": 0}, "above zero"),
        ([*OPTIONS, replace(OPTIONS[0], label="other")], {}, "several labels"),
        ([*OPTIONS, replace(OPTIONS[0], tokens=math.nan)], {}, "cannot be trained"),
    ],
)
def test_what_cannot_be_planned_is_refused(options, limits, message):
    with pytest.raises(ScalingError, match=message):
        next_runs([], options, TARGET, **limits)


def test_the_command_climbs_as_the_library_does(climbed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = (f"{run.flops},{run.params},{run.tokens},{index}\n" for index, run in enumerate(GRID))
    (tmp_path / "options.csv").write_text("flops,params,tokens,config\n" + "".join(rows))
    command = ["next", "options.csv", "--target", "1e21", "--finished", "runs.csv"]
    finished = []
    while True:
        (tmp_path / "runs.csv").write_text(table(finished))
        answer = json.loads(CliRunner().invoke(main, [*command, "--json"], catch_exceptions=False).stdout)["runs"]
        if not answer["runs"]:
            break
        finished += [GRID[int(run["row"]["config"])] for run in answer["runs"]]
    assert finished == climbed
    assert answer["forecast"]["loss"] == forecast_loss(climbed, TARGET)[0].loss
    assert "The sweep is done." in " ".join(CliRunner().invoke(main, command).stdout.split())


@pytest.mark.full
def test_intervals_cover_simulated_climbs():
    families = [*ladders.FITTED_LAWS, *ladders.OTHER_LAWS]
    outcomes = [climbs.simulated(family, seed)[1] for family in families for seed in range(2)]
    assert sum(outcome.covered for outcome in outcomes) >= 10
    assert np.median([outcome.half_width for outcome in outcomes]) < 0.08
