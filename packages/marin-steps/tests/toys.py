"""Small steps and process helpers that the tests share."""

import os
import subprocess
import sys
import textwrap
import time
from dataclasses import dataclass, field
from pathlib import Path

from marin_steps import ArtifactStep, current_step, step

TESTS = Path(__file__).parent


def opened(path, mode="r"):
    import fsspec  # Here, so that workers which never need it start sooner.

    return fsspec.open(path, mode, skip_instance_cache=False, use_listings_cache=False)


def write(path, text):
    with opened(path, "w") as file:
        file.write(text)


def read(path):
    with opened(path) as file:
        return file.read()


def concatenate(config):
    text = "".join(read(path if path.endswith(".txt") else f"{path}/out.txt") for path in config["inputs"])
    write(f"{config['out']}/out.txt", text + config["text"])


def text_step(name, *inputs, text=None, run=concatenate, version="1", **options):
    """Writes its inputs' text and then its own to out.txt."""

    def build_config(ctx):
        paths = [ctx.artifact_path(each) for each in inputs]
        return {"out": ctx.output_path, "inputs": paths, "text": name if text is None else text}

    return ArtifactStep(name, version, run, build_config, **options)


def output(step, runner):
    return read(f"{step.path(runner.prefix)}/out.txt")


def names(entries):
    return sorted(entry.name for entry in entries)


def reasons(runner, target):
    return runner.plan([target])[-1].reasons


def write_noise(config):
    write(f"{config['out']}/out.txt", os.urandom(8).hex())


@dataclass(frozen=True)
class Timed:
    loss: float
    seconds: str = field(metadata={"fingerprint": "never"})


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return value


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    return bool(state) and not state.startswith("Z")


class Signals:
    """A folder through which steps in any process say that they have started, and are told to go on."""

    def __init__(self, folder):
        self.folder = Path(folder)

    def hold(self, with_child=True):
        child = subprocess.Popen(["sleep", "600"]) if with_child else None
        (self.folder / f"started-{os.getpid()}-{child.pid if child else os.getpid()}-{time.time_ns()}").touch()
        try:
            wait_until((self.folder / "go").exists, 600)
        finally:
            if child:
                child.kill()
                child.wait()

    def started(self):
        return sorted(self.folder.glob("started-*"))

    def wait_for(self, count):
        """The ids of the processes that are held, and of their children."""
        wait_until(lambda: len(self.started()) >= count, 240)
        return {int(pid) for path in self.started() for pid in path.name.split("-")[1:3]}

    def go(self):
        (self.folder / "go").touch()


def append_and_hold(folder, label, with_child, output_path):
    path = f"{output_path}/rank{current_step().rank}.txt"
    try:
        before = read(path)
    except FileNotFoundError:
        before = ""
    write(path, before + "x")
    Signals(folder).hold(with_child)
    return read(path)


def held_step(folder, label="", with_child=True, **options):
    """Appends an x to its output, is held, and returns its output."""
    return step(append_and_hold, name="held", **options)(str(folder), label, with_child)


def start_runner(prefix, backend, steps, **options):
    """A runner in a process of its own. `backend` and `steps` are source text."""
    code = f"""
import signal
from marin_steps import *
from toys import *
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell turns it off for background jobs.
with {backend} as backend:
    print(StepRunner({str(prefix)!r}, backend, **{options}).run({steps}))
"""
    return start_python(TESTS, "-c", code)


def save(folder, files):
    for name, source in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source))


def start_python(folder, *args, python=sys.executable, **env):
    env = {**os.environ, "PYTHONDONTWRITEBYTECODE": "1", **env}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([python, *map(str, args)], cwd=folder, env=env, text=True, **pipes)


def finish(process):
    try:
        out, err = process.communicate(timeout=240)
    finally:
        process.kill()
    assert process.returncode == 0, err
    return out.strip()
