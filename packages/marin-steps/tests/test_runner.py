"""Running a graph: what is built, in which order, and what a failure stops."""

import os
import sys
from pathlib import Path

import pytest
from marin_steps import Artifact, ArtifactStep, StepError, StepRunner, current_step, step
from marin_steps._files import LocalFiles
from toys import Timed, names, output, read, reasons, text_step


def test_a_graph_is_built_once(any_prefix):
    runner = StepRunner(any_prefix)
    a = text_step("x/a")
    top = text_step("top", text_step("b", a), text_step("c", a))
    assert [(entry.state, entry.reasons) for entry in runner.plan([top])] == [("build", ("never built",))] * 4
    assert names(runner.run([top.lower()]).built) == ["b", "c", "top", "x/a"]
    assert output(top, runner) == "x/abx/actop"
    again = StepRunner(any_prefix).run([top.lower()])
    assert (len(again.built), len(again.cached), len(again.stale)) == (0, 4, 0)
    assert runner.result(top) == Artifact(path=top.path(any_prefix))


def test_planning_and_cached_runs_write_nothing(runner):
    a = text_step("a")
    runner.plan([a])
    assert not os.path.exists(runner.prefix)
    runner.run([a])
    before = LocalFiles().tree(runner.prefix)
    runner.run([a])
    assert LocalFiles().tree(runner.prefix) == before


def fail_loudly(config):
    print("about to fail")
    print("on standard error", file=sys.stderr)
    raise ValueError('Source "wiki" is empty.\nGive it a file.')


def test_a_failure_stops_only_what_depends_on_it(any_prefix, capsys):
    runner = StepRunner(any_prefix, progress=False)
    bad = text_step("bad", run=fail_loudly, cost=100)
    good = text_step("good", text_step("base"))
    with pytest.raises(StepError) as caught:
        runner.run([text_step("last", text_step("after", bad, good), bad), good])
    summary = caught.value.summary
    assert [names(part) for part in (summary.built, summary.failed, summary.blocked)] == [
        ["base", "good"],
        ["bad"],
        ["after", "last"],
    ]
    log = summary.failed[0].log
    assert f'bad@1: ValueError: Source "wiki" is empty.\n    Give it a file.\n    log: {log}' in str(caught.value)
    assert isinstance(caught.value.__cause__, ValueError)
    assert all(part in read(log) for part in ("about to fail", "on standard error", "Traceback", "fail_loudly"))
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"run": lambda config: sys.exit(3)}, "SystemExit: 3"),
        ({"run": lambda config: {"model": object()}}, r"result\['model'\] has the type object"),
        ({"result_type": Timed}, "run returned NoneType, not its result_type Timed"),
    ],
)
def test_other_ways_to_fail(runner, options, message):
    bad = text_step("bad", **options)
    with pytest.raises(StepError, match=message):
        runner.run([bad])
    assert runner.plan([bad])[0].state == "build"


def test_build_config_must_be_repeatable_and_ask_in_both_phases(runner):
    a = text_step("a")
    with pytest.raises(StepError, match="another config than the one that was hashed"):
        runner.run([ArtifactStep("s", "1", print, lambda ctx: os.urandom(8))])
    with pytest.raises(StepError, match="a@1 only in its second phase"):
        runner.run([a, ArtifactStep("s", "1", print, lambda ctx: ctx.is_fingerprint or ctx.artifact_path(a))])


def test_the_short_form(runner):
    @step
    def numbers(count, output_path, start=0):
        Path(output_path, "n").write_text(" ".join(map(str, range(start, count))))

    @step(name="stats/total", version="2", cost=3)
    def total(*parts, scale=1, **extra):
        return scale * sum(int(n) for part in parts for n in Path(part, "n").read_text().split()) + sum(extra["more"])

    assert numbers(3) == numbers(count=3, start=0) != numbers(4)
    small = total(numbers(3), more=[])
    large = total(numbers(3), numbers(5), scale=10, more=[small, 1])
    assert (str(large), large.cost) == ("stats/total@2", 3)
    assert len(runner.run([large]).built) == 4
    assert runner.result(large) == 134
    assert reasons(runner, numbers(5, start=1)) == ("start: 0 -> 1",)
    with pytest.raises(StepError, match="numbers: missing a required argument: 'count'"):
        numbers()


def test_the_longest_chain_of_work_starts_first(runner):
    cheap_start = text_step("start", cost=1)
    steps = [text_step("short", cost=2), text_step("medium", cost=5), text_step("long", cheap_start, cost=9)]
    assert [entry.name for entry in runner.run(steps).built] == ["start", "long", "medium", "short"]


def use_current_step(config):
    running = current_step()
    running.progress(0.5)
    with running.executor() as executor:
        ranks = list(executor.map(lambda _: current_step().rank, range(2)))
    return running.hosts, running.coordinator, ranks


def test_current_step(runner):
    inside = text_step("inside", run=use_current_step)
    runner.run([inside])
    assert runner.result(inside) == (1, None, [0, 0])
    with pytest.raises(StepError, match="only be called while"):
        current_step()


@pytest.mark.parametrize("length", [100, pytest.param(2_500, marks=pytest.mark.full)])
def test_a_long_chain_runs(runner, length):
    increment = step(lambda previous: previous + 1, name="increment")
    tip = 0
    for _ in range(length):
        tip = increment(tip)
    assert len(runner.run([tip]).built) == length
    assert runner.result(tip) == length
