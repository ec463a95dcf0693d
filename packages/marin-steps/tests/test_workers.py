import os
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from marin_steps import ArtifactStep, LocalWorkers, Resources, StepError, StepRunner, step
from marin_steps._backends.machine import Machine
from toys import Signals, finish, held_step, is_running, names, read, save, start_python, start_runner, wait_until


@pytest.fixture
def pool(tmp_path):
    with LocalWorkers(2, env={"GREETING": "hello"}) as backend:
        yield StepRunner(tmp_path / "store", backend, progress=False)


def process_id(*_):
    return os.getpid()


def test_steps_run_side_by_side_and_close_ends_the_workers(tmp_path, signals):
    steps = [held_step(signals.folder, label, with_child=False) for label in "abc"]
    with LocalWorkers(2) as backend, ThreadPoolExecutor(1) as background:
        run = background.submit(StepRunner(tmp_path / "store", backend).run, steps)
        workers = signals.wait_for(2)
        signals.go()
        assert len(run.result().built) == 3
        assert signals.wait_for(3) == workers and len(workers) == 2
    assert not any(map(is_running, workers))


def surroundings(*_):
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1
    return os.environ.get("GREETING"), os.getcwd(), cores, threading.current_thread() is threading.main_thread()


def test_a_worker_is_pinned_and_has_its_variables_and_the_runners_folder(pool, tmp_path, monkeypatch):
    pool.run([step(surroundings)(1)])
    monkeypatch.chdir(tmp_path)
    pool.run([step(surroundings)(2)])
    assert pool.result(step(surroundings)(2)) == ("hello", os.getcwd(), 1, True)


def visible_gpus(*_):
    return os.environ["CUDA_VISIBLE_DEVICES"]


def test_each_step_sees_only_its_own_gpus(tmp_path, monkeypatch):
    monkeypatch.setattr(Machine, "detect", lambda: Machine((0, 1, 2), ("4", "5", "6"), 0))
    steps = [step(visible_gpus, resources=Resources(gpus=count), cost=count)(count) for count in (2, 1, 0)]
    with LocalWorkers(3, pin=False) as backend:
        runner = StepRunner(tmp_path, backend)
        runner.run(steps)
    assert list(map(runner.result, steps)) == ["4,5", "6", ""]


def gpu_and_memory(folder, together, label):
    """Ends only once so many have started."""
    Path(folder, f"started-{os.getpid()}-{os.getpid()}-{label}").touch()
    Signals(folder).wait_for(together)
    return os.environ["CUDA_VISIBLE_DEVICES"], os.environ.get("XLA_PYTHON_CLIENT_MEM_FRACTION")


def test_steps_share_gpus_and_their_memory_however_few_the_cpus(tmp_path, monkeypatch, signals):
    monkeypatch.setattr(Machine, "detect", lambda: Machine((0,), ("4", "5"), 0))
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.9")
    steps = [
        step(gpu_and_memory, resources=Resources(gpus=share), cost=share)(str(signals.folder), 3, share)
        for share in (1, 0.75, 0.25)
    ]
    with LocalWorkers(pin=False) as backend:
        runner = StepRunner(tmp_path / "store", backend)
        runner.run(steps)
    assert list(map(runner.result, steps)) == [("4", "0.9"), ("5", "0.6"), ("5", "0.2")]


def test_steps_of_one_affinity_share_a_worker(pool):
    first = [step(process_id, affinity=shape)(shape, 1) for shape in "ab"]
    pool.run(first)
    for shape, earlier in ("b", first[1]), ("a", first[0]):
        pool.run([later := step(process_id, affinity=shape)(shape, 2)])
        assert pool.result(later) == pool.result(earlier)
    assert pool.result(first[0]) != pool.result(first[1])


def die(tally, times):
    with open(tally, "a") as file:
        file.write("x")
    if len(Path(tally).read_text()) <= times:
        os.kill(os.getpid(), signal.SIGKILL)


def complain(tally):
    die(tally, 0)
    os.write(2, b"from C\n")
    subprocess.run(["echo", "from a child"], check=True)
    raise ValueError("bad input")


def test_a_lost_worker_is_retried_and_an_error_is_not(pool, tmp_path):
    tallies = [tmp_path / name for name in ("twice", "always", "error")]
    steps = [
        step(die, name="twice")(tallies[0], 2),
        step(die, name="always")(tallies[1], 9),
        step(complain)(tallies[2]),
    ]
    with pytest.raises(StepError) as caught:
        pool.run(steps)
    assert [len(tally.read_text()) for tally in tallies] == [3, 3, 1]
    assert names(caught.value.summary.built) == ["twice"]
    failures = {failure.name: failure for failure in caught.value.summary.failed}
    assert failures["always"].message == "its worker was ended by SIGKILL, perhaps for lack of memory (attempts: 3)"
    assert failures["complain"].message == "ValueError: bad input"
    assert all(text in read(failures["complain"].log) for text in ("from C", "from a child", "Traceback"))


def test_the_death_of_an_idle_worker_costs_no_attempt(tmp_path):
    with LocalWorkers(1, retries=0) as backend:
        runner = StepRunner(tmp_path, backend)
        runner.run([first := step(process_id)(1)])
        os.kill(worker := runner.result(first), signal.SIGKILL)
        wait_until(lambda: not is_running(worker))
        assert runner.run([step(process_id)(2)]).built


def test_a_function_that_cannot_be_sent_fails_its_step_only(pool):
    lock = threading.Lock()
    with pytest.raises(StepError, match=r"(?s)1 built.*cannot be sent to a worker.*lock"):
        pool.run([ArtifactStep("locked", "1", lambda config: lock.locked(), lambda ctx: None), step(process_id)()])


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda how: how.name)
def test_workers_and_their_children_end_with_the_runner_and_the_rerun_starts_at_once(runner, signals, how):
    source = f"[held_step({str(signals.folder)!r}, label) for label in 'ab']"
    with start_runner(runner.prefix, "LocalWorkers(2)", source, lease_seconds=3600) as process:
        held = signals.wait_for(2)
        process.send_signal(how)
    assert len(held) == 4
    wait_until(lambda: not any(map(is_running, held)))
    signals.go()
    steps = [held_step(signals.folder, label) for label in "ab"]
    runner.run(steps)
    assert list(map(runner.result, steps)) == ["x", "x"]


def test_a_script_needs_no_guard_and_a_reloaded_module_gets_a_new_worker(tmp_path):
    script = """
        import dataclasses, importlib, pathlib
        from marin_steps import *
        import helper

        @dataclasses.dataclass
        class Score:
            value: int

        @step
        def score(round):
            return Score(helper.value())

        runner = StepRunner("store", LocalWorkers(1))
        for round in 1, 2:
            runner.run([score(round)])
            print(runner.result(score(round)) == Score(round))
            pathlib.Path("helper.py").write_text("def value():\\n    return 1 + 1")
            importlib.reload(helper)
    """
    save(tmp_path, {"script.py": script, "helper.py": "def value():\n    return 1"})
    assert finish(start_python(tmp_path, "script.py")).split() == ["True", "True"]
