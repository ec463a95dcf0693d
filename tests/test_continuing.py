"""Ladders that start from a model."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from in_process import expected_runs
from marin_train import ModelConfig, Rope, init_model, inspect_model, load_hf, load_model, save_hf
from miniature import Miniature

from experiments.errors import LadderError
from experiments.offline.byte_tokenizer import ByteTokenizer, write_byte_tokenizer
from experiments.runs import saved_model
from experiments.runs.onward import run_data
from experiments.runs.reading import Reading
from experiments.workflow import opening
from experiments.workflow.checking import run_checks
from experiments.workflow.choosing import finished_run
from experiments.workflow.plan import plan_ladder
from experiments.workflow.running import run_workflow
from experiments.workflow.walk import recall

SOURCES = """
validation_rows = 32
sources.prose = { path = "prose.jsonl", weight = 0.7, validation_share = 0.1, shard_bytes = 20_000 }
sources.code = { path = "code.jsonl", weight = 0.3, validation_share = 0.1 }
"""
ON_CODE = SOURCES.replace("weight = 0.7", "weight = 0") + 'validation = ["prose", "code"]\n'
MODEL = ModelConfig(272, 8, 1, 2, 4, 16, qk_norm=False, tie_embeddings=True, rope=Rope(100.0, None))


def write(ladder, text, name="next.toml", store="store"):
    (ladder.folder / name).write_text(f'store = "{store}"\n{text}')
    return ladder.folder / name


def workflow_of(file):
    return opening.open_workflow(file, only_to_read=True)  # Its steps then run in this process.


def run(file):
    outcome = run_workflow(workflow_of(file))
    return outcome.as_json() | {"text": "\n".join(outcome.lines())}


def save_base(folder, seed=0):
    write_byte_tokenizer(ByteTokenizer(f"{folder}-tokenizer"))
    save_hf(init_model(MODEL, seed), folder, tokenizer=f"{folder}-tokenizer", context_length=16)


@pytest.fixture(scope="module")
def with_a_folder(tmp_path_factory):
    ladder = Miniature(tmp_path_factory.mktemp("folder"))
    save_base(ladder.folder / "base")
    return ladder


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    ladder = Miniature(tmp_path_factory.mktemp("trained"))
    ladder.edit("budgets = [4e8, 1e9, 2.5e9]\ntargets = [5e9]", "targets = [{ width = 8, tokens = 1e5 }]")
    ladder.edit("validation_rows = 128", "validation_rows = 32")
    ladder.outcome = run(ladder.file)
    return ladder


@pytest.fixture
def finished(trained, tmp_path):
    ladder = Miniature(shutil.copytree(trained.folder, tmp_path / "copy"))
    ladder.outcome = trained.outcome
    return ladder


def test_a_budget_buys_tokens_of_the_bases_model(with_a_folder):
    runs = expected_runs(
        write(with_a_folder, f'init = "base"\nbudgets = [1e8, 2e8, 4e8]\ntargets = [{{ tokens = 1e5 }}]{SOURCES}')
    )
    assert {(each.model, each.seq_len) for each in runs} == {(replace(MODEL, max_positions=16), 16)}
    assert [each.flops for each in runs[:3]] == pytest.approx([1e8, 2e8, 4e8], rel=0.02)
    assert runs[3].tokens == pytest.approx(1e5, rel=0.01)


def test_a_base_is_known_by_its_content(with_a_folder):
    def fingerprint(init):
        workflow = workflow_of(write(with_a_folder, f'init = "{init}"\ntargets = [1e9]{SOURCES}'))
        (variant,) = workflow.start.variants
        return workflow.lab.trial(variant.any_run(), variant.scoring).training.fingerprint()

    shutil.copytree(with_a_folder.folder / "base", with_a_folder.folder / "copy")
    save_base(with_a_folder.folder / "other", seed=1)
    assert fingerprint("base") == fingerprint("copy") != fingerprint("other")


def test_a_hub_model_is_fetched_once_and_hashed_once(with_a_folder, tmp_path, monkeypatch):
    snapshot, fetched, hashed = shutil.copytree(with_a_folder.folder / "base", tmp_path / "snapshot"), [], []
    sha256 = saved_model._sha256
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(saved_model, "_SLOW_TO_HASH", 0)
    monkeypatch.setattr(saved_model, "_download", lambda name: fetched.append(name) or str(snapshot))
    monkeypatch.setattr(saved_model, "_sha256", lambda fs, file: hashed.append(file) or sha256(fs, file))
    first = saved_model.find_model("owner/name").step
    (snapshot / "merges.txt").write_text("What transformers fetches later.")
    assert saved_model.find_model("owner/name").step == first
    assert (fetched, len(hashed)) == (["owner/name"], len(set(hashed)))
    with open(snapshot / "model.safetensors", "ab") as weights:
        weights.write(b"!")
    assert saved_model.find_model("owner/name").step != first


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('init = "no/such/folder"\ntargets = [1e9]', "init: .*is not a model"),
        ('init = "base"\ntargets = [1e9]\ntokenizer.train = 300', "tokenizer.train: `init` brings"),
        ('init = "base"\ntargets = [1e9]\nrecipe.model = "moe"', "recipe.model: `init` brings"),
        ('init = "base"\ntargets = [{ width = 16, tokens = 1e5 }]', "has a width of 8"),
        ('init = "base"\nbudgets = [1e3, 1e8, 1e9]', "the shortest run from `init`"),
        ('init = "base"\nbudgets = [1e8, 2e8, 1e9]\nsweep.sizes = 5', "sweep.sizes"),
        ('init = "next.toml"\ntargets = [1e9]', "would start from themselves"),
        ('init = "LADDER.toml"\ntargets = [1e9]', "must be finished"),
        ("targets = [{ tokens = 1e5 }]", "with `init`, `tokens` alone"),
        ("targets = [1e12]\nsearch.max_forgetting.prose = 0.1", "nothing to forget"),
        (
            "targets = [1e12]\nsearch = {}"
            + "".join(f'\nsources.s{n} = {{ path = "a", weight = 1 }}' for n in range(50)),
            "52 sources",
        ),
    ],
    ids=range(11),
)
def test_what_cannot_work_is_refused_at_once(with_a_folder, text, message):
    with pytest.raises(LadderError, match=message):
        workflow_of(write(with_a_folder, text + SOURCES))


@pytest.mark.full
def test_a_run_goes_on_to_rows_that_its_base_has_not_read(finished):
    workflow = workflow_of(
        write(finished, f'init = "LADDER.toml"\nseeds = [0, 1]\ntargets = [{{ tokens = 2048 }}]{SOURCES}')
    )
    first, second = workflow.start.scope.expected_target_runs(workflow.start.variants[0])

    def tokens(each, start, stop):
        return run_data(each, Reading(workflow.lab)).open(16, total_rows=stop).rows(start, stop).tokens

    base, rows = first.init, first.rows
    following = tokens(base, base.rows, base.rows + 2 * rows)
    np.testing.assert_array_equal(tokens(first, 0, rows), following[:rows])
    np.testing.assert_array_equal(tokens(second, 0, rows), following[rows:])
    np.testing.assert_array_equal(tokens(replace(first, init=first), 0, rows), following[rows:])
    by_folder = replace(first, model=None, init=finished.outcome["target"]["runs"][0])
    np.testing.assert_array_equal(tokens(by_folder, 0, rows), following[:rows])


@pytest.mark.full
def test_a_token_sweep_shows_gain_and_forgetting_and_forecasts(finished):
    (finished.folder / "task.jsonl").write_text(
        "".join(
            json.dumps({"question": f"{n}+1", "choices": ["odd", "even"], "answer": n % 2}) + "\n" for n in range(8)
        )
    )
    text = """
        init = { ladder = "LADDER.toml" }
        budgets = [1e8, 2e8, 4e8]
        targets = [1.6e9]
        tasks.sums.path = "task.jsonl"
        sweep.extra_seeds = 0
        variants.plain = {}
        variants.late.stages = [{ at = 0.5, weights = { prose = 1 } }]
    """
    file = write(finished, text + ON_CODE)
    said = run(file)
    target = said["target"]
    assert target["sources"]["code"] < target["before"]["code"]
    assert target["sources"]["prose"] > target["before"]["prose"]
    assert said["mixtures"]["late"]["targets"][0]["sources"]["prose"] < target["sources"]["prose"]
    assert target["low"] < target["forecast"] < target["high"] and target["is_a_test"]
    assert set(target["tasks_before"]) == {"sums"} and "Before and after" in said["text"]
    assert "late" in said["variants"]
    assert run(file)["built"] == 0


@pytest.mark.full
def test_a_run_of_another_store_or_of_the_same_file_is_not_trained_again(finished):
    said = run(write(finished, f'init = "LADDER.toml"\ntargets = [{{ tokens = 2048 }}]{ON_CODE}', store="other"))
    assert said["trained"] == 1
    first = finished.outcome["target"]["sources"]
    assert said["target"]["before"] == pytest.approx(first)
    with finished.file.open("a") as file:
        file.write('[variants.first]\n[variants.longer]\ninit = { ladder = "LADDER.toml", run = "first" }\n')
    said = run(finished.file)
    assert said["trained"] == 1
    assert said["mixtures"]["longer"]["targets"][0]["before"] == pytest.approx(first)


@pytest.mark.full
def test_a_search_bounds_the_forgetting_and_tuning_follows(finished):
    search = "search = { flops = 4e8, runs = 8, checks = 1, max_forgetting = { prose = 0.01 } }\n"
    tune = "tune = { budgets = [1e8], max_flops = 5e8, batch = false }\nvariants.found = {}"
    said = run(write(finished, f'init = "LADDER.toml"\ntargets = [4e8]{ON_CODE}{search}{tune}'))
    target, found = said["target"], said["search"]
    assert found["max_losses"] == {"prose": pytest.approx(1.01 * target["before"]["prose"])}
    assert found["given_losses"]["prose"] > found["max_losses"]["prose"] >= found["losses"]["prose"]
    assert target["sources"]["code"] < target["before"]["code"]
    assert said["tuning"]["found"]


@pytest.mark.full
def test_a_longer_context_is_scored_by_position_exported_and_fine_tuned(with_a_folder, tmp_path):
    recipe = "recipe = { seq_len = 64, rope_theta = 1000 }"
    file = write(with_a_folder, f'init = "base"\ntargets = [{{ tokens = 4096 }}]\n{recipe}{SOURCES}')
    workflow = workflow_of(file)
    assert len(plan_ladder(workflow, recall(workflow)).runs) == 1
    assert not run_checks(workflow)[0].problems
    said = run(file)
    stretches = [each for each in said["target"]["by_position"] if each["source"] == "code"]
    assert [(each["start"], each["stop"]) for each in stretches] == [(0, 8), (8, 16), (16, 32), (32, 64)]
    assert len({each["loss"] for each in stretches}) == 4 and "Loss by position" in said["text"]
    workflow.lab.export(finished_run(workflow, None), str(tmp_path / "export"))
    exported = load_hf(tmp_path / "export")
    assert (exported.config.max_positions, exported.config.rope) == (64, Rope(1000.0, None))
    np.testing.assert_array_equal(exported.embedding, load_model(said["target"]["runs"][0]).embedding)

    chats = [
        {"messages": [{"role": "user", "content": f"{n}"}, {"role": "assistant", "content": "y"}]} for n in range(40)
    ]
    (tmp_path / "chats.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in chats))
    options = "--seq-len", 48, "--epochs", 1, "--max-new-tokens", 4, "--json"
    tuned = json.loads(with_a_folder.delphi("sft", tmp_path / "chats.jsonl", "--model", file, *options).stdout)
    assert inspect_model(tuned["model"]).context_length == 64
    assert with_a_folder.delphi("chat", file, "--max-new-tokens", 2, input="1\n").returncode == 0
