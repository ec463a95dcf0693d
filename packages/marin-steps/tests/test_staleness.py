"""What makes a finished step stale, and rebuilding or accepting it."""

import os
import shutil

import pytest
from marin_steps import StepError, StepRunner
from toys import Timed, concatenate, names, output, text_step, write, write_noise


def test_an_input_that_is_rebuilt_differently_marks_its_consumers_stale(runner, capsys):
    noise = text_step("noise", run=write_noise)
    old, new = text_step("old", noise), text_step("new", noise)
    runner.run([old])
    shutil.rmtree(noise.path(runner.prefix))
    (stale,) = runner.run([old, new]).stale
    assert (stale.name, stale.reasons) == ("old", ("input noise@1 now has other content than this step read",))
    assert "input noise@1 now has other content" in capsys.readouterr().err
    with pytest.raises(StepError, match="old@1"):
        StepRunner(runner.prefix, on_stale="error").run([old])
    assert names(runner.accept([old, new])) == ["old"]
    assert not runner.run([old]).stale
    summary = runner.run([old], rebuild=[noise])
    assert (names(summary.built), names(summary.stale)) == (["noise"], ["old"])
    assert not runner.run([], rebuild=[old]).stale
    assert output(old, runner) == output(noise, runner) + "old"


def write_with_logs(config):
    concatenate(config)
    for name in "metrics.jsonl", "checkpoints/step-1/state":
        write(f"{config['out']}/{name}", os.urandom(8).hex())
    return Timed(1.5, os.urandom(8).hex())


def test_volatile_files_and_fields_stay_out_of_the_digest(runner):
    train = text_step("train", run=write_with_logs, volatile=("*.jsonl", "checkpoints/step-*"))
    report = text_step("report", train)
    runner.run([report])
    first = runner.result(train)
    assert not runner.run([report], rebuild=[train]).stale
    assert runner.result(train) != first
    shutil.rmtree(f"{train.path(runner.prefix)}/checkpoints")
    assert not runner.run([train]).built


def test_a_foreign_file_marks_a_step_stale_and_destroys_nothing(runner):
    a = text_step("a")
    runner.run([a])
    write(f"{a.path(runner.prefix)}/.DS_Store", "")
    assert not runner.run([a]).stale
    write(f"{a.path(runner.prefix)}/notes.txt", "mine")
    summary = runner.run([a])
    assert not summary.built
    assert summary.stale[0].reasons[0].endswith("notes.txt is new")
    runner.accept([a])
    assert not runner.run([a]).stale


def write_constant(config):
    write(f"{config['out']}/out.txt", "constant")


def test_rebuilding_stale_steps_goes_on_while_outputs_change_and_builds_each_once(runner, capsys):
    def graph(first):
        a = text_step("a", run=first)
        constant = text_step("constant", text_step("b", a), run=write_constant)
        needs_deleted = text_step("joined", text_step("b", a), text_step("deleted"))
        return [text_step("unaffected", constant), text_step("last", needs_deleted)]

    runner.run(graph(concatenate))
    shutil.rmtree(f"{runner.prefix}/deleted")
    steps = graph(write_noise)
    summary = StepRunner(runner.prefix, on_stale="rebuild").run([*steps, text_step("new", steps[1])])
    assert names(summary.built) == ["a", "b", "constant", "deleted", "joined", "last", "new"]
    assert capsys.readouterr().err.count(" started: ") == 7
    assert (names(summary.cached), summary.stale) == (["unaffected"], ())
    assert output(steps[1], runner) == output(text_step("a"), runner) + "bdeletedjoinedlast"


def test_accepting_stale_steps_keeps_their_outputs(runner):
    runner.run([text_step("b", text_step("a"))])
    steps = [text_step("b", text_step("a", run=write_noise))]
    summary = StepRunner(runner.prefix, on_stale="accept").run(steps)
    assert (summary.built, summary.stale, output(steps[0], runner)) == ((), (), "ab")
    assert not StepRunner(runner.prefix, on_stale="accept").run(steps, rebuild=[text_step("a", run=write_noise)]).stale
    assert not runner.run(steps).stale
