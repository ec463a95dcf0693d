"""A step that saves when it is asked to stop."""

import os
import time
from pathlib import Path

from marin_steps import current_step, step


def save_when_stopped(folder, seconds_to_save, returns, output_path):
    """Each attempt adds an x to its rank's tally, gets further than the last, and adds an s if it saves."""
    here = current_step()
    path = Path(output_path, f"rank{here.rank}.txt")
    with path.open("a") as file:
        file.write("x")
    attempt = path.read_text().count("x")
    if here.rank == here.hosts - 1:
        here.progress(attempt / 100, f"attempt {attempt}")
    assert not here.stopping
    Path(folder, f"started-{os.getpid()}-{os.getpid()}-{time.time_ns()}").touch()
    while not Path(folder, "go").exists():
        if here.stopping:
            Path(folder, "saving").touch()
            time.sleep(seconds_to_save * (here.rank + 1))
            with path.open("a") as file:
                file.write("s")
            if returns:
                return "half"
            raise RuntimeError("saved")
        time.sleep(0.02)
    return "whole"


def saving_step(folder, seconds_to_save=0.3, returns=False, **options):
    return step(save_when_stopped, name="saving", resumable=True, **options)(str(folder), seconds_to_save, returns)


def saving_source(signals, resources="Resources()", **options):
    """For `start_runner`."""
    return f"[__import__('stoppable').saving_step({str(signals.folder)!r}, resources={resources}, **{options})]"


def newest_process(signals):
    return int(max(signals.started(), key=lambda path: path.name.split("-")[3]).name.split("-")[1])


def tally(saving, prefix, rank=0):
    return Path(saving.path(prefix), f"rank{rank}.txt").read_text()
