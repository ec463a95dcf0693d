"""Stores as the releases e879d6b and 3aafdf7 wrote them. The JSON beside each is what that release said of it."""

import json
import runpy
import shutil
import tarfile
from pathlib import Path

import pytest
from click.testing import CliRunner
from in_process import run
from marin_steps import StepRunner
from marin_steps.migration import Migration
from miniature import Miniature

from experiments.cli import main
from experiments.errors import LadderError
from experiments.migrate import migrate_store
from experiments.migrate.store import _own_code
from experiments.runs.migrated import Migrated
from experiments.workflow.opening import steps_of

SFT = ["--seq-len", 96, "--prompts", 2, "--max-new-tokens", 8, "--json"]


def unpack(release, folder):
    with tarfile.open(Path(__file__).parent / f"stored/ladder-{release}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return Miniature(folder)


def weights(ladder):
    """When each file of each checkpoint was written."""
    return {path: path.stat().st_mtime_ns for path in ladder.store.rglob("checkpoints/**/*") if path.is_file()}


def said(ladder, name):
    return json.loads((ladder.folder / f"{name}.json").read_text())


def beside(ladder, name):
    """Another ladder file on the same store."""
    other = Miniature(ladder.folder)
    other.file = ladder.folder / f"{name}.toml"
    return other


def delphi(*arguments, **options):
    return CliRunner().invoke(main, list(map(str, arguments)), **options)


@pytest.fixture
def first(tmp_path):
    return unpack("e879d6b", tmp_path / "first")


@pytest.fixture(scope="module")
def second(tmp_path_factory):
    """Migrated by a command that was killed twice on its way. Its runs of width 24 have lost their weights."""
    ladder = unpack("3aafdf7", tmp_path_factory.mktemp("second"))
    before = weights(ladder)
    for owner, part in (Migration, "accept_code"), (Migrated, "write"):
        with pytest.MonkeyPatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(owner, part, lambda *_: 1 / 0)
            migrate_store(str(ladder.store))
        assert "delphi migrate" in delphi("plan", ladder.file).stderr
    ladder.told = delphi("migrate", ladder.store).stdout
    assert weights(ladder) == before
    return ladder


@pytest.mark.parametrize("command", ["run", "plan", "chat"])
def test_other_commands_meet_an_old_store_with_one_line(first, command):
    result = delphi(command, first.file)
    assert result.exit_code == 1
    (line,) = result.stderr.splitlines()
    assert f"`delphi migrate {first.store}`" in line


def test_it_says_what_the_new_defaults_will_change(second):
    assert all(words in second.told for words in ("64 finished runs and 1 interrupted", "--rescore", "tune = false"))


@pytest.mark.parametrize("name", ["LADDER", "STAGES", "STUDIES"])
def test_a_ladder_trains_nothing_and_gives_the_same_result(second, name):
    before, old = weights(second), said(second, f"said/{name}")
    outcome = run(beside(second, name))
    assert (outcome["trained"], outcome["stale"], weights(second)) == (0, 0, before)
    for variant, then in old["mixtures"].items():
        (target,), (now,) = then["targets"], outcome["mixtures"][variant]["targets"]
        assert (now["observed"], now["sources"]) == (target["observed"], target["sources"])
        assert now["forecast"] == (target["forecast"] and pytest.approx(target["forecast"], rel=1e-4))
    assert outcome["tuning"] == old["tuning"]
    assert (outcome["search"] or {}).get("weights") == (old["search"] or {}).get("weights")
    assert any("were not checked" in warning for warning in outcome["warnings"])


def test_a_new_question_about_the_last_stage_finds_the_old_trunk(second):
    ladder = beside(second, "BRANCH")
    ladder.file.write_text((second.folder / "STAGES.toml").read_text().replace("code = 3 }", "code = 5 }"))
    outcome = run(ladder)
    assert (outcome["trained"], [name for name in outcome["new"] if name.startswith("trunks/")]) == (1, [])


def test_an_interrupted_run_resumes(second):
    (old_log,) = second.store.glob("runs/8.4288e09-d8-s0/*/metrics.jsonl")
    (folder,) = run(beside(second, "INTERRUPTED"))["target"]["runs"]
    # The log holds speeds, so training those steps again would give other lines.
    assert Path(folder, "metrics.jsonl").read_text().splitlines()[:400] == old_log.read_text().splitlines()[:400]


@pytest.mark.full
def test_a_run_answers_to_its_old_name_and_fingerprint(second, tmp_path):
    twins = list(second.records("runs/4.20766e08-d8-s0").values())
    assert len(twins) == 3, "Two of them are now one run."
    for index, wanted in enumerate(["annealed/4.20766e08-d8-s0", *(record["fingerprint"][:12] for record in twins)]):
        result = delphi("export", second.folder / "STAGES.toml", tmp_path / str(index), "--run", wanted)
        assert result.exit_code == 0, result.output


def test_a_scripts_runs_and_its_own_step_are_served(second, capsys):
    runpy.run_path(str(second.folder / "script.py"), run_name="__main__")
    assert json.loads(capsys.readouterr().out) == said(second, "said/script") | {"built": 0}


@pytest.mark.full
def test_the_fine_tuning_is_served_and_is_the_ladders_chat_model(second):
    before, old = weights(second), said(second, "said/sft")
    assert old["model"] in delphi("chat", second.file, input="").stderr
    done = second.delphi("sft", second.folder / "chats.jsonl", "--model", second.file, "--run", "baseline", *SFT)
    outcome = json.loads(done.stdout)
    assert (weights(second), outcome["model"]) == (before, str(second.folder / old["model"]))
    assert outcome["tuned"].items() <= old["tuned"].items()


@pytest.mark.full
def test_garbage_collection_keeps_the_old_folders_that_a_ladder_wants(second):
    wanted = run(second)["target"]["runs"][0]
    garbage = StepRunner(second.store, owner="/tmp/ladder/LADDER.toml").garbage(
        steps_of(str(second.file), str(second.store))
    )
    doomed = [each.key for each in garbage if not each.left_because]
    assert not [key for key in doomed if key.startswith("runs/")]
    assert Path(wanted, "checkpoints").exists()


def test_the_first_releases_runs_are_checked_for_leaks_and_none_is_trained(first):
    before, old = weights(first), said(first, "run")
    migrate_store(str(first.store))
    outcome = run(first)
    assert (outcome["trained"], weights(first)) == (0, before)
    assert outcome["target"]["runs"] == [str(first.folder / each) for each in old["target"]["runs"]]
    assert (outcome["leaked"]["prose"]["left_out"], outcome["warnings"]) == (0, [])
    assert outcome["target"]["observed"] == old["target"]["observed"]


@pytest.mark.full
def test_lost_aliases_are_made_again_as_they_were(second, tmp_path):
    store = shutil.copytree(second.store, tmp_path / "store")
    before = json.loads((store / ".steps/aliases.json").read_text())
    for file in store.glob(".steps/aliases.*"):
        file.unlink()
    migrate_store(str(store))
    assert json.loads((store / ".steps/aliases.json").read_text())["aliases"].items() >= before["aliases"].items()


def test_an_interrupted_run_is_known_by_the_code_of_its_own_classes(tmp_path):
    runs = [step for step in Migration(unpack("3aafdf7", tmp_path).store).steps() if step.name == "runs/2e08-d2-s0"]
    (own,) = [step for step in runs if step.config["fields"]["candidate"]["dataclass"] == "Design"]
    (digest,) = own.config["fields"]["candidate"]["fields"]["own_code"]["tuple"]
    assert digest in _own_code(own)


def test_a_new_task_is_checked_for_leaks_though_the_old_scores_are_kept(second):
    texts = [json.loads(line)["text"] for line in (second.folder / "prose.jsonl").read_text().splitlines()[:8]]
    items = [{"context": text[:-5], "choices": [text[-5:], " else"], "answer": 0} for text in texts]
    (second.folder / "seen.jsonl").write_text("\n".join(map(json.dumps, items)))
    ladder = beside(second, "TASK")
    ladder.file.write_text((second.folder / "STAGES.toml").read_text() + '[tasks.seen]\npath = "seen.jsonl"\n')
    with pytest.raises(LadderError, match=r"tasks\.seen: the training text holds"):
        run(ladder)


@pytest.mark.full
def test_with_rescore_the_kept_scores_are_checked(second, tmp_path):
    ladder = beside(Miniature(shutil.copytree(second.folder, tmp_path / "copy")), "STAGES")
    assert "keeps its old scores" in delphi("migrate", ladder.store).stdout
    assert "keeps its old scores" not in delphi("migrate", ladder.store, "--rescore").stdout
    outcome = run(ladder)
    assert (outcome["trained"], set(outcome["leaked"]), outcome["warnings"]) == (0, {"prose", "code"}, [])


@pytest.mark.full
def test_the_first_releases_store_opens_without_its_text_and_caches(first):
    for path in first.folder.glob("[pc]*e.jsonl"):
        path.unlink()
    shutil.rmtree(first.store / "tokens")
    migrate_store(str(first.store))
    target, old = run(first)["target"], said(first, "run")["target"]
    assert [target[key] for key in ("observed", "forecast")] == [old[key] for key in ("observed", "forecast")]
    assert sum(target["sources"].values()) / 2 == pytest.approx(target["observed"])


@pytest.mark.full
def test_the_first_releases_fine_tuning_is_served_though_the_defaults_have_changed(first):
    before, old = weights(first), said(first, "sft")
    migrate_store(str(first.store))
    outcome = json.loads(first.delphi("sft", first.folder / "chats.jsonl", "--model", first.file, *SFT).stdout)
    assert (weights(first), outcome["model"]) == (before, str(first.folder / old["model"]))
    assert outcome["tuned"] == old["tuned"]
