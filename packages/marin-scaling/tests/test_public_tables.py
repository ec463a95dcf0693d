"""The benchmark's targets, on run tables that others published and that this repository may not hold."""

from pathlib import Path

import benchmark
import pytest
from marin_scaling import CompletedAdamH

TABLES = Path(__file__).parent / "../../../../shared/data/scaling"
pytestmark = pytest.mark.skipif(not TABLES.is_dir(), reason="needs the public run tables in ../shared/data/scaling")


def verdicts(capsys):
    return [line.split()[-1] for line in capsys.readouterr().out.splitlines() if line.endswith((" met", " MISSED"))]


@pytest.mark.parametrize(
    ("name", "targets"), [("delphi", 10), ("llama3", 5), ("chinchilla_epoch", 6), ("gadre", 2), ("porian", 2)]
)
def test_published_values(name, targets, capsys):
    getattr(benchmark, name)(TABLES / f"{name}.csv")
    assert verdicts(capsys) == ["met"] * targets


def test_forecasts_ten_times_out(capsys):
    sweeps = {label: benchmark.labelled(TABLES / "porian.csv")[label] for label in benchmark.PORIAN_EXPONENTS}
    for name in benchmark.HEADLINE_TABLES:
        sweeps |= benchmark.labelled(TABLES / f"{name}.csv")
    benchmark.ten_times(sweeps, (0.005, 0.012))
    assert verdicts(capsys) == ["met"] * 2


def test_the_recipe_names_each_of_delphis_sweep_runs():
    (runs,) = benchmark.labelled(TABLES / "delphi.csv").values()
    by_size = {(run.budget, run.params): run for run in runs}
    for budget in {run.budget for run in runs}:
        for candidate in CompletedAdamH().candidates(budget, 4096):
            run, shape = by_size[budget, candidate.params], candidate.model_config
            assert f"-d{shape.hidden_dim}-L{shape.num_layers}-B{candidate.batch_size}-" in run.name
            assert candidate.flops == pytest.approx(run.flops, rel=1e-9)
