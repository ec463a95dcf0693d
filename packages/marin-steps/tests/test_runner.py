import dataclasses
import enum
import json
import math
import os
import shutil
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import fsspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from marin_steps import Artifact, ArtifactStep, Resources, StepError, StepRunner, current_step, step
from marin_steps._files import LocalFiles
from test_fingerprint import meaning, values
from toys import concatenate, names, output, read, text_step, write


def remove(path):
    fs, _ = fsspec.core.url_to_fs(path, use_listings_cache=False)
    fs.rm(path, recursive=True)


def reasons(runner, target):
    return runner.plan([target])[-1].reasons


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


def test_deleted_inputs_are_rebuilt_only_when_something_that_must_run_needs_them(any_prefix):
    runner = StepRunner(any_prefix)
    tokens = text_step("tokens/wiki", text_step("clean"))
    model = text_step("model", tokens)
    runner.run([model])
    remove(f"{any_prefix}/tokens")
    remove(text_step("clean").path(any_prefix))
    summary = runner.run([model])
    assert (names(summary.built), names(summary.cached), summary.stale) == ([], ["model"], ())
    summary = runner.run([model, text_step("model", tokens, text="wider")])
    assert (names(summary.built), summary.stale) == (["clean", "model", "tokens/wiki"], ())


def write_noise(config):
    write(f"{config['out']}/out.txt", os.urandom(8).hex())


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


@dataclass(frozen=True)
class Timed:
    loss: float
    seconds: str = field(metadata={"fingerprint": "never"})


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


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (remove, "is missing"),
        (lambda p: write(p, "ab"), "had 3 bytes and has 2"),
        (lambda p: write(p, "xyz"), "other content"),
    ],
)
def test_a_damaged_artifact_is_not_a_hit(any_prefix, damage, reason):
    runner, a = StepRunner(any_prefix), text_step("abc")
    runner.run([a])
    damage(f"{a.path(any_prefix)}/out.txt")
    with pytest.raises(StepError, match=reason):
        runner.result(a)
    (built,) = runner.run([a]).built
    assert reason in built.reasons[0]
    assert output(a, runner) == "abc"


@given(st.data())
def test_after_any_damage_a_run_gives_the_right_output_and_rebuilds_only_what_it_must(data):
    steps, inputs = [], []
    for index in range(data.draw(st.integers(1, 6))):
        inputs.append(sorted(data.draw(st.sets(st.integers(0, index - 1), max_size=2))) if index else [])
        steps.append(text_step(f"s{index}", *(steps[each] for each in inputs[-1])))
    indices = st.integers(0, len(steps) - 1)
    harms = data.draw(st.dictionaries(indices, st.sampled_from(["delete", "cut", "flip", "record", "all"])))
    targets = data.draw(st.sets(indices, min_size=1))
    with tempfile.TemporaryDirectory() as prefix:
        runner = StepRunner(prefix, progress=False, on_stale="error")
        # A file that is younger than a tick of the clock gets no stamp, and is read at every check.
        with mock.patch("marin_steps._manifest._CLOCK_TICK", data.draw(st.sampled_from([0, 60]))):
            runner.run(steps)
        time.sleep(0.02)
        expected = [output(each, runner) for each in steps]
        for index, harm in harms.items():
            file = Path(steps[index].path(prefix), "out.txt")
            status = file.stat()
            if harm == "all":
                shutil.rmtree(file.parents[1])
            elif harm == "record":
                os.truncate(next(file.parents[1].glob(".steps/*.record.json")), 40)
            elif harm == "delete":
                file.unlink()
            else:
                file.write_text(expected[index][:-1] + ("!" if harm == "flip" else ""))
                os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
        needed = set(targets)
        for index in reversed(range(len(steps))):
            if index in needed and index in harms:
                needed.update(inputs[index])
        summary = runner.run([steps[index] for index in targets])
        assert names(summary.built) == [f"s{index}" for index in sorted(needed & harms.keys())]
        assert [output(steps[index], runner) for index in targets] == [expected[index] for index in targets]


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


def write_large(config):
    Path(config["out"], "large").write_bytes(bytes(3 << 20))


def test_a_cached_check_reads_a_large_file_only_after_it_was_touched_and_then_once(runner, tmp_path, monkeypatch):
    source = tmp_path / "source"
    source.write_bytes(bytes(3 << 20))
    large = text_step("large", ArtifactStep.adopt("raw", "1", source), run=write_large)
    runner.run([large])
    reads = []
    monkeypatch.setattr(LocalFiles, "open", lambda self, path: reads.append(path) or open(path, "rb"))  # noqa: SIM115
    assert not runner.run([large]).built
    assert reads == []
    source.touch()
    Path(large.path(runner.prefix), "large").touch()
    for _ in range(2):
        assert not runner.run([large]).built
    assert len(reads) == 2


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


def test_two_recipes_under_one_name_are_both_built_or_refused(runner):
    def scaled(factor):
        return ArtifactStep("twin", "1", lambda config: config * factor["by"], lambda ctx: 2)

    one, two = text_step("same", text="1"), text_step("same", text="2")
    runner.run([one, two, text_step("same", text="1")])
    assert (output(one, runner), output(two, runner)) == ("1", "2")
    for twins in [scaled({"by": 2}), scaled({"by": 3})], [text_step("twin"), text_step("twin", run=write_noise)]:
        with pytest.raises(StepError, match="Two steps are called twin@1"):
            runner.run([text_step("left", twins[0]), text_step("right", twins[1])])
    with pytest.raises(StepError, match="adopts both"):
        runner.run([ArtifactStep.adopt("raw", "1", "a"), ArtifactStep.adopt("raw", "1", "b")])
    assert len(runner.run([scaled({"by": 2}), scaled({"by": 2})]).built) == 1
    assert runner.plan([scaled({"by": 3})])[0].reasons == ("code changed: run.factor",)


@dataclass(frozen=True)
class Mix:
    weights: dict
    rate: float = 0.1
    layers: tuple = (1, 2)


def nothing(config):
    return None


def mix(config, *inputs, version="1"):
    return ArtifactStep("mix", version, nothing, lambda ctx: ([ctx.artifact_path(each) for each in inputs], config)[1])


def test_a_miss_is_explained_against_the_nearest_record(runner):
    near = Mix({"wiki": 0.7, "code": 0.3})
    runner.run([mix(near)])
    runner.run([mix(Mix({"books": index}, rate=index + 1.0)) for index in range(40)])
    assert reasons(runner, mix(Mix({"wiki": 0.6, "code": 0.3}))) == ("weights.wiki: 0.7 -> 0.6",)
    assert reasons(runner, mix(near, version="2")) == ("step version: 1 -> 2",)
    assert reasons(runner, mix(Mix(near.weights, layers=[1, 2]))) == ("type of layers: tuple -> list",)
    assert reasons(runner, mix(Mix({"wiki": 0.7, "a b": 0.3}))) == (
        "weights.code: 0.3 -> (absent)",
        "weights['a b']: (absent) -> 0.3",
    )
    assert reasons(runner, mix(near, text_step("a"))) == (f"now reads {text_step('a')._key}",)


def test_a_changed_input_is_named_once(runner):
    old, new = text_step("a", text="old"), text_step("a", text="new")
    runner.run([text_step("b", old)])
    assert [entry.reasons for entry in runner.plan([text_step("b", new)])] == [
        ("text: 'old' -> 'new'",),
        (f"inputs[0]: {old._key} -> {new._key}",),
    ]


class Mode(enum.Flag):
    READ = 1
    WRITE = 2


@dataclass(frozen=True)
class Model(Artifact):
    scores: dict
    file: Path
    mode: Mode
    count: int = field(init=False, default=0)


def make_model(config):
    return Model({"z": math.inf, "a": (Timed(1.0, "s"),)}, Path(config["out"], "weights"), Mode.READ | Mode.WRITE)


def test_typed_results_reach_consumers_and_move_with_the_store(runner, tmp_path):
    model = text_step("model", run=make_model, result_type=Model)
    user = ArtifactStep("user", "1", lambda loss: loss, lambda ctx: ctx.resolved(model).scores["a"][0].loss * 2)
    runner.run([user])
    assert runner.result(user) == 2.0
    moved = StepRunner(shutil.copytree(runner.prefix, tmp_path / "moved"), on_stale="error")
    assert not moved.run([user]).built
    path = model.path(moved.prefix)
    assert moved.result(model) == dataclasses.replace(make_model({"out": path}), path=path)
    assert list(moved.result(model).scores) == ["z", "a"]
    assert not moved.run([user], rebuild=[model]).stale


@given(values.filter(lambda value: value is not None))
def test_any_result_comes_back_with_its_types(value):
    with tempfile.TemporaryDirectory() as prefix:
        echo = ArtifactStep("echo", "1", lambda config: config, lambda ctx: value)
        StepRunner(prefix, progress=False).run([echo])
        assert meaning(StepRunner(prefix).result(echo)) == meaning(value)


def test_reading_a_result_imports_nothing(runner):
    @dataclass
    class Local:
        x: int

    local = ArtifactStep("local", "1", lambda config: Local(1), lambda ctx: None)
    runner.run([local])
    assert runner.result(local) == Local(1)
    path = Path(runner._store.record_path(local._key))
    record = json.loads(path.read_text())
    for name in "this:Poem", "subprocess:Popen":
        path.write_text(json.dumps(record | {"result": {"dataclass": name, "fields": {}}}))
        with pytest.raises(StepError, match=f"{name} is not imported.*result_type"):
            runner.result(local)
    assert "this" not in sys.modules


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


def append_and_fail_once(config):
    path = Path(config["out"], "out.txt")
    with path.open("a") as file:
        file.write("x")
    if os.environ.get("TOY_FAILS"):
        raise RuntimeError("interrupted")


@pytest.mark.parametrize(("resumable", "expected"), [(False, "x"), (True, "xx")])
def test_partial_output_is_kept_only_for_a_step_that_resumes(runner, monkeypatch, resumable, expected):
    appending = text_step("a", run=append_and_fail_once, resumable=resumable)
    with monkeypatch.context() as patch, pytest.raises(StepError):
        patch.setenv("TOY_FAILS", "1")
        runner.run([appending])
    assert not runner.run([appending]).stale
    assert output(appending, runner) == expected
    runner.run([], rebuild=[appending])
    assert output(appending, runner) == "x"


def test_partial_output_of_other_inputs_is_dropped_and_that_of_other_code_is_stale(runner, monkeypatch):
    noise = text_step("noise", run=write_noise)
    steps = [
        text_step(name, *inputs, run=append_and_fail_once, resumable=True) for name, *inputs in [("a", noise), ("b",)]
    ]
    with monkeypatch.context() as patch, pytest.raises(StepError):
        patch.setenv("TOY_FAILS", "1")
        runner.run(steps)
    edited = dataclasses.replace(steps[1], run=lambda config: append_and_fail_once(config))
    summary = runner.run([steps[0], edited], rebuild=[noise])
    assert (output(steps[0], runner), output(edited, runner), names(summary.stale)) == ("x", "xx", ["b"])


def test_missing_hardware_fails_before_anything_runs(runner):
    big = text_step("big", text_step("a"), resources=Resources(tpu_chips=4, hosts=16, accelerator="v4-128"))
    with pytest.raises(StepError, match=r"big@1: 1 CPU, 4 TPU chips on each of 16 hosts \(v4-128\) needed.*Ray"):
        runner.run([big])
    with pytest.raises(StepError, match="99 GPUs needed, but this machine has only"):
        runner.run([text_step("gpu", resources=Resources(gpus=99))])
    assert not os.path.exists(runner.prefix)


def test_missing_hardware_and_missing_data_are_named_together_and_nothing_is_written(runner, tmp_path):
    write(f"{tmp_path}/here.txt", "here")
    sources = [ArtifactStep.adopt(name, "1", tmp_path / name) for name in ("here.txt", "wiki", "books")]
    train = text_step("train", text_step("tokens", *sources), resources=Resources(tpu_chips=4, hosts=2))
    with pytest.raises(StepError) as caught:
        runner.run([text_step("easy"), train])
    assert str(caught.value).splitlines() == [
        "Nothing was run, because hardware and data are missing:",
        "  train@1: 1 CPU, 4 TPU chips on each of 2 hosts needed, but this is one machine, and several hosts need the "
        "Ray backend.",
        f"  wiki@1 adopts {tmp_path}/wiki, which is missing or holds no files.",
        f"  books@1 adopts {tmp_path}/books, which is missing or holds no files.",
    ]
    assert not os.path.exists(runner.prefix)


def test_check_refuses_what_run_would_and_builds_nothing(runner):
    runner.check([text_step("easy")])
    with pytest.raises(StepError, match="99 GPUs needed"):
        runner.check([text_step("easy"), text_step("hard", resources=Resources(gpus=99))])
    assert not os.path.exists(runner.prefix)


def test_hardware_is_not_needed_for_what_is_cached(runner):
    runner.run([text_step("a")])
    assert not runner.run([text_step("a", resources=Resources(gpus=99))]).built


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


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: StepRunner(on_stale="ignore"),
        lambda: StepRunner(backend="ray"),
        lambda: StepRunner("nosuchscheme://x"),
        lambda: StepRunner(__file__).run([text_step("a")]),
        lambda: StepRunner("unused").run(["a"]),
        lambda: StepRunner("unused").result(text_step("a")),
        lambda: Resources(cpus=0),
        lambda: text_step("a", cost=math.nan),
        lambda: text_step("a", affinity=[]),
        lambda: text_step("a", "a/path").lower(),
    ],
)
def test_mistakes_are_step_errors(mistake):
    with pytest.raises(StepError):
        mistake()


def test_a_missing_extra_is_named(monkeypatch):
    def missing(*args, **kwargs):
        raise ImportError("Install gcsfs")

    monkeypatch.setattr(fsspec.core, "url_to_fs", missing)
    with pytest.raises(StepError, match=r'pip install "./packages/marin-steps\[gcs\]"'):
        StepRunner("gs://bucket/store")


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
