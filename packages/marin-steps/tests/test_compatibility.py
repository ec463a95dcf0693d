"""What later releases must keep: the exported interface, the stored files, and the README's examples.

After an addition to the interface: python test_compatibility.py > interface.txt
"""

import dataclasses
import hashlib
import inspect
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import click
import marin_steps
import pytest
from marin_steps import StepError, StepRunner
from marin_steps._cli import main
from marin_steps._engine.current import RunningStep
from marin_steps._summary import Failure
from marin_steps.migration import Migration, StoredStep, canonical
from toys import TESTS, finish, start_python

README = (TESTS.parent / "README.md").read_text(encoding="utf-8")


def signature(function):
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return str(inspect.Signature(parameters))


def interface():
    # Users are handed the last two, and never make them.
    for value in [
        *(getattr(marin_steps, name) for name in marin_steps.__all__),
        Migration,
        StoredStep,
        canonical,
        Failure,
        RunningStep,
    ]:
        if inspect.isfunction(value):
            yield value.__name__ + signature(value)
            continue
        if issubclass(value, Exception):
            yield f"class {value.__name__}({value.__base__.__name__})"
        elif value is RunningStep or inspect.isabstract(value):
            yield f"class {value.__name__}"
        else:
            yield f"class {value.__name__}{signature(value)}"
        if not dataclasses.is_dataclass(value):
            yield from (f"    .{name}" for name in inspect.get_annotations(value))
        for name, member in inspect.getmembers(value, lambda m: inspect.isfunction(m) or isinstance(m, property)):
            if not name.startswith("_"):
                yield f"    .{name}{signature(member) if callable(member) else ''}"
    for name, command in sorted(main.commands.items()):
        words = [p.opts[0] if isinstance(p, click.Option) else p.name.upper() for p in command.params]
        yield " ".join(["marin-steps", name, *words])


def test_exported_names_signatures_and_commands():
    assert list(interface()) == (TESTS / "interface.txt").read_text().splitlines()


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(TESTS / "stored")
    import pipeline_v1

    runner = StepRunner(shutil.copytree(TESTS / "stored/store-v1", tmp_path / "store"), on_stale="error")
    return runner, pipeline_v1.build(TESTS / "stored/hamlet.txt")


def test_a_store_of_format_version_1_is_served_and_resumed(stored):
    runner, (_, words, unfinished) = stored
    assert [entry.state for entry in runner.plan([unfinished])] == ["cached", "cached", "build"]
    assert (runner.result(words).count, runner.result(words).file) == (6, f"{words.path(runner.prefix)}/words.txt")
    runner.run([unfinished])
    assert runner.result(unfinished) == " 6 6"


def test_the_digests_are_the_documented_hashes():
    def sha256(value):
        return hashlib.sha256(json.dumps(value, sort_keys=True, separators=(",", ":")).encode()).hexdigest()

    (path,) = TESTS.glob("stored/store-v1/words/.steps/*.record.json")
    record = json.loads(path.read_text())
    files = {"words.txt": hashlib.sha256(b"to\nbe\nor\nnot\nto\nbe").hexdigest()}
    result = record["result"] | {"dataclass": "Words"}
    assert record["digest"] == sha256({"files": files, "result": sha256(result)})
    assert record["code_digest"] == sha256(record["code"])


@pytest.mark.parametrize(
    ("kind", "pattern"),
    [("record", "words/.steps/*.json"), ("partial", "unfinished/.steps/*.json"), ("lease", "unfinished/.steps/*1")],
)
def test_a_newer_format_version_is_refused_by_name_and_nothing_is_lost(stored, kind, pattern):
    runner, steps = stored
    (path,) = Path(runner.prefix).glob(pattern)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    with pytest.raises(StepError, match=f"is a {kind} of format version 99"):
        runner.run(steps)
    assert [len(os.listdir(each.path(runner.prefix))) for each in steps[1:]] == [1, 1]


def test_the_readmes_examples_run_and_print_what_it_shows(tmp_path):
    first, *others = re.findall(r"```python\n(.*?)```", README, re.DOTALL)
    (tmp_path / "pipeline.py").write_text(first)
    env = {**os.environ, "PYTHONDONTWRITEBYTECODE": "1"}
    env["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), env["PATH"]])
    sessions = re.findall(r"```console\n(.*?)```", README, re.DOTALL)
    calls = re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", "".join(sessions), re.MULTILINE)
    assert len(calls) >= 5 and len(others) >= 3
    for command, shown in calls:
        done = subprocess.run(command, shell=True, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert (done.returncode, done.stdout) == (0, shown), done.stderr
    (tmp_path / "examples.py").write_text("\n".join(others))
    finish(start_python(tmp_path, "examples.py"))


if __name__ == "__main__":
    print(*interface(), sep="\n")
