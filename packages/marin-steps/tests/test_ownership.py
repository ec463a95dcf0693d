"""Nothing that a step did not write is deleted or overwritten, and costly output is never thrown away unasked."""

import dataclasses
import json
import os
import shutil
import sys
from pathlib import Path

import pytest
from marin_steps import ArtifactStep, LocalWorkers, StepError, StepRunner, step
from toys import TESTS, concatenate, names, output, read, text_step, write, write_noise


def contents(folder):
    return {path.read_text() for path in Path(folder).rglob("*") if path.is_file()}


def write_with_log(config):
    assert not StepRunner(config["out"])._store.files.entries(config["out"])
    write_noise(config)
    write(f"{config['out']}/logs/own.log", os.urandom(8).hex())


@pytest.mark.parametrize("accept", [False, True])
def test_a_users_files_stay_where_they_are_and_never_cause_a_rebuild(any_prefix, accept):
    run = text_step("run", run=write_with_log, volatile=["*.log"])
    runner, folder = StepRunner(any_prefix, on_stale="rebuild"), run.path(any_prefix)
    runner.run([run])
    first = output(run, runner)
    mine = {f"{folder}/{name}": name for name in ("notes.txt", "export/model.json", "logs/mine.log")}
    for path in mine:
        write(path, "draft")
    if accept:
        runner.accept([run])
    assert not runner.run([run]).built
    for path, text in mine.items():
        write(path, text)
    summary = runner.run([run])
    assert (summary.built, summary.stale, output(run, runner)) == ((), (), first)
    summary = runner.run([], rebuild=[run])
    assert (names(summary.built), summary.stale) == (["run"], ())
    assert output(run, runner) != first
    assert {path: read(path) for path in mine} == mine
    assert [each.left_because for each in runner.garbage([run])] == []
    deleted, left = runner.garbage([text_step("other", run=write_with_log)], delete=True)
    assert (deleted.size, left.left_because[:31]) == (32, "it is not known to have written")
    assert {f"{folder}/{name}" for name in runner._store.files.entries(folder)} == mine.keys()


def test_a_new_folder_of_many_files_is_named_once(runner):
    runner.run([run := text_step("run")])
    for name in "export/a", "export/deep/b", "notes/today":
        write(f"{run.path(runner.prefix)}/{name}", "mine")
    (entry,) = runner.plan([run])
    assert [reason.partition(run._key)[2] for reason in entry.reasons] == ["/export/ is new", "/notes/today is new"]


def write_more(config):
    concatenate(config)
    write(f"{config['out']}/notes.txt", "the step's")


def test_a_rebuild_keeps_an_edited_file_a_file_in_its_way_and_all_behind_a_link(runner, tmp_path):
    run = text_step("run")
    runner.run([run])
    folder = Path(run.path(runner.prefix))
    write(f"{tmp_path}/far/file", "far")
    (folder / "link").symlink_to(tmp_path / "far")
    (folder / "out.txt").write_text("edited")
    (folder / "notes.txt").write_text("mine")
    runner.run([], rebuild=[text_step("run", run=write_more)])
    assert (folder / "link/file").read_text() == "far"
    assert {"edited", "mine", "the step's", "run"} <= contents(runner.prefix)
    runner.garbage([text_step("other")], delete=True)
    assert {"edited", "mine"} <= contents(runner.prefix) and contents(tmp_path / "far") == {"far"}


def fail_once(config):
    os.mkdir(f"{config['out']}/empty")
    write(f"{config['out']}/out.txt", os.environ.get("TOY_FAILS", "done"))
    assert "TOY_FAILS" not in os.environ


def test_after_a_failure_only_what_the_attempt_wrote_is_deleted(runner, monkeypatch):
    run = text_step("run", run=fail_once)
    with monkeypatch.context() as patch, pytest.raises(StepError):
        patch.setenv("TOY_FAILS", "half")
        runner.run([run])
    write(f"{run.path(runner.prefix)}/notes.txt", "mine")
    runner.run([run])
    assert {"mine", "half", "done"} & contents(runner.prefix) == {"mine", "done"}


def fail_until_mended(config):
    concatenate(config)
    if how := os.environ.get("TOY_FAILS"):
        raise KeyboardInterrupt if how == "stop" else ValueError
    write(f"{config['out']}/late", "the step's")


@pytest.mark.parametrize("how", ["raise", "stop"])
def test_a_file_added_before_a_step_resumes_never_becomes_its_own(any_prefix, monkeypatch, how):
    runner, run = StepRunner(any_prefix), text_step("run", run=fail_until_mended, resumable=True)
    folder = run.path(any_prefix)
    for name in "notes", "late":
        with monkeypatch.context() as patch, pytest.raises((StepError, KeyboardInterrupt)):
            patch.setenv("TOY_FAILS", how)
            runner.run([run])
        write(f"{folder}/{name}", "mine")
    assert runner.garbage([text_step("other")])[0].size == len("run")
    assert not runner.run([run]).stale
    write(f"{folder}/notes", "edited")
    assert not runner.run([run]).built
    runner.run([], rebuild=[run])
    runner.garbage([text_step("other", run=fail_until_mended)], delete=True)
    assert (runner._store.files.entries(folder), read(f"{folder}/notes")) == ({"notes"}, "edited")


@pytest.mark.parametrize("harm", [lambda text: "", lambda text: text.replace("0.25", "0.35"), None])
def test_a_damaged_record_is_named_and_costs_nothing(any_prefix, capsys, harm):
    runner, loss = StepRunner(any_prefix), step(lambda: 0.25, name="loss")()
    runner.run([loss])
    for suffix in "record.json", "record.spare", "record.json":
        path = runner._store.sidecar(loss._key, suffix)
        write(path, harm(read(path))) if harm else runner._store.files.remove(path)
        assert runner.result(loss) == 0.25
        assert not StepRunner(any_prefix).run([loss]).built
        assert path in capsys.readouterr().err or (harm, suffix) == (None, "record.spare")


def test_a_record_may_be_laid_out_anew(runner, capsys):
    runner.run([text_step("a")])
    for path in Path(runner.prefix).glob("a/.steps/*.record.*"):
        path.write_text(json.dumps(json.loads(path.read_text()), indent=2))
    assert not runner.run([text_step("a")]).built
    assert "damaged" not in capsys.readouterr().err


def test_an_output_that_has_lost_both_copies_of_its_record_is_set_aside(any_prefix, capsys):
    runner, run = StepRunner(any_prefix), text_step("run", run=write_noise)
    runner.run([run])
    first = output(run, runner)
    for suffix in "record.json", "record.spare":
        write(runner._store.sidecar(run._key, suffix), "")
    assert "record.json is damaged" in runner.run([run]).built[0].reasons[0]
    aside = runner._store.sidecar(run._key, "aside1")
    assert aside in capsys.readouterr().err
    runner.garbage([text_step("other")], delete=True)
    assert read(f"{aside}/out.txt") == first


def shards(folder, trusts_marker, output_path):
    if trusts_marker and os.path.exists(f"{output_path}/done"):
        return
    for name in "a", "b", "c", "done":
        if not os.path.exists(f"{output_path}/{name}"):
            Path(output_path, name).write_text(name * 9)
            with open(f"{folder}/work", "a") as work:
                work.write(name[0])


@pytest.mark.parametrize(("trusts_marker", "work"), [(False, "b"), (True, "abcd")])
def test_a_step_that_resumes_makes_only_a_damaged_file_again_if_it_can(runner, tmp_path, trusts_marker, work):
    cache = step(shards, resumable=True)(str(tmp_path), trusts_marker)
    runner.run([cache])
    folder = Path(cache.path(runner.prefix))
    before = contents(folder)
    (folder / "b").write_text("edited")
    (folder / "notes").write_text("mine")
    assert not runner.run([cache]).stale
    assert (tmp_path / "work").read_text() == "abcd" + work
    assert contents(folder) == {*before, "mine"}
    assert "edited" in contents(runner.prefix)
    assert not runner.run([cache]).built


def write_two(config):
    concatenate(config)
    write(f"{config['out']}/same", "same each time")
    write(f"{config['out']}/weights", os.urandom(8).hex())


def test_of_a_damaged_output_only_what_was_made_again_is_deleted(runner):
    run = text_step("run", run=write_two)
    runner.run([run])
    weights = read(f"{run.path(runner.prefix)}/weights")
    write(f"{run.path(runner.prefix)}/out.txt", "edited")
    runner.run([run])
    assert contents(runner._store.sidecar(run._key, "aside1")) == {"edited", weights}


def copy_text(source, output_path):
    shutil.copy(Path(source, "in.txt"), output_path)


@pytest.mark.parametrize("folder", ["notes::v2", "exp[1]", "a*?b #1", "./s3://x"])
def test_a_local_path_is_only_a_path(tmp_path, monkeypatch, folder):
    monkeypatch.chdir(tmp_path)
    Path(folder, "corpus").mkdir(parents=True)
    Path(folder, "corpus/in.txt").write_text("text")
    Path("notes").write_text("mine")
    copied = step(copy_text)(ArtifactStep.adopt("raw", "1", f"{folder}/corpus", files="*.txt"))
    with LocalWorkers(1) as backend:
        runner = StepRunner(f"{folder}/store", backend)
        runner.run([copied])
        runner.run([], rebuild=[copied])
    assert Path(runner.result(copied), "in.txt").read_text() == "text"
    assert (sorted(os.listdir()), Path("notes").read_text()) == (sorted([Path(folder).parts[0], "notes"]), "mine")


def test_garbage_leaves_nested_stores_and_the_steps_of_other_or_unknown_owners(tmp_path):
    def left(runner, keep, **options):
        return {each.key.partition("/")[0]: each.left_because for each in runner.garbage(keep, True, **options)}

    inner = StepRunner(tmp_path / "inner")
    inner.run([text_step("deep/a"), text_step("b")])
    mine, theirs = StepRunner(tmp_path, owner="mine"), StepRunner(tmp_path, owner="theirs")
    mine.run([text_step("old"), text_step("shared"), text_step("kept")])
    theirs.run([text_step("shared")])
    StepRunner(tmp_path).run([text_step("unclaimed")])
    (claim,) = (path for path in tmp_path.glob(".steps/*.claim.json") if "unclaimed" in path.read_text())
    claim.unlink()
    StepRunner(tmp_path).run([text_step("scripted")])
    assert left(mine, [text_step("kept")]) == {
        "inner": "it is another store",
        "old": None,
        "shared": "it is used by theirs",
        "scripted": f"it is used by {os.path.realpath(sys.modules['__main__'].__file__)}",
        "unclaimed": "it is not known who uses it (--unclaimed, or unclaimed=True, deletes it anyway)",
    }
    found = left(mine, [text_step("kept")], owners=["theirs"], unclaimed=True)
    assert [name for name, why in found.items() if why is None] == ["shared", "unclaimed"]
    assert not inner.run([text_step("deep/a"), text_step("b")]).built
    assert not mine.run([text_step("kept")]).built
    next(tmp_path.glob(".steps/*.claim.json")).write_text("{}")
    with pytest.raises(StepError, match=r"claim\.json is damaged"):
        mine.garbage([], delete=True)


@pytest.fixture
def released(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(TESTS / "stored")
    import pipeline_v1

    runner = StepRunner(shutil.copytree(TESTS / "stored/store-v1", tmp_path / "store"))
    words = pipeline_v1.build(TESTS / "stored/hamlet.txt")[1]
    return runner, words, Path(runner._store.record_path(words._key))


def test_a_changed_digit_in_a_record_of_version_1_is_found(released):
    runner, words, path = released
    path.write_text(path.read_text().replace('"count": 6', '"count": 7'))
    with pytest.raises(StepError, match=r"record\.json is damaged"):
        runner.result(words)
    runner.run([words])
    assert runner.result(words).count == 6


def test_a_file_that_version_1_accepted_is_known_to_be_the_users(released):
    runner, words, path = released
    notes, record = Path(words.path(runner.prefix), "notes.txt"), runner._store.read(words._key)
    record.files["notes.txt"] = {"size": 5, "sha256": "0" * 64, "stamp": ""}
    accepted = [{"at": record.finished, "reasons": [f"/moved/{words._key}/notes.txt is new"]}]
    digest = dataclasses.replace(record).digest
    path.write_text(
        json.dumps(json.loads(path.read_text()) | {"files": record.files, "accepted": accepted, "digest": digest})
    )
    notes.write_text("edited since")
    assert not runner.run([words]).built
    runner.run([], rebuild=[words])
    assert notes.read_text() == "edited since"
