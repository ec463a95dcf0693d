"""Typed results, stored and read back."""

import dataclasses
import enum
import math
import shutil
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from hypothesis import given
from marin_steps import Artifact, ArtifactStep, StepError, StepRunner
from test_fingerprint import meaning, values
from toys import Timed, text_step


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
    record = runner._store.read(local._key)
    for name in "this:Poem", "subprocess:Popen":
        runner._store.replace(dataclasses.replace(record, result={"dataclass": name, "fields": {}}))
        with pytest.raises(StepError, match=f"{name} is not imported.*result_type"):
            runner.result(local)
    assert "this" not in sys.modules
