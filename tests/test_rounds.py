"""What a ladder decides from its results. Steps run in this process, so each shape compiles once for all tests."""

import dataclasses
import re
from pathlib import Path

import pytest
from marin_steps import StepError, StepRunner

from experiments.builder import Builder
from experiments.ladder import training
from experiments.ladder.display import outcome_text
from experiments.ladder.file import read_ladder
from experiments.ladder.outcome import run_ladder
from experiments.ladder.stages import Stages


def run(miniature):
    """The outcome, and the names of the steps that were built."""
    before = miniature.records()
    outcome = run_ladder(Stages(read_ladder(miniature.file)), Builder(StepRunner(miniature.store, progress=False)))
    return outcome, sorted(record["name"] for path, record in miniature.records().items() if path not in before)


def start_from_too_wide(miniature, extra_sizes):
    """The sweep then starts with widths 8, 48 and 50, of which the narrowest wins."""
    miniature.edit("[2, 8, 48]", "[2, 8, 48, 50]")
    sweep = f"[sweep]\nsizes = 3\nextra_sizes = {extra_sizes}\nexpected = {{ alpha = 0.5, A = 0.001 }}"
    miniature.edit("[recipe]", f"{sweep}\n[recipe]")


def test_a_new_budget_reuses_every_finished_run(finished):
    finished.edit("[4e8, 1e9, 2.5e9]", "[4e8, 7e8, 1e9, 2.5e9]")
    _, built = run(finished)
    assert built == ["forecasts/mixture", "report", "runs/7e08-d2-s0", "runs/7e08-d48-s0", "runs/7e08-d8-s0"]


def test_a_new_seed_trains_one_run_and_the_observed_loss_is_the_mean(finished):
    finished.edit("targets = [5e9]", "targets = [{ flops = 5e9, seeds = [0, 7] }]")
    outcome, built = run(finished)
    assert built == ["report", "runs/5e09-d8-s7"]
    (target,) = outcome.mixtures["mixture"].targets
    assert len(target.runs) == 2
    assert 0 < abs(target.observed - finished.outcome["target"]["observed"]) < 0.5


def test_a_sweep_that_misses_the_minimum_repairs_itself_within_its_allowance(finished):
    start_from_too_wide(finished, extra_sizes=0)
    with pytest.raises(StepError, match=r"(?s)give no law.*sweep\.extra_sizes"):
        run(finished)

    finished.edit("extra_sizes = 0", "extra_sizes = 1")
    outcome, _ = run(finished)
    assert [budget.bracketed for budget in outcome.mixtures["mixture"].budgets] == [True] * 3


def test_a_diverged_run_is_reported_and_left_out(finished, monkeypatch):
    configure = training.train_config

    def reckless(candidate, *arguments):
        config = configure(candidate, *arguments)
        if candidate.model_config.hidden_dim != 48:
            return config
        return dataclasses.replace(config, optimizer=dataclasses.replace(config.optimizer, adam_lr=3e38))

    monkeypatch.setattr(training, "train_config", reckless)
    finished.edit("[4e8, 1e9, 2.5e9]", "[4e8, 7e8, 1e9, 2.5e9]")
    outcome, _ = run(finished)
    mixture = outcome.mixtures["mixture"]
    assert any(warning.startswith("runs/7e08-d48-s0: Training diverged") for warning in mixture.warnings)
    assert [budget.bracketed for budget in mixture.budgets] == [True, False, True, True]
    assert mixture.targets[0].observed == finished.outcome["target"]["observed"]
    assert "Training diverged" in Path(outcome.report).read_text(encoding="utf-8")


def test_two_mixtures_get_a_law_each_and_a_comparison(finished):
    finished.edit("weight = 0.7\n", "")
    finished.edit("weight = 0.3\n", "")
    finished.edit("[recipe]", "[mixtures]\nboth = { prose = 7, code = 3 }\nonly-code = { code = 1 }\n[recipe]")
    finished.edit("targets = [5e9]", 'title = "<script>alert(1)</script>"')
    outcome, built = run(finished)

    assert sum(name.startswith("runs/") for name in built) == 9, "The first mixture is the finished one, renamed."
    assert set(outcome.mixtures) == {"both", "only-code"}
    assert any(re.search(r"read code \d+\.\d times", note) for note in outcome.mixtures["only-code"].warnings)
    largest = outcome.comparisons[-1]
    assert (largest.flops, largest.better, largest.worse) == (2.5e9, "both", "only-code")
    assert "Compute to match" in "\n".join(outcome_text(outcome))
    page = Path(outcome.report).read_text(encoding="utf-8")
    assert "Mixture: only-code" in page
    assert "<script>" not in page
