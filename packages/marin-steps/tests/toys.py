"""Small steps and process helpers that the tests share."""

import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import fsspec
from marin_steps import ArtifactStep


def opened(path, mode="r"):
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


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return value


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    return bool(state) and not state.startswith("Z")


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
