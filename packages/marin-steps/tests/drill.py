"""The fault drill: disturb the runs of random graphs, and compare what comes out with an undisturbed run.

    python tests/drill.py [--seeds 200] [--first 0] [--small-disk FOLDER]

A seed fixes a graph and its faults. A fault strikes before the runner's Nth file operation on the store, or between two
writes of a step. The disk is made full by a limit on the size of files or, with --small-disk, by really filling it. A
paused runner loses its leases to another, and must leave all that the other made untouched when it wakes.
test_any_one_file.py harms the finished stores of the same graphs.
"""

import argparse
import collections
import contextlib
import hashlib
import json
import os
import random
import resource
import shutil
import signal
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass
from pathlib import Path

from marin_steps import Artifact, ArtifactStep, InProcess, LocalWorkers, StepError, StepRunner
from toys import is_running, wait_until

KINDS = (
    *("kill runner", "interrupt runner", "pause runner", "kill runner in a step"),
    *("kill worker", "fill disk", "race", "race and kill"),
)
SIGNALS = {"interrupt runner": signal.SIGINT, "pause runner": signal.SIGSTOP}
FILE_EVENTS = {"open", "os.rename", "os.link", "os.remove", "os.truncate", "os.mkdir", "os.rmdir", "os.listdir"}
LINES = 3


@dataclass(frozen=True)
class Fault:
    kind: str = "none"
    workers: int = 0
    operation: int = -1
    write: str = ""
    room: int = 0


@dataclass(frozen=True)
class Total(Artifact):
    value: int


def work(config):
    """Appends, so that any leftover of another attempt shows."""
    notes, path = Path(os.environ["DRILL_NOTES"]), Path(config["out"], "data")
    (notes / f"ran-{config['name']}-{os.getpid()}-{time.time_ns()}").touch()
    seed = b"".join(Path(each, "data").read_bytes() for each in config["inputs"]) + repr(config["totals"]).encode()
    done = 0
    if config["resumes"] and path.exists():
        done = path.read_bytes().count(b"\n")
        os.truncate(path, done * 65)
    for line in range(done, LINES):
        with path.open("a") as file:
            file.write(hashlib.sha256(seed + f"{config['name']}{line}".encode()).hexdigest() + "\n")
        if os.environ["DRILL_WRITE"] == f"{config['name']}:{line}" and not (notes / "struck").exists():
            (notes / "struck").touch()
            os.kill(int(os.environ["DRILL_VICTIM"]) or os.getpid(), signal.SIGKILL)
        time.sleep(0.001)
    return Total(sum(path.read_bytes()))


def random_graph(rng, outside):
    raw, steps = ArtifactStep.adopt("raw", "1", outside), []
    for index in range(rng.randint(3, 7)):
        inputs, resumes = rng.sample(steps, rng.randint(0, min(3, index))), rng.random() < 0.4

        def build_config(ctx, name=f"s{index}", inputs=inputs, resumes=resumes):
            paths = [ctx.artifact_path(each) for each in inputs or [raw]]
            totals = [ctx.resolved(each).value for each in inputs]
            return {"name": name, "out": ctx.output_path, "inputs": paths, "totals": totals, "resumes": resumes}

        steps.append(ArtifactStep(f"s{index}", "1", work, build_config, resumable=resumes))
    return steps


def random_fault(rng, kind, steps, operations):
    workers = rng.randint(1, 2) if kind == "kill worker" or (rng.random() < 0.15 and kind != "pause runner") else 0
    if kind in ("kill worker", "kill runner in a step"):
        return Fault(kind, workers, write=f"{rng.choice(steps).name}:{rng.randrange(LINES)}")
    operation = -1 if kind == "race" else rng.randrange(operations // (2 if workers else 1))
    return Fault(kind, workers, operation, room=rng.choice([0, 100, 400]))


def fill(disk):
    with contextlib.suppress(OSError), open(disk / "ballast", "wb", buffering=0) as file:
        while True:
            file.write(bytes(1 << 16))


def run(steps, store, notes, fault, disk):
    """One runner, in a forked process that may not survive it."""
    count = 0

    def before(event, args):
        nonlocal count
        if event in FILE_EVENTS and str(args[0]).startswith(str(store)):
            count += 1
            if count - 1 == fault.operation:
                (notes / "struck").touch()
                if fault.kind != "fill disk":
                    signal.raise_signal(SIGNALS.get(fault.kind, signal.SIGKILL))
                elif disk:
                    fill(disk)
                else:
                    resource.setrlimit(resource.RLIMIT_FSIZE, (fault.room, fault.room))

    victim = 0 if fault.kind == "kill worker" else os.getpid()
    os.environ.update(DRILL_NOTES=str(notes), DRILL_WRITE=fault.write, DRILL_VICTIM=str(victim))
    tempfile.tempdir = str(notes)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.alarm(300)  # Leases last an hour, so waiting for a dead owner ends the drill.
    sys.addaudithook(before)
    expected = {"fill disk": StepError, "interrupt runner": KeyboardInterrupt}.get(fault.kind, ())
    with contextlib.suppress(expected), LocalWorkers(fault.workers) if fault.workers else InProcess() as backend:
        StepRunner(store, backend, on_stale="error", progress=False, lease_seconds=3600).run(steps)
        (notes / f"operations-{count}").touch()


def start(*args):
    if pid := os.fork():
        return pid
    status = 1
    try:
        with open(os.devnull, "w") as quiet, contextlib.redirect_stderr(quiet):
            run(*args)
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def outputs(store):
    return {path: (path.stat().st_ino, path.stat().st_ctime_ns) for path in Path(store).glob("*/1-*/*")}


def overtake(pid, steps, store, scratch):
    """Has another runner finish the work of a paused one, and wakes that. Returns the outputs as they were then."""
    try:
        for lease in Path(store).glob("*/.steps/*.lease*"):
            if lease.suffix != ".tmp" and (text := lease.read_text()):
                lease.write_text(json.dumps(json.loads(text) | {"expires": 0, "grace": 0}))
        attempt(steps, store, scratch, Fault())
        return outputs(store)
    finally:
        os.kill(pid, signal.SIGCONT)


def attempt(steps, store, scratch, fault, disk=None):
    """Runs once under the fault, and returns the folder in which the runners and steps left their notes."""
    notes = Path(tempfile.mkdtemp(dir=scratch))
    faults = [fault, Fault()] if fault.kind.startswith("race") else [fault]
    runners = [start(steps, store, notes, each, disk) for each in faults]
    for each, pid in zip(faults, runners, strict=True):
        if os.WIFSTOPPED(status := os.waitpid(pid, os.WUNTRACED)[1]):
            successors = overtake(pid, steps, store, scratch)
            status = os.waitpid(pid, 0)[1]
            assert outputs(store) == successors, f"{fault}: the woken runner touched its successor's output"
        status = os.waitstatus_to_exitcode(status)
        was_killed = "kill" in each.kind and each.kind != "kill worker" and (notes / "struck").exists()
        assert status == 0 or (was_killed and status == -signal.SIGKILL), f"{each}: the runner ended with {status}"
    ran = [path.name.split("-")[1:3] for path in notes.glob("ran-*")]
    wait_until(lambda: not any(is_running(pid) for pid in {int(pid) for _, pid in ran} - set(runners)))
    if fault.kind == "race":
        assert len({name for name, _ in ran}) == len(ran), f"a step ran twice: {sorted(ran)}"
    if disk:
        (disk / "ballast").unlink(missing_ok=True)
    return notes


def served(steps, store):
    """The files and results of the steps that the store would serve."""
    runner = StepRunner(store)
    states = {entry.name: entry.state for entry in runner.plan(steps)}
    assert "stale" not in states.values()
    return {
        step.name: ({f.name: f.read_bytes() for f in Path(step.path(store)).iterdir()}, runner.result(step).value)
        for step in steps
        if states[step.name] == "cached"
    }


def drill(seed, disk):
    """Yields the kind of each fault that struck."""
    rng = random.Random(seed)
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryDirectory(dir=disk) as store:
        outside = Path(tempfile.mkdtemp(dir=scratch))
        (outside / "data").write_text(str(seed))
        steps = random_graph(rng, outside)
        (count,) = attempt(steps, f"{scratch}/calm", scratch, Fault()).glob("operations-*")
        expected = served(steps, f"{scratch}/calm")
        assert len(expected) == len(steps)
        for kind in [KINDS[seed % len(KINDS)], *rng.choices(KINDS, k=3)]:  # Any eight seeds have every kind.
            fault = random_fault(rng, kind, steps, int(count.name.split("-")[1]))
            if len(served(steps, store)) == len(steps):  # So that the next fault meets work.
                for step in rng.sample(steps, len(steps) - 1):
                    shutil.rmtree(step.path(store))
            notes = attempt(steps, store, scratch, fault, disk)
            assert all(expected[name] == found for name, found in served(steps, store).items()), fault
            if fault.kind == "race" or (notes / "struck").exists():
                yield fault.kind
        attempt(steps, store, scratch, Fault())
        assert served(steps, store) == expected


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=200)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--small-disk", type=Path, help="an empty file system of a few megabytes, which will be filled")
    options = parser.parse_args()
    if options.small_disk and shutil.disk_usage(options.small_disk).total > 64 << 20:
        parser.error("--small-disk must be a file system of at most 64 MiB, since it will be filled.")
    struck = collections.Counter()
    for seed in range(options.first, options.first + options.seeds):
        try:
            struck.update(drill(seed, options.small_disk))
        except BaseException as error:
            error.add_note(f"To repeat it: --first {seed} --seeds 1")
            raise
    print(*(f"{kind}: {struck[kind]}" for kind in KINDS), sep="\n")


if __name__ == "__main__":
    main()
