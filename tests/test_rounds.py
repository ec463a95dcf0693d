"""What a ladder decides from its results."""

import dataclasses
import functools
import json
import re
import shutil
from statistics import fmean

import marin_train
import pytest
from click.testing import CliRunner
from in_process import new_runs, run
from marin_scaling import fit_scaling_laws, read_runs
from marin_steps import StaleError

from experiments.cli import main
from experiments.errors import LadderError
from experiments.runs import train_settings


def start_from_too_wide(miniature, extra_sizes):
    """The sweep then starts with widths 8, 48 and 50, of which the narrowest wins."""
    miniature.edit("[2, 8, 48]", "[2, 8, 48, 50]")
    sweep = f"[sweep]\nsizes = 3\nextra_sizes = {extra_sizes}\nexpected = {{ alpha = 0.5, A = 0.001 }}"
    miniature.edit("[recipe]", f"{sweep}\n[recipe]")


@pytest.mark.full
def test_a_new_budget_reuses_every_finished_run(finished):
    finished.edit("[4e8, 1e9, 2.5e9]", "[4e8, 7e8, 1e9, 2.5e9]")
    outcome = run(finished)
    assert new_runs(outcome) == ["7e08-d2-s0", "7e08-d48-s0", "7e08-d8-s0"]
    assert outcome["trained"] == 3


@pytest.mark.full
def test_a_new_seed_trains_one_run_and_the_observed_loss_is_the_mean(finished):
    finished.edit("targets = [5e9]", "targets = [{ flops = 5e9, seeds = [0, 7] }]")
    outcome = run(finished)
    assert new_runs(outcome) == ["5e09-d8-s7"]
    losses = [float(row["bits_per_byte"]) for row in outcome["rows"] if row["role"] == "target"]
    assert losses[0] == finished.outcome["target"]["observed"] != losses[1]
    assert outcome["target"]["observed"] == pytest.approx(fmean(losses))


@pytest.mark.full
def test_a_sweep_that_misses_the_minimum_repairs_itself_within_its_allowance(finished):
    start_from_too_wide(finished, extra_sizes=0)
    with pytest.raises(LadderError, match=r"(?s)give no law.*sweep\.extra_sizes"):
        run(finished)

    finished.edit("extra_sizes = 0", "extra_sizes = 1")
    assert [budget["bracketed"] for budget in run(finished)["budgets"]] == [True] * 3


def diverge(monkeypatch, widths):
    """A wrapper of marin-train's, so that the steps' own code stays as it is."""
    train = marin_train.train

    @functools.wraps(train)
    def reckless(config, *arguments, **options):
        if config.model.hidden_dim in widths:
            config = dataclasses.replace(config, optimizer=dataclasses.replace(config.optimizer, adam_lr=3e38))
        return train(config, *arguments, **options)

    monkeypatch.setattr(marin_train, "train", reckless)


@pytest.mark.full
def test_a_diverged_run_is_reported_and_left_out(finished, monkeypatch):
    diverge(monkeypatch, [48])
    finished.edit("[4e8, 1e9, 2.5e9]", "[4e8, 7e8, 1e9, 2.5e9]")
    outcome = run(finished)
    warnings = outcome["mixtures"]["mixture"]["warnings"]
    assert any(warning.startswith("runs/7e08-d48-s0: Training diverged") for warning in warnings)
    assert [budget["bracketed"] for budget in outcome["budgets"]] == [True, False, True, True]
    assert outcome["target"]["observed"] == finished.outcome["target"]["observed"]
    assert "Training diverged" in outcome["page"]

    finished.edit("validation_rows = 128", "validation_rows = 64")
    assert [row["name"] for row in run(finished)["rows"] if not row["bits_per_byte"]] == ["7e08-d48-s0"]


@pytest.mark.full
def test_when_every_run_diverges_the_advice_is_about_the_rate(fresh, monkeypatch):
    diverge(monkeypatch, [2, 8, 48])
    with pytest.raises(LadderError, match=r"9 of the 9 runs .* diverged.*learning rate") as error:
        run(fresh)
    assert "width" not in str(error.value)


@pytest.mark.full
def test_two_mixtures_get_a_law_each_and_a_comparison(finished):
    finished.edit("weight = 0.7\n", "")
    finished.edit("weight = 0.3\n", "")
    finished.edit(
        "[recipe]",
        "[mixtures]\nboth = { prose = 7, code = 3 }\nonly-code = { code = 1 }\n[sweep]\nextra_seeds = 0\n[recipe]",
    )
    finished.edit("targets = [5e9]", 'title = "<script>alert(1)</script>"')
    outcome = run(finished)

    assert outcome["trained"] == 9, "The first mixture is the finished one, renamed."
    assert list(outcome["mixtures"]) == ["both", "only-code"]
    assert any(re.search(r"read code \d+\.\d times", note) for note in outcome["mixtures"]["only-code"]["warnings"])
    largest = outcome["comparisons"][-1]
    assert (largest["flops"], largest["better"], largest["worse"]) == (2.5e9, "both", "only-code")
    assert outcome["variants"]["only-code"]["multiplier"] < 1
    assert "Is only-code better than both?" in outcome["text"]
    assert "<script>" not in outcome["page"]


@pytest.mark.full
def test_other_validation_scores_again_and_trains_nothing(finished):
    before = {row["name"]: row for row in run(finished)["rows"]}
    finished.edit("validation_rows = 128", 'validation_rows = 128\nvalidation = ["code"]')
    outcome = run(finished, until="forecast")
    assert (outcome["trained"], new_runs(outcome)) == (0, [])
    for row in outcome["rows"]:
        assert row["fingerprint"] == before[row["name"]]["fingerprint"]
        assert float(row["bits_per_byte"]) == pytest.approx(float(before[row["name"]]["code/bits_per_byte"]), rel=1e-6)


def test_a_mixture_that_trains_on_a_validation_source_leaves_the_others_runs(finished):
    shutil.copy(finished.folder / "code.jsonl", finished.folder / "extra.jsonl")
    finished.edit("weight = 0.7\n", "")
    finished.edit("weight = 0.3\n", "")
    mixtures = "[mixtures]\nold = { prose = 7, code = 3 }\nnew = { extra = 1 }"
    finished.edit("[recipe]", f'[sources.extra]\npath = "extra.jsonl"\nvalidation_share = 0.1\n{mixtures}\n[recipe]')
    plan = CliRunner().invoke(main, ["plan", str(finished.file)]).stdout
    assert len(re.findall(r"^old .*-s0 .* cached$", plan, re.MULTILINE)) == 10


def test_the_table_of_runs_is_one_that_marin_scaling_fits(finished):
    outcome = run(finished)
    assert len(outcome["rows"]) == 10
    for row in outcome["rows"]:
        sources = [float(row[f"{source}/bits_per_byte"]) for source in ("prose", "code")]
        assert float(row["bits_per_byte"]) == pytest.approx(fmean(sources))
    law = fit_scaling_laws(read_runs(outcome["runs_csv"])).scaling_fits["mixture"]
    assert law.alpha == pytest.approx(outcome["mixtures"]["mixture"]["alpha"])


def test_a_sweep_runs_loss_serves_without_its_weights(finished):
    for folder in finished.store.glob("runs/*/1-*/checkpoints"):
        shutil.rmtree(folder)
    outcome = run(finished)
    assert (outcome["trained"], outcome["target"]["forecast"]) == (0, finished.outcome["target"]["forecast"])


@pytest.mark.full
def test_it_can_stop_at_the_forecast_which_the_plan_then_gives(finished):
    finished.edit("targets = [5e9]", "targets = [6e9]")
    plan = CliRunner().invoke(main, ["plan", str(finished.file)]).stdout
    outcome = run(finished, until="forecast")
    assert (outcome["trained"], outcome["target"]["observed"]) == (0, None)
    assert f"forecast to score {outcome['target']['forecast']:.4f}" in plan


@pytest.mark.full
def test_a_climb_keeps_within_its_allowance_and_chooses_the_same_runs_again(finished):
    finished.edit("[4e8, 1e9, 2.5e9]", "[4e8, 7e8, 1e9, 1.5e9, 2.5e9, 4e9]")
    finished.edit("[recipe]", '[sweep]\nstrategy = "climb"\nseeds = [0, 1]\nmax_flops = 2.4e10\n[recipe]')
    outcome = run(finished, until="forecast")
    assert 6e9 < sum(float(row["flops"]) for row in outcome["rows"] if row["role"] == "sweep") <= 2.4e10
    assert outcome["target"]["forecast"] == pytest.approx(finished.outcome["target"]["observed"], rel=0.1)
    assert run(finished, until="forecast")["new"] == []


@pytest.mark.full
def test_a_target_among_the_budgets_is_called_no_test(finished):
    finished.edit("targets = [5e9]", "targets = [2.5e9]")
    outcome = run(finished)
    assert all("no test" in said and "inside the interval" not in said for said in (outcome["text"], outcome["page"]))


@pytest.mark.full
def test_scored_documents_that_are_trained_on_are_left_out_and_named_before_training(finished, capfd):
    lines = (finished.folder / "prose.jsonl").read_text().splitlines(keepends=True)
    (finished.folder / "test.jsonl").write_text("".join([*lines[:50], json.dumps({"text": "Nowhere else. " * 100})]))
    finished.edit("[recipe]", '[sources.test]\npath = "test.jsonl"\n[recipe]')
    finished.edit("targets = [5e9]", 'targets = [{ flops = 5e9, seeds = [3] }]\nvalidation = ["prose", "code", "test"]')
    outcome, said = run(finished), capfd.readouterr().err
    leaked = outcome["leaked"]["test"]
    assert (40 <= leaked["left_out"] < 51, leaked["left_out"] + leaked["scored"]) == (True, 51)
    assert all("Left out of the scores" in each for each in (outcome["page"], outcome["text"]))
    assert said.index("Left out of the scores") < said.index("Targets:")


def test_a_task_that_stands_in_the_training_text_is_refused_before_training(fresh):
    texts = [json.loads(line)["text"] for line in (fresh.folder / "prose.jsonl").read_text().splitlines()[:8]]
    items = [{"context": text[:-5], "choices": [text[-5:], " else"], "answer": 0} for text in texts]
    (fresh.folder / "quiz.jsonl").write_text("\n".join(map(json.dumps, items)))
    fresh.edit("[recipe]", '[tasks.quiz]\npath = "quiz.jsonl"\n[recipe]')
    with pytest.raises(LadderError, match=r"tasks\.quiz: the training text holds [5-8] of its 8 scored items"):
        run(fresh)
    assert not (fresh.store / "runs").exists()


def test_a_stale_run_stops_the_command_before_anything_is_built(finished, monkeypatch):
    monkeypatch.setattr(train_settings, "_MOST_LOG_LINES", 7)
    finished.edit("validation_rows = 128", 'validation_rows = 128\nvalidation = ["code"]')
    before = finished.records()
    with pytest.raises(StaleError, match=r"(?s)--stale rebuild.*--stale accept"):
        run(finished)
    assert finished.records().keys() == before.keys()


@pytest.mark.full
def test_a_stale_run_is_served_only_on_request(finished, monkeypatch, capfd):
    monkeypatch.setattr(train_settings, "_MOST_LOG_LINES", 7)
    outcome = run(finished, stale="warn")
    assert (outcome["trained"], outcome["stale"] >= 10) == (0, True)
    assert capfd.readouterr().err.count("Warning: ") == 1
    assert "--stale accept" in outcome["page"]
    run(finished, stale="accept")
    assert run(finished)["stale"] == 0


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("[recipe]", '[recipe]\noptimizer = "adamh"\nmodel = "dense"\nschedule = "wsd"'),
        ("targets = [5e9]", "targets = [{ width = 8, tokens = 237312 }]"),
    ],
)
def test_a_run_is_the_same_however_it_is_spelt(finished, old, new):
    finished.edit(old, new)
    outcome = run(finished)
    assert not {row["role"] for row in outcome["rows"] if row["name"] in new_runs(outcome)} & {"sweep", "target"}
    assert outcome["target"]["observed"] == finished.outcome["target"]["observed"]
