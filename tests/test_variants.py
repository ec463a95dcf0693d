"""Variants: what each changes, what they share, and users' own classes."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from click.testing import CliRunner
from in_process import expected_runs, run
from marin_scaling import compare_variants

from experiments import examples
from experiments.cli import main


def with_variants(ladder, **variants):
    for file in Path(examples.__file__).parent.glob("*.py"):
        shutil.copy(file, ladder.folder)
    tables = "".join(f"[variants.{name}]\n{keys}\n" for name, keys in variants.items())
    ladder.edit("[recipe]", f"{tables}[recipe]")


@pytest.mark.full
def test_a_slower_rate_is_worse_a_copy_is_undecided_and_finished_runs_are_shared(finished):
    with_variants(finished, usual="", slow="overrides = { learning_rate = 2e-4, adam_lr = 6e-4 }", copy="")
    outcome = run(finished, until="forecast")
    assert (outcome["baseline"], outcome["trained"]) == ("usual", 9)
    slow, copy = outcome["variants"]["slow"], outcome["variants"]["copy"]
    assert (slow["verdict"], copy["verdict"]) == ("worse", "undecided")
    assert slow["low"] <= slow["multiplier"] <= slow["high"] < 1
    assert copy["multiplier"] == pytest.approx(1)
    first_screen = outcome["page"].partition("<details")[0]
    assert all(words in first_screen for words in ("Is any variant better than usual?", "slow is worse", "<svg"))


def test_budgets_buy_a_sparse_models_active_flops(fresh):
    with_variants(fresh, dense="", sparse="model = { experts = 8, active_experts = 2 }")
    sparse = [run for run in expected_runs(fresh.file) if run.label == "sparse"]
    assert [run.flops for run in sparse] == pytest.approx([run.budget for run in sparse], rel=0.1)
    assert all(run.params < run.total_params for run in sparse)


def test_a_variant_that_gives_only_fields_keeps_the_ladders_classes_and_tokenizer(fresh):
    with_variants(
        fresh, usual="", changed="optimizer.beta2 = 0.9\nmodel.tie_embeddings = true\ntokenizer.vocab_size = 512"
    )
    fresh.edit("[recipe]", '[tokenizer]\ntrain = 300\n[recipe]\noptimizer = "muonh"\nmodel = { experts = 4.0 }')
    *_, run = expected_runs(fresh.file)
    assert (type(run.optimizer).__name__, run.optimizer.beta2) == ("MuonH", 0.9)
    assert (run.model.experts, run.model.tie_embeddings, run.model.vocab_size) == (4, True, 512)
    assert run.data.corpus.settings.train == 300


def test_an_override_that_the_optimizer_does_not_take_is_named(fresh):
    with_variants(fresh, usual="", mine='optimizer = "lion.py:Lion"\noverrides = { beta1 = 0.5, learning_rate = 0.01 }')
    assert "'mine' do not take beta1 from" in CliRunner().invoke(main, ["plan", str(fresh.file)]).stdout


@pytest.mark.full
def test_without_a_sweep_stages_share_a_trunk_and_targets_are_compared_seed_by_seed(fresh):
    with_variants(fresh, both="", code="stages = [{ at = 0.8, weights = { code = 1 } }]")
    fresh.edit("budgets = [4e8, 1e9, 2.5e9]\n", 'seeds = [0, 1, 2]\nvalidation = ["prose"]\n')
    fresh.edit("[5e9]", "[{ width = 8, tokens = 1e5 }]")
    outcome = run(fresh)
    assert sum(name.startswith("trunks/") for name in outcome["new"]) == 3
    difference = outcome["mixtures"]["code"]["targets"][0]["against_baseline"]
    assert 0 < difference["low"] < difference["change"] < difference["high"]
    assert outcome["variants"]["code"]["verdict"] == "worse"


@pytest.mark.full
def test_other_tokenizers_are_scored_on_the_same_documents(fresh):
    with_variants(fresh, bytes="", learnt="tokenizer = { train = 400 }")
    fresh.edit("budgets = [4e8, 1e9, 2.5e9]\n", "")
    fresh.edit("[5e9]", "[{ width = 8, tokens = 2e4 }]")
    outcome = run(fresh)
    first, second = outcome["rows"]
    assert all(ratio > 1.2 for ratio in outcome["bytes_per_token"]["tokenizers/learnt-400"].values())
    assert int(second["params"]) - int(first["params"]) == 2 * 8 * (400 - 267)
    assert float(second["bits_per_byte"]) == pytest.approx(float(first["bits_per_byte"]), rel=0.25)


@pytest.mark.full
def test_a_worker_trains_and_scores_users_own_classes(fresh):
    parts = 'optimizer = "lion.py:Lion"\nmodel = "squared_relu.py:SquaredRelu"\nschedule = "root_decay.py:RootDecay"'
    with_variants(fresh, mine=parts)
    fresh.edit("budgets = [4e8, 1e9, 2.5e9]\n", "")
    fresh.edit("[5e9]", "[{ width = 8, tokens = 2e4 }]")
    target = fresh.run()["target"]
    assert target["params"] == 5324 - 8 * 32, "It has no gate."
    assert target["observed"] < 5.5

    schedule = fresh.folder / "root_decay.py"
    schedule.write_text(schedule.read_text().replace("np.sqrt(cooled)", "cooled"))
    assert "1 to train" in CliRunner().invoke(main, ["plan", str(fresh.file)]).stdout


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ('optimizer = "muonn"', "variants.mine: optimizer: 'muonn' is neither built in nor"),
        ('optimizer = "lion.py:Loin"', "has no class Loin. Did you mean 'Lion'?"),
        ('optimizer = "absent.py:Lion"', "absent.py"),
        ('optimizer = "root_decay.py:RootDecay"', "transformation"),
        ('schedule = "lion.py:Lion"', "Lion"),
        ("model = { experts = 2, active_experts = 3 }", "must not exceed"),
        ("model = { experts = 4, active = 3 }", "Did you mean 'active_experts'?"),
        ('model = { tie_embeddings = "false" }', "expected true or false"),
        ("model = { hidden_dim = 32 }", "overrides.widths"),
        ("stages = [{ at = 0.8, weight = { code = 1 } }]", "Did you mean 'weights'?"),
        ('mixture = "other"', "there is no such mixture"),
    ],
)
def test_a_bad_variant_fails_in_the_plan_by_name(fresh, keys, message):
    with_variants(fresh, baseline="", mine=keys)
    result = CliRunner().invoke(main, ["plan", str(fresh.file)])
    assert (result.exit_code, message in result.stderr, "mine" in result.stderr) == (1, True, True), result.output


def test_variants_whose_optimizers_differ_are_tuned_unless_the_file_says_no(fresh):
    with_variants(fresh, usual="", faster="overrides.learning_rate = 0.02")
    assert "tuning" not in {run.role for run in expected_runs(fresh.file)}
    fresh.edit("[recipe]", '[variants.muon]\noptimizer = "muonh"\n[recipe]')
    assert {run.label for run in expected_runs(fresh.file) if run.role == "tuning"} == {"usual", "faster", "muon"}
    fresh.edit("targets = [5e9]", "targets = [5e9]\ntune = false")
    assert "tuning" not in {run.role for run in expected_runs(fresh.file)}


@pytest.mark.full
def test_a_close_verdict_gets_more_seeds_up_to_the_stated_cost(finished, monkeypatch):
    def always_close(*arguments, **options):
        verdicts = compare_variants(*arguments, **options)
        return verdicts | {"close": replace(verdicts["close"], is_close=True)}

    monkeypatch.setattr("experiments.studies.variants.study.compare_variants", always_close)
    with_variants(finished, usual="", copy="", close="")
    finished.edit("[recipe]", "[sweep]\nextra_seeds = 2\n[recipe]")
    assert "up to 2 more seeds" in CliRunner().invoke(main, ["plan", str(finished.file)]).stdout
    outcome = run(finished, until="forecast")
    seeds = {name: {row["seed"] for row in outcome["rows"] if row["label"] == name} for name in outcome["mixtures"]}
    assert seeds == {"usual": {"0", "1", "2"}, "copy": {"0"}, "close": {"0", "1", "2"}}
    assert outcome["variants"]["close"]["seeds"] == 3
