"""What makes a finished step stale, and rebuilding or accepting it."""

import os
import shutil
from collections import OrderedDict

import pytest
from marin_steps import ArtifactStep, StepError, StepRunner, step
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


def chain(source, length, first=concatenate):
    steps = [text_step("s0", ArtifactStep.adopt("raw", "1", source), run=first)]
    for index in range(1, length):
        steps.append(text_step(f"s{index}", steps[-1]))
    return steps


@pytest.mark.parametrize("deleted", [[], [0], [1], [0, 1], range(9)])
@pytest.mark.parametrize("settle", ["rebuild", "accept"])
def test_changed_data_makes_all_below_it_stale_with_or_without_the_steps_between(runner, tmp_path, deleted, settle):
    source = tmp_path / "in.txt"
    source.write_text("old")
    steps = chain(source, max(deleted, default=1) + 2)
    runner.run(steps)
    for name in ["raw", *(f"s{index}" for index in deleted)]:
        shutil.rmtree(f"{runner.prefix}/{name}")
    source.write_text("new")
    assert runner.plan(steps[-1:])[-1].state == "stale"
    with pytest.raises(StepError, match=f"{steps[-1]}.*raw@1"):
        StepRunner(runner.prefix, on_stale="error").run(steps[-1:])
    assert not StepRunner(runner.prefix, on_stale=settle).run(steps[-1:]).stale
    assert output(steps[-1], runner).startswith("new" if settle == "rebuild" else "old")
    assert not runner.run(steps[-1:]).stale


def test_deleting_steps_and_pinning_the_same_data_anew_makes_nothing_stale(runner, tmp_path):
    (tmp_path / "in.txt").write_text("same")
    steps = chain(tmp_path / "in.txt", 3)
    runner.run(steps)
    for name in "raw", "s0", "s1":
        shutil.rmtree(f"{runner.prefix}/{name}")
    summary = runner.run(steps[-1:])
    assert (names(summary.built), summary.stale) == (["raw"], ())


def test_edited_code_of_a_deleted_step_is_noticed_and_costs_only_that_step_if_it_is_harmless(runner, tmp_path):
    (tmp_path / "in.txt").write_text("text")
    runner.run(chain(tmp_path / "in.txt", 2))
    shutil.rmtree(f"{runner.prefix}/s0")
    last = chain(tmp_path / "in.txt", 2, first=lambda config: concatenate(config))[-1]
    assert runner.run([last]).stale[0].reasons == ("the code of s0@1, which it was made from, has changed",)
    summary = StepRunner(runner.prefix, on_stale="rebuild").run([last])
    assert (names(summary.built), summary.stale) == (["s0"], ())
    shutil.rmtree(f"{runner.prefix}/s0")
    assert not runner.run([last]).stale


def test_steps_that_are_stale_for_one_cause_share_a_line_that_names_the_flags(runner, capsys):
    runner.run([text_step(f"s{index}") for index in range(20)])
    edited = [text_step(f"s{index}", run=write_with_logs) for index in range(20)]
    capsys.readouterr()
    assert len(StepRunner(runner.prefix, on_stale="serve").run(edited).stale) == 20
    assert not capsys.readouterr().err
    runner.run(edited)
    _, *causes, remedy = capsys.readouterr().err.splitlines()
    assert all(line.startswith("  s0@1, s1@1, s2@1, and 17 more: ") for line in causes) and 0 < len(causes) <= 6
    assert "--stale accept" in remedy and "--stale rebuild" in remedy


@step
def rewrite(text, rules):
    for old, new in rules.items():
        text = text.replace(old, new)
    return text


def test_an_ordered_dict_counts_by_its_order_and_a_reordered_dict_is_pointed_out(runner, capsys):
    rules = [("a", "b"), ("b", "c")]
    forward, backward = rewrite("a", OrderedDict(rules)), rewrite("a", OrderedDict(reversed(rules)))
    runner.run([forward, backward])
    assert (runner.result(forward), runner.result(backward)) == ("c", "b")
    plain = rewrite("a", dict(reversed(rules)))
    assert plain == rewrite("a", dict(rules)) == forward
    assert not runner.run([plain]).stale
    assert "config['rules'] had its keys in another order" in capsys.readouterr().err
    runner.accept([plain])
    StepRunner(runner.prefix).run([plain])
    assert not capsys.readouterr().err


def test_two_orders_of_a_dict_in_one_graph_are_pointed_out(runner, capsys):
    runner.run([rewrite("a", {"a": "b", "b": "c"}), rewrite("a", {"b": "c", "a": "b"})])
    assert "rewrite@1: config['rules'] is also given with its keys in another order" in capsys.readouterr().err
