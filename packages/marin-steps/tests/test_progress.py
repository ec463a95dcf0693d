import os
import pty
import re
import select
import subprocess
import sys

import marin_steps
import pytest
from marin_steps import StepError, StepRunner, current_step, step
from toys import read, text_step, wait_until


def fail(config):
    raise ValueError("no [bold]data")


def test_progress_is_plain_in_a_log(tmp_path, capsys):
    steps = [text_step("b", text_step("a", cost=5)), text_step("after", text_step("bad", run=fail))]
    with pytest.raises(StepError):
        StepRunner(tmp_path).run(steps)
    out, err = capsys.readouterr()
    assert out == ""
    assert re.sub(r"(?<=built in ).*|, about .*? left", "", err).splitlines() == [
        "[0/4] a@1 started",
        "[1/4] a@1 built in ",
        "[1/4] bad@1 started",
        "[2/4] bad@1 failed: ValueError: no [bold]data",
        "[3/4] after@1 is not run, as it needs bad@1",
        "[3/4] b@1 started",
        "[4/4] b@1 built in ",
    ]


def test_quiet_steps_are_left_out_unless_they_fail(tmp_path, capsys):
    fit = text_step("fit", text_step("a", text_step("before", quiet=True)), quiet=True)
    with pytest.raises(StepError):
        StepRunner(tmp_path).run([text_step("bad", fit, run=fail, quiet=True)])
    assert re.sub(r"(?<=built in ).*|, about .*? left", "", capsys.readouterr().err).splitlines() == [
        "[0/1] a@1 started",
        "[1/1] a@1 built in ",
        "[1/1] bad@1 failed: ValueError: no [bold]data",
    ]


def test_a_line_gives_two_reasons_and_the_steps_log_all(tmp_path, capsys):
    runner, make = StepRunner(tmp_path), step(lambda a, b, c: None, name="s")
    runner.run([make(1, 1, 1)])
    runner.run([changed := make(2, 2, 2)])
    assert "s@1 started: a: 1 -> 2; b: 1 -> 2; and more, in its log\n" in capsys.readouterr().err
    assert "c: 1 -> 2" in read(runner._store.log_path(changed._key))


@pytest.mark.parametrize("quiet", [False, True])
def test_a_log_hears_of_a_long_step(tmp_path, monkeypatch, quiet):
    monkeypatch.setattr(marin_steps._display.progress, "_QUIET_SECONDS", 0.02)
    log = tmp_path / "log"

    def slow(path):
        current_step().progress(0.37)
        wait_until(lambda: "running slow@1 37%" in log.read_text())

    with log.open("w") as stream, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", stream)
        assert StepRunner(tmp_path / "store").run([step(slow, quiet=quiet)(log)]).built


@pytest.mark.parametrize("backend", ["InProcess()", "LocalWorkers(1)"])
def test_progress_is_live_on_a_terminal(tmp_path, backend):
    code = f"""
import os, time
from marin_steps import *
def slow():
    while not os.path.exists("seen"):
        current_step().progress(0.37)
        time.sleep(0.02)
StepRunner("store", {backend}).run([step(slow)()])
"""
    ours, theirs = pty.openpty()
    env = {**os.environ, "TERM": "xterm", "COLUMNS": "100"}
    with subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path, stderr=theirs, env=env) as process:
        os.close(theirs)
        shown = b""
        try:
            while b"37%" not in shown and len(shown) < 100_000 and select.select([ours], [], [], 120)[0]:
                shown += os.read(ours, 4096)
        finally:
            (tmp_path / "seen").touch()
    os.close(ours)
    assert process.returncode == 0
    assert b"37%" in shown and b"slow@1" in shown and b"\x1b[" in shown
