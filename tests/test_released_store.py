"""A ladder and its fine-tuning as release e879d6b stored them. `run.json` and `sft.json` are what that release said."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest
from in_process import run
from miniature import Miniature

ARCHIVE = Path(__file__).parent / "stored/ladder-e879d6b.tar.xz"
SFT = ["--seq-len", 96, "--prompts", 2, "--max-new-tokens", 8, "--json"]


@pytest.fixture
def released(tmp_path):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path / "released", filter="data")
    return Miniature(tmp_path / "released")


def weights(ladder):
    """When each file of each checkpoint was written."""
    return {path: path.stat().st_mtime_ns for path in ladder.store.rglob("checkpoints/**/*") if path.is_file()}


def test_it_trains_nothing_and_gives_the_same_result(released):
    before, said = weights(released), json.loads((released.folder / "run.json").read_text())
    outcome = released.run()
    assert (outcome["trained"], weights(released)) == (0, before)
    assert outcome["budgets"] == [pytest.approx(budget, rel=1e-6) for budget in said["budgets"]]
    assert outcome["target"]["observed"] == said["target"]["observed"]
    assert outcome["target"]["runs"] == [str(released.folder / run) for run in said["target"]["runs"]]
    for key in "forecast", "low", "high":
        assert outcome["target"][key] == pytest.approx(said["target"][key], rel=1e-4)


def test_its_runs_give_each_sources_score_and_serve_other_validation(released):
    before, target = weights(released), run(released)["target"]
    assert sum(target["sources"].values()) / 2 == pytest.approx(target["observed"])
    released.edit("validation_rows = 64", 'validation = ["prose"]')
    outcome = run(released, until="forecast")
    assert (outcome["trained"], weights(released)) == (0, before)


def test_it_opens_without_its_text_and_caches(released):
    for path in released.folder.glob("*.jsonl"):
        path.unlink()
    shutil.rmtree(released.store / "tokens")
    said = json.loads((released.folder / "run.json").read_text())
    assert run(released)["target"]["observed"] == said["target"]["observed"]


def test_its_fine_tuning_is_served(released):
    before, said = weights(released), json.loads((released.folder / "sft.json").read_text())
    done = released.delphi("sft", released.folder / "chats.jsonl", "--model", released.file, *SFT)
    outcome = json.loads(done.stdout)
    assert weights(released) == before
    assert outcome["model"] == str(released.folder / said["model"])
    assert said["tuned"].items() <= outcome["tuned"].items()
