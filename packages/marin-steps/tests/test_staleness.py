"""What makes a finished step stale, and rebuilding or accepting it."""

import os
import shutil
from collections import OrderedDict

import pytest
from marin_steps import ArtifactStep, StaleError, StepError, StepRunner, step
from toys import Timed, concatenate, names, output, text_step, write, write_noise


def test_an_input_that_is_rebuilt_differently_marks_its_consumers_stale(lenient, capsys):
    noise = text_step("noise", run=write_noise)
    old, new = text_step("old", noise), text_step("new", noise)
    lenient.run([old])
    shutil.rmtree(noise.path(lenient.prefix))
    (stale,) = lenient.run([old, new]).stale
    assert (stale.name, stale.reasons) == ("old", ("input noise@1 now has other content than this step read",))
    assert "input noise@1 now has other content" in capsys.readouterr().err
    with pytest.raises(StepError, match="old@1"):
        StepRunner(lenient.prefix, on_stale="error").run([old])
    assert names(lenient.accept([old, new])) == ["old"]
    assert not lenient.run([old]).stale
    summary = lenient.run([old], rebuild=[noise])
    assert (names(summary.built), names(summary.stale)) == (["noise"], ["old"])
    assert not lenient.run([], rebuild=[old]).stale
    assert output(old, lenient) == output(noise, lenient) + "old"


def test_by_default_a_stale_step_stops_the_run_before_anything_is_built(runner):
    runner.run([text_step("a")])
    steps = [text_step("other"), text_step("b", text_step("a", run=write_noise))]
    for call in runner.check, runner.run:
        with pytest.raises(StaleError, match=r"--stale rebuild.*--stale accept") as raised:
            call(steps)
        (entry,) = raised.value.entries
        assert (entry.name, "toys" in entry.changed_modules, entry.has_other_reasons) == ("a", True, False)
    assert not any(map(runner.has, steps))


def test_nothing_is_built_on_a_step_that_turns_stale_during_the_run(runner):
    noise = text_step("noise", run=write_noise)
    old = text_step("old", noise)
    runner.run([old])
    shutil.rmtree(noise.path(runner.prefix))
    with pytest.raises(StaleError) as raised:
        runner.run([new := text_step("new", noise, old)])
    assert [(entry.name, entry.has_other_reasons) for entry in raised.value.entries] == [("old", True)]
    assert names(raised.value.summary.built) == ["noise"] and not runner.has(new)


@pytest.mark.parametrize("on_stale", ["error", "warn", "serve", "rebuild"])
def test_a_cheap_step_is_rebuilt_unasked_and_so_are_the_cheap_ones_below_it(runner, on_stale):
    def graph(fit):
        report = text_step("report", text_step("fit", run=fit, cheap=True), cheap=True)
        return [text_step("costly", text_step("constant", report, run=write_constant, cheap=True))]

    runner.run(graph(concatenate))
    runner = StepRunner(runner.prefix, on_stale=on_stale)
    assert [entry.state for entry in runner.plan(graph(write_noise))] == ["build", "cached", "cached", "cached"]
    summary = runner.run(graph(write_noise))
    assert (names(summary.built), summary.stale) == (["constant", "fit", "report"], ())


def write_half(config):
    write(f"{config['out']}/half.txt", "old")
    raise ValueError("Cut short.")


@pytest.mark.parametrize("on_stale", ["rebuild", "accept"])
def test_an_output_that_other_code_began_is_resumed_only_if_that_is_accepted(runner, on_stale):
    with pytest.raises(StepError, match="Cut short"):
        runner.run([text_step("a", run=write_half, resumable=True)])
    edited = text_step("a", resumable=True)
    with pytest.raises(StaleError, match=r"a@1: .*code"):
        runner.run([edited])
    StepRunner(runner.prefix, on_stale=on_stale).run([edited])
    assert os.path.exists(f"{runner.path(edited)}/half.txt") == (on_stale == "accept")
    assert not runner.run([edited]).built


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


def test_a_foreign_file_marks_a_step_stale_and_destroys_nothing(lenient):
    a = text_step("a")
    lenient.run([a])
    write(f"{a.path(lenient.prefix)}/.DS_Store", "")
    assert not lenient.run([a]).stale
    write(f"{a.path(lenient.prefix)}/notes.txt", "mine")
    summary = lenient.run([a])
    assert not summary.built
    assert summary.stale[0].reasons[0].endswith("notes.txt is new")
    lenient.accept([a])
    assert not lenient.run([a]).stale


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
    assert capsys.readouterr().err.count(" started") == 7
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


def test_edited_code_of_a_deleted_step_is_noticed_and_costs_only_that_step_if_it_is_harmless(lenient, tmp_path):
    (tmp_path / "in.txt").write_text("text")
    lenient.run(chain(tmp_path / "in.txt", 2))
    shutil.rmtree(f"{lenient.prefix}/s0")
    last = chain(tmp_path / "in.txt", 2, first=lambda config: concatenate(config))[-1]
    assert lenient.run([last]).stale[0].reasons == ("the code of s0@1, which it was made from, has changed",)
    summary = StepRunner(lenient.prefix, on_stale="rebuild").run([last])
    assert (names(summary.built), summary.stale) == (["s0"], ())
    shutil.rmtree(f"{lenient.prefix}/s0")
    assert not lenient.run([last]).stale


def test_steps_that_are_stale_for_one_cause_share_a_line_that_names_the_flags(lenient, capsys):
    lenient.run([text_step(f"s{index}") for index in range(20)])
    edited = [text_step(f"s{index}", run=write_with_logs) for index in range(20)]
    capsys.readouterr()
    assert len(StepRunner(lenient.prefix, on_stale="serve").run(edited).stale) == 20
    assert not capsys.readouterr().err
    lenient.run(edited)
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


@pytest.mark.parametrize(
    ("name", "state"),
    [("moved/other.v2.JSONL.gz", "cached"), ("prose.txt.gz", "stale"), ("prose.jsonl", "stale"), ("prose", "stale")],
)
@pytest.mark.parametrize("is_pinned_anew", [False, True])
def test_the_suffixes_of_an_adopted_file_count_as_its_content(runner, tmp_path, name, state, is_pinned_anew):
    def parsed(name):
        write(f"{tmp_path}/{name}", "the same bytes")
        return step(lambda file: 1, name="parsed")(ArtifactStep.adopt("raw", "1", tmp_path / name))

    runner.run([parsed("prose.jsonl.gz")])
    if is_pinned_anew:
        shutil.rmtree(f"{runner.prefix}/raw")
    assert runner.plan([parsed(name)])[-1].state == state


@pytest.mark.parametrize("lost", ["a", "b", "a/.steps", "b/.steps", ".steps", "raw"])
def test_with_any_folder_gone_a_finished_step_is_served_and_a_new_one_rebuilds_what_it_needs(runner, tmp_path, lost):
    write(f"{tmp_path}/in.txt", "text")
    a = text_step("a", ArtifactStep.adopt("raw", "1", tmp_path / "in.txt"))
    b = text_step("b", a)
    runner.run([last := text_step("last", b)])
    shutil.rmtree(f"{runner.prefix}/{lost}")
    assert set(names(runner.run([last]).built)) <= {"raw"}
    runner.run([new := text_step("new", a, b), last])
    assert output(new, runner) == "textatextabnew"
