"""Ladder files as people write them, mistakes included."""

import re
from dataclasses import replace

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from in_process import expected_runs, run
from marin_steps import Resources

from experiments.cli import main
from experiments.errors import LadderError
from experiments.offline.byte_tokenizer import ByteTokenizer, write_byte_tokenizer
from experiments.runs import RECIPES, training_step
from experiments.workflow.file import MAX_FILE_BYTES, TEMPLATES, read_ladder
from experiments.workflow.settings import Ladder


def fingerprints(file):
    return [training_step(each, Resources()).fingerprint() for each in expected_runs(file)]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("budgets", "budget", "budget: unknown key. Did you mean 'budgets'?"),
        ("budgets", "Budgets", "Did you mean 'budgets'?"),
        ("weight = 0.7", "wieght = 0.7", "sources.prose.wieght: unknown key. Did you mean 'weight'?"),
        ("[recipe]", "[recipes]", "Did you mean 'recipe'?"),
        ("seq_len = 16", "seeds = [1]", "Move 'seeds' to the top of the file"),
        ("head_dim", "heads_dim", "recipe.overrides.heads_dim: unknown key. Did you mean 'head_dim'?"),
        ("head_dim = 2", "head_dim = 5", "recipe.overrides: widths: 2 is not a positive multiple of head_dim"),
        ("weight = 0.7", "weight = -1", "sources.prose.weight: should be greater than or equal to 0, not -1"),
        ("weight = 0.7", "weight = nan", "sources.prose.weight: should be a finite number"),
        ("weight = 0.7", 'weight = "70%"', "sources.prose.weight: should be a valid number, not '70%'"),
        ("weight = 0.7", "weight = 0,7", "not valid TOML"),
        ("weight = 0.7\n", "", "sources.prose: give it a weight, or list it under `validation`"),
        ("weight = 0.7", "weight = 0.7\nversion = 2026.10", "put the value in quotes"),
        ("validation_rows = 128", 'validation = ["porse"]', "there is no source 'porse'. Did you mean 'prose'?"),
        ("validation_rows = 128", 'metric = "bpb"', "metric: should be 'bits_per_byte' or 'loss', not 'bpb'"),
        ("[4e8, 1e9, 2.5e9]", "[4e8, 1e9]", "a law needs at least 3 budgets"),
        ("[4e8, 1e9, 2.5e9]", "[4e8, 1e9, 1e9]", "is listed twice"),
        ("[4e8, 1e9, 2.5e9]", "[4, 1e9, 2.5e9]", "budgets: the recipe has 0 model sizes for 4 FLOPs"),
        ("targets = [5e9]", "targets = [5e29]", "targets: the recipe has 0 model sizes"),
        ("targets = [5e9]", "targets = [{ flops = 5e9, seed = 1 }]", "targets[0].seed: unknown key. Did you mean"),
        ("targets = [5e9]", "targets = [{ flops = 5e9, batch_size = 524288 }]", "It counts rows of 16 tokens"),
        ("targets = [5e9]", 'targets = [{ flops = 5e9, tpu = "v4-8", gpus = 1 }]', "targets[0]: a TPU slice fixes"),
        ("targets = [5e9]", 'targets = [{ flops = 5e9, hosts = 2 }]\nhardware.tpu = "v4"', "a TPU slice fixes"),
        ("targets = [5e9]", 'sweep.table.path = "runs.csv"', "metric: say which unit the table"),
        ("max_layers = 1", "max_width = 16", "max_width: this recipe has a list of widths"),
        ("max_layers = 1", "learning_rate = 0.5", "Raise `max_learning_rate` too"),
        ("validation_share = 0.1", "validation_share = 0", "nothing is held out to score it on"),
        ("[sources.prose]", '[sources."../prose"]', "sources.../prose: use only letters, digits"),
        ("[4e8, 1e9, 2.5e9]", "[1e9, 1.2e9, 1.4e9]", "budgets: they are too close together"),
        ("[recipe]", '[sweep]\nstrategy = "climb"\nmax_flops = 1e9\n[recipe]', "sweep.max_flops: with so few budgets"),
        ("[recipe]", '[tokenizer]\neos_token = "</s>"\n[recipe]', "</s>"),
        ("[5e9]", "[{ width = 8 }]", "give `flops`, or `width` and `tokens`"),
        ("[5e9]", "[{ params = 1e9, tokens = 1e6 }]", "cannot reach 1e+09 parameters"),
        ("[5e9]", "[{ width = 7, tokens = 1e6 }]", "targets: "),
        ("[5e9]", "[" * 500 + "]" * 500, "nested"),
        ("weight = 0.7", 'weight = 0.7\ntext_key = "body"', "body"),
        ('"code.jsonl"', '"texts"', "sources.code: "),
        ('"code.jsonl"', '"texts"\nfiles = "*.parquet"', "sources.code: "),
        ("weight = 0.3", "weight = 0.3\nmax_epochs = 0.1", "sources.code.max_epochs"),
        ("[recipe]", "[[stages]]\nat = 80\nweights = { code = 1 }\n[recipe]", "stages[0].at: should be less than 1"),
        ("[recipe]", '[tasks.a]\npath = "LADDER.toml"\n[recipe]', "LADDER.toml"),
        ("[recipe]", '[hardware]\ntpu = "v4-12"\n[recipe]', "hardware.tpu: "),
        ("[recipe]", '[hardware]\ntpu = "v9"\n[recipe]', "hardware.tpu: expected v4, v5p, v5e or v6e"),
    ],
)
def test_a_mistake_is_one_message_that_names_it(fresh, old, new, message):
    (fresh.folder / "texts").mkdir()
    fresh.edit(old, new)
    result = CliRunner().invoke(main, ["plan", str(fresh.file)])
    assert (result.exit_code, result.stdout) == (1, "")
    assert message in result.stderr


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: f"\n\n# Études\n{text}\n\n".replace(" = ", "\t=\t").encode(),
        lambda text: text.replace("0.7", "70").replace("0.3", "30").encode(),
        lambda text: text.replace("[4e8, 1e9, 2.5e9]", "[2.5E9, 400_000_000, 1e+09,]").encode(),
    ],
)
def test_a_file_saved_another_way_is_the_same_ladder(fresh, save):
    clean = fingerprints(fresh.file)
    fresh.file.write_bytes(save(fresh.file.read_text()))
    assert fingerprints(fresh.file) == clean


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("store = 'a'".encode("utf-16"), "Save it as UTF-8"),
        (b"#" * (MAX_FILE_BYTES + 1), "the limit for a ladder file"),
    ],
    ids=["UTF-16", "huge"],
)
def test_a_file_that_cannot_be_read_says_why(fresh, content, message):
    fresh.file.write_bytes(content)
    with pytest.raises(LadderError, match=message):
        read_ladder(fresh.file)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("code.jsonl", "absent.jsonl", "absent.jsonl, which is missing"),
        ("targets = [5e9]", "targets = [{ flops = 5e9, gpus = 99 }]", "99 GPUs needed"),
        ('path = "code.jsonl"', 'path = "."\nfiles = "code.*"', "sources.code.path: the store"),
        ("[recipe]", '[tokenizer]\npath = "bytes"\nvocab_size = 256\n[recipe]', "less than the tokenizer's 267"),
    ],
)
def test_what_would_fail_later_is_refused_before_anything_is_built(fresh, old, new, message):
    write_byte_tokenizer(ByteTokenizer(str(fresh.folder / "bytes")))
    fresh.edit(old, new)
    result = CliRunner().invoke(main, ["run", str(fresh.file)])
    assert (result.exit_code, message in result.stderr) == (1, True), result.output
    assert not fresh.store.exists()


def test_a_source_with_nothing_held_out_is_refused_before_any_run(fresh):
    (fresh.folder / "code.jsonl").write_text('{"text": "pass"}')
    with pytest.raises(LadderError, match=r"sources\.code: none of its documents is held out"):
        run(fresh)
    assert not (fresh.store / "runs").exists()


def test_a_source_with_too_little_held_out_to_measure_is_refused(fresh):
    (fresh.folder / "short.jsonl").write_text('{"text": "One short document."}')
    fresh.edit("weight = 0.3\nvalidation_share = 0.1", 'weight = 0.3\nvalidation_path = "short.jsonl"')
    with pytest.raises(LadderError, match=r"sources\.code: 1 document of 19 bytes is too little"):
        run(fresh)


def test_the_plan_names_a_missing_source(fresh):
    (fresh.folder / "code.jsonl").unlink()
    assert (
        f"Not found:\n    {fresh.folder / 'code.jsonl'}\n" in CliRunner().invoke(main, ["plan", str(fresh.file)]).stdout
    )


@pytest.mark.full
def test_a_table_with_one_label_cannot_stand_for_two_mixtures(fresh):
    runs = [(budget, size, budget / (6 * size)) for budget in (4e8, 1e9, 2.5e9) for size in (1e3, 3e3, 1e4, 3e4, 1e5)]
    rows = [f"{flops},{size},{tokens},{2 + 60 / size**0.5 + 99 / tokens**0.5}" for flops, size, tokens in runs]
    (fresh.folder / "runs.csv").write_text("\n".join(["flops,params,tokens,loss", *rows]))
    fresh.edit("targets = [5e9]", 'metric = "loss"\nsweep.table.path = "runs.csv"')
    assert fresh.run()["mixtures"]["mixture"]["alpha"] == pytest.approx(0.5, abs=0.02)

    fresh.edit("weight = 0.7\n", "")
    fresh.edit("weight = 0.3\n", "")
    fresh.edit("[recipe]", "[mixtures]\na = { prose = 1 }\nb = { code = 1 }\n[recipe]")
    assert "none called 'a'" in fresh.delphi("run", fresh.file, check=False).stderr


@pytest.mark.parametrize("template", ["laptop", "gpu", "delphi"])
def test_init_writes_a_file_that_plans_and_never_overwrites_one(tmp_path, monkeypatch, template):
    monkeypatch.chdir(tmp_path)
    assert CliRunner().invoke(main, ["init", "--template", template]).exit_code == 0
    plan = CliRunner().invoke(main, ["plan", "LADDER.toml"])
    assert plan.exit_code == 0, plan.output
    assert "(target)" in plan.stdout

    (tmp_path / "LADDER.toml").write_text("mine")
    assert CliRunner().invoke(main, ["init"]).exit_code == 1
    assert (tmp_path / "LADDER.toml").read_text() == "mine"


def test_the_commented_file_shows_every_top_level_key():
    text = (TEMPLATES / "laptop.toml").read_text()
    assert [key for key in Ladder.model_fields if not re.search(rf"^(# )?\[?{key}\b", text, re.MULTILINE)] == []


@given(
    st.one_of(
        st.tuples(st.just("laptop"), st.floats(10, 14), st.just(267)),
        st.tuples(st.just("gpu"), st.floats(15, 19), st.just(50304)),
        st.tuples(st.just("delphi"), st.floats(18.48, 23), st.just(128256)),
    )
)
def test_each_recipe_has_a_sweep_for_every_budget_in_its_range(case):
    name, exponent, vocab_size = case
    recipe, budget = RECIPES[name], 10**exponent
    recipe = replace(recipe, heuristic=replace(recipe.heuristic, vocab_size=vocab_size))
    runs = recipe.likeliest(budget, 4)
    assert len(runs) == 4
    assert [each.flops for each in runs] == pytest.approx([budget] * 4, rel=0.03)
