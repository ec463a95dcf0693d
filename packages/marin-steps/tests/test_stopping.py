"""SIGTERM and Ctrl-C on one machine, and what counts against a step's retries."""

import os
import signal
import time
from pathlib import Path

import pytest
from marin_steps import LocalWorkers, StepError, StepRunner, current_step, step
from stoppable import newest_process, saving_source, saving_step, tally
from toys import finish, held_step, is_running, start_runner, wait_until


@pytest.mark.parametrize(
    ("backend", "how", "returns"),
    [
        ("LocalWorkers(1)", signal.SIGTERM, False),
        ("LocalWorkers(1)", signal.SIGINT, True),
        ("InProcess()", signal.SIGTERM, True),
        ("InProcess()", signal.SIGINT, False),
    ],
)
def test_a_step_saves_when_its_runner_is_stopped_and_half_a_result_is_not_kept(runner, signals, backend, how, returns):
    with start_runner(runner.prefix, backend, saving_source(signals, returns=returns), lease_seconds=3600) as process:
        signals.wait_for(1)
        process.send_signal(how)
        assert process.wait(30) == (143 if how == signal.SIGTERM else -signal.SIGINT)
    signals.go()
    runner.run([saving := saving_step(signals.folder, returns=returns)])
    assert (runner.result(saving), tally(saving, runner.prefix)) == ("whole", "xsx")


def test_a_second_ctrl_c_ends_a_slow_save(runner, signals):
    with start_runner(runner.prefix, "LocalWorkers(1)", saving_source(signals, seconds_to_save=600)) as process:
        (worker,) = signals.wait_for(1)
        process.send_signal(signal.SIGINT)
        while "Ctrl-C ends them at once" not in process.stderr.readline():
            assert process.poll() is None
        time.sleep(0.1)
        process.send_signal(signal.SIGINT)
        process.wait(15)
    assert not is_running(worker)


def test_a_step_that_overstays_its_time_is_killed(runner, signals):
    backend = "setattr(__import__('marin_steps')._engine.scheduler, 'SAVE_SECONDS', 0.2) or LocalWorkers(1)"
    with start_runner(runner.prefix, backend, saving_source(signals, seconds_to_save=600)) as process:
        (worker,) = signals.wait_for(1)
        process.terminate()
        assert process.wait(15) == 143
    assert not is_running(worker)


def test_sigterm_to_every_process_saves_one_step_and_ends_one_that_never_looks(runner, signals):
    source = f"{saving_source(signals)} + [held_step({str(signals.folder)!r}, with_child=False)]"
    with start_runner(runner.prefix, "LocalWorkers(2)", source) as process:
        workers = signals.wait_for(2)
        for pid in *workers, *map(os.getpgid, workers), process.pid:
            os.kill(pid, signal.SIGTERM)
        assert process.wait(15) == 143
    assert tally(saving_step(signals.folder), runner.prefix) == "xs"
    assert [entry.state for entry in runner.plan([held_step(signals.folder, with_child=False)])] == ["build"]


def test_a_preempted_worker_saves_and_its_step_goes_on_without_a_retry(runner, signals):
    process = start_runner(runner.prefix, "LocalWorkers(1, retries=0)", saving_source(signals, seconds_to_save=0))
    for count in 1, 2:
        signals.wait_for(count)
        os.kill(newest_process(signals), signal.SIGTERM)
    wait_until(lambda: len(signals.started()) == 3 or process.poll() is not None)
    signals.go()
    assert finish(process) == "1 built, 0 cached"
    assert tally(saving_step(signals.folder, seconds_to_save=0), runner.prefix) == "xsxsx"


def die_at(fractions, attempts):
    with open(attempts, "a") as file:
        file.write("x")
    if (attempt := len(Path(attempts).read_text())) <= len(fractions):
        current_step().progress(fractions[attempt - 1])
        os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize(("resumable", "attempts"), [(True, 3), (False, 1)])
def test_only_getting_further_than_ever_and_keeping_it_spares_a_retry(tmp_path, resumable, attempts):
    dying = step(die_at, resumable=resumable)([0.1, 0.2, 0.2, 0.3], tmp_path / "attempts")
    with LocalWorkers(1, retries=0) as backend, pytest.raises(StepError, match="SIGKILL"):
        StepRunner(tmp_path / "store", backend).run([dying])
    assert len((tmp_path / "attempts").read_text()) == attempts
