import json
import math
import subprocess
import sys
from dataclasses import replace

import pytest
from click.testing import CliRunner
from marin_scaling import fit_scaling_laws, forecast_loss, forecast_models
from marin_scaling._cli import main
from sweeps import BUDGETS, grid, sweep, table

RUNS = sweep(BUDGETS[:3], noise=0.001)


@pytest.fixture
def fit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def fit(text, *arguments):
        (tmp_path / "runs.csv").write_text(text, encoding="utf-8")
        return CliRunner().invoke(main, ["fit", *arguments, "runs.csv"], catch_exceptions=False)

    return fit


def test_json_holds_the_librarys_numbers(fit):
    result = json.loads(fit(table(RUNS), "--json", "--predict", "1e20", "1e21").stdout)["runs"]
    assert (result["alpha"], result["A"]) == fit_scaling_laws(RUNS).scaling_fits["runs"]
    for printed, forecast in zip(result["predictions"], forecast_loss(RUNS, [1e20, 1e21]), strict=True):
        assert printed.keys() >= {"flops", "tokens", "params", "loss", "low", "high"}
        assert printed == {name: getattr(forecast, name) for name in printed}
    assert result["warnings"] == []
    assert (result["next_run"]["flops"], result["next_run"]["purpose"]) == (3e19, "to test the forecast")
    assert list(result) == [
        *("alpha", "A", "warnings", "design", "predictions", "models", "smaller_models", "surface_law", "methods"),
        *("budgets", "next_run", "left_out", "comparisons"),
    ]


def test_each_prediction_gains_the_model_to_serve(fit):
    arguments = "--predict", "1e20", "--serve-tokens", "2T"
    (prediction,) = json.loads(fit(table(RUNS), "--json", *arguments).stdout)["runs"]["predictions"]
    serving = prediction["serving"]
    totals = [each["params"] * (6 * each["tokens"] + 2 * 2e12) for each in (serving, prediction)]
    assert 0.2 < serving["saving"] == pytest.approx(1 - totals[0] / totals[1])
    assert f"{serving['saving']:.0%}" in fit(table(RUNS), *arguments).stdout
    assert "Add --predict" in fit(table(RUNS), "--serve-tokens", "2T").output


def test_too_few_runs_give_reasons_and_valid_json(fit):
    result = fit("params,tokens,loss\n1e8,2e9,3.1\n2e8,1e9,nan\n", "--json", "--predict", "1e21")
    (label,) = json.loads(result.stdout, parse_constant=pytest.fail).values()
    assert (result.exit_code, label["alpha"], label["predictions"]) == (0, None, [])
    assert label["left_out"][0]["metric"] is None
    assert "6ND" in label["warnings"][0]
    assert "There is no forecast" in label["warnings"][-1]


def test_the_table_gives_the_law_the_forecast_and_the_advice(fit):
    runs = [replace(RUNS[0], metric=math.nan), *RUNS[1:], *sweep([3e19], (0.1, 0.2, 0.4))]
    text = " ".join(fit(table(runs), "--predict=1e21").stdout.split())
    assert f"FLOPs^{fit_scaling_laws(runs).scaling_fits['runs'].alpha:.4f}" in text
    assert f" {forecast_loss(runs, 1e21)[0].loss:.3f} " in text
    for part in ("no: add larger models", "at 3e19 FLOPs, to bracket that budget", "no finite loss"):
        assert part in text


def test_a_label_cannot_drive_the_terminal(fit):
    label = "\x1b]0;title\x07[b]é"
    text = table([replace(run, label=label) for run in RUNS] + RUNS)
    printed = fit(text).stdout
    assert "\x1b" not in printed
    assert r"\x1b]0;title\x07[b]é" in printed
    assert label in json.loads(fit(text, "--json").stdout)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--metric", "bpb"], "no column 'bpb'"),
        (["--predict", "-1"], "above zero"),
        (["--predict", "nan"], "above zero"),
        (["--predict", "21"], "too far from the runs"),
        (["--column", "params"], "FIELD=COLUMN"),
        (["--report", "runs.csv"], "would overwrite the runs"),
    ],
)
def test_a_mistake_gives_one_message(fit, tmp_path, arguments, message):
    result = fit(table(RUNS), *arguments)
    assert result.exit_code != 0
    assert result.output.count("Error:") == 1
    assert message in result.output
    assert (tmp_path / "runs.csv").read_text() == table(RUNS)


@pytest.mark.full
def test_only_a_report_needs_the_plots_extra(tmp_path):
    (tmp_path / "runs.csv").write_text(table(RUNS))
    script = (
        "import sys; sys.modules.update(matplotlib=None, jinja2=None)\n"
        "from marin_scaling._cli import main\n"
        "main(['fit', 'runs.csv'], standalone_mode=False)\n"
        "main(['fit', 'runs.csv', '--report', 'report.html'])"
    )
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert "Optimal tokens" in result.stdout
    assert result.returncode == 1
    assert result.stderr.startswith("Error: Figures and reports need the plots extra")


@pytest.mark.full
def test_chosen_models_and_their_accuracy(fit):
    runs = grid(noise=0.001)
    header, *rows = table(runs).splitlines()
    scores = (f"{row},{1.2 - run.metric / 5},0.25" for row, run in zip(rows, runs, strict=True))
    text = "\n".join([f"{header},acc_easy,acc_hard", *scores])
    flags = ["--model", "1B:100B", "--model", "1e9:1e11:5e9", "--accuracy", "acc_*"]
    result = json.loads(fit(text, *flags, "--json").stdout)["runs"]
    (fresh, limited), (forecast,) = result["models"], forecast_models(runs, [(1e9, 1e11)])
    assert (result["design"], fresh["assumes_fresh_text"], limited["assumes_fresh_text"]) == ("grid", False, True)
    assert [fresh[key] for key in ("loss", "low", "high")] == pytest.approx(
        [forecast.loss, forecast.low, forecast.high]
    )
    assert fresh["accuracy"]["acc_easy"]["value"] == pytest.approx(1.2 - forecast.loss / 5, abs=0.03)
    assert fresh["accuracy"]["acc_hard"]["value"] is None
    printed = fit(text, *flags).stdout
    assert f"{forecast.loss:#.4g} (assumes fresh text)" in printed
    assert "not yet forecastable" in printed


@pytest.mark.parametrize(
    "flags", ["--model 7B", "--accuracy acc_*", "--predict 1e21 --chance a=0.25", "--predict 1e21 --unique-tokens many"]
)
def test_a_flag_that_would_do_nothing_is_refused(fit, flags):
    result = fit(table(RUNS), *flags.split())
    assert result.exit_code == 2
    assert flags.split()[-2] in result.stderr


def test_when_every_run_diverged_the_advice_names_the_rate_once(fit):
    printed = " ".join(fit(table([replace(run, metric=math.nan) for run in RUNS])).stdout.split())
    assert printed.count("learning rate") == 1
    assert not any(advice in printed for advice in ("models", "to add next", "Add a budget"))


def test_a_run_that_was_tried_and_diverged_is_not_advised(fit):
    runs = sweep(BUDGETS[:3], sizes=(0.25, 0.5, 1.05, 2))
    runs[3] = replace(runs[3], metric=math.nan)
    result = json.loads(fit(table(runs), "--json").stdout)["runs"]
    assert result["next_run"]["purpose"] == "to test the forecast"
    assert any("The next size was tried" in note for note in result["warnings"])
