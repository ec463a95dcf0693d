"""The benchmark's targets, on run tables that others published and that this repository may not hold."""

from pathlib import Path

import benchmark
import chosen_models
import climbs
import numpy as np
import pytest
from marin_scaling import CompletedAdamH, read_runs

TABLES = Path(__file__).parent / "../../../../shared/data/scaling"
pytestmark = [
    pytest.mark.skipif(not TABLES.is_dir(), reason="needs the public run tables in ../shared/data/scaling"),
    pytest.mark.filterwarnings("ignore::marin_scaling.ScalingWarning"),
]


def verdicts(capsys):
    return [line.split()[-1] for line in capsys.readouterr().out.splitlines() if line.endswith((" met", " MISSED"))]


@pytest.mark.parametrize(
    ("name", "targets"), [("delphi", 10), ("llama3", 5), ("chinchilla_epoch", 6), ("gadre", 2), ("porian", 2)]
)
@pytest.mark.full
def test_published_values(name, targets, capsys):
    getattr(benchmark, name)(TABLES / f"{name}.csv")
    assert verdicts(capsys) == ["met"] * targets


def tuned_sweeps():
    sweeps = {label: benchmark.labelled(TABLES / "porian.csv")[label] for label in benchmark.PORIAN_EXPONENTS}
    for name in benchmark.HEADLINE_TABLES:
        sweeps |= benchmark.labelled(TABLES / f"{name}.csv")
    return sweeps


@pytest.mark.full
def test_forecasts_ten_times_out(capsys):
    benchmark.ten_times(tuned_sweeps(), (0.005, 0.012))
    assert verdicts(capsys) == ["met"] * 2


def test_the_recipe_names_each_of_delphis_sweep_runs():
    (runs,) = benchmark.labelled(TABLES / "delphi.csv").values()
    by_size = {(run.budget, run.params): run for run in runs}
    for budget in {run.budget for run in runs}:
        for candidate in CompletedAdamH().candidates(budget, 4096):
            run, shape = by_size[budget, candidate.params], candidate.model_config
            assert f"-d{shape.hidden_dim}-L{shape.num_layers}-B{candidate.batch_size}-" in run.name
            assert candidate.flops == pytest.approx(run.flops, rel=1e-9)


@pytest.mark.full
def test_olmos_large_models_and_their_tasks():
    seen, unseen = chosen_models.olmo_runs(TABLES / "olmo_ladder.csv")
    largest = [run for run in unseen if run.name in chosen_models.OLMO_LARGEST]
    outcomes = chosen_models.outcomes(seen, largest)
    assert np.mean([abs(outcome.error) for outcome in outcomes]) <= 0.012
    assert [outcome.covered and outcome.half_width <= 0.05 for outcome in outcomes] == [True] * 3
    for misses in map(chosen_models.eight_misses, chosen_models.olmo_tasks(seen, largest)):
        assert (len(misses), np.mean(misses) <= 0.03, max(misses) <= 0.065) == (8, True, True)


@pytest.mark.full
def test_repeated_text():
    runs = read_runs(TABLES / "datablations.csv")
    errors = [abs(outcome.error) for outcome in chosen_models.repeats_held_out(runs)]
    assert (len(errors), np.mean(errors) <= 0.03, max(errors) <= 0.07) == (15, True, True)
    assert chosen_models.repeats_explained(runs) >= 0.95


@pytest.mark.full
def test_climbs():
    spent, outcomes = climbs.delphi(TABLES / "delphi.csv")
    assert spent <= 0.1
    assert [outcome.covered and abs(outcome.error) <= 0.005 for outcome in outcomes] == [True] * 3
    shares, outcomes = zip(*map(climbs.ten_times_out, tuned_sweeps().values()), strict=True)
    assert max(shares) <= 0.15
    assert np.mean([abs(outcome.error) for outcome in outcomes]) <= 0.006
