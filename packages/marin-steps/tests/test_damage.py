"""Outputs that were deleted, damaged, touched or left half written."""

import dataclasses
import os
import shutil
import tempfile
import time
from pathlib import Path
from unittest import mock

import fsspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from marin_steps import ArtifactStep, StepError, StepRunner
from marin_steps._files import LocalFiles
from toys import names, output, text_step, write, write_noise


def remove(path):
    fs, _ = fsspec.core.url_to_fs(path, use_listings_cache=False)
    fs.rm(path, recursive=True)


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
        with mock.patch("marin_steps._store.manifest._CLOCK_TICK", data.draw(st.sampled_from([0, 60]))):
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
        harms = {index: harm for index, harm in harms.items() if harm != "record"}  # It has a spare.
        needed = set(targets)
        for index in reversed(range(len(steps))):
            if index in needed and index in harms:
                needed.update(inputs[index])
        summary = runner.run([steps[index] for index in targets])
        assert names(summary.built) == [f"s{index}" for index in sorted(needed & harms.keys())]
        assert [output(steps[index], runner) for index in targets] == [expected[index] for index in targets]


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


def test_partial_output_of_other_inputs_is_dropped_and_that_of_other_code_is_stale(lenient, monkeypatch):
    noise = text_step("noise", run=write_noise)
    steps = [
        text_step(name, *inputs, run=append_and_fail_once, resumable=True) for name, *inputs in [("a", noise), ("b",)]
    ]
    with monkeypatch.context() as patch, pytest.raises(StepError):
        patch.setenv("TOY_FAILS", "1")
        lenient.run(steps)
    edited = dataclasses.replace(steps[1], run=lambda config: append_and_fail_once(config))
    summary = lenient.run([steps[0], edited], rebuild=[noise])
    assert (output(steps[0], lenient), output(edited, lenient), names(summary.stale)) == ("x", "xx", ["b"])
