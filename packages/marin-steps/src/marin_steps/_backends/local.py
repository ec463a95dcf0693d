"""Worker processes on this machine."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, cast

from marin_steps._backends.machine import Machine
from marin_steps._engine.backend import Environment, Worker, WorkerPool, variables
from marin_steps._engine.current import Report, RunningStep
from marin_steps._engine.job import Job, Lost, Outcome, execute
from marin_steps._engine.stopping import TERMINATED, stop_on_sigterm
from marin_steps._errors import StepError
from marin_steps._resources import Resources
from marin_steps._store.lease import every, presence
from marin_steps._store.logs import capture_process

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

_REPORT_SECONDS = 0.1

# Pinning comes first: libraries size their thread pools by the cores that they see on import.
_BOOT = """
import os, sys
if {cores}: os.sched_setaffinity(0, {cores})
sys.path[:] = {path!r}
from marin_steps._backends.local import serve
serve({descriptor})
"""


class LocalWorkers(WorkerPool):
    """Up to `count` worker processes, by default one a core. They start when needed and live until `close`.

    With `pin`, each runs on as many cores as its step's `Resources.cpus`. `env` is set before Python starts.
    A step whose worker dies is tried again up to `retries` times.
    """

    def __init__(
        self, count: int | None = None, pin: bool = True, env: Environment = None, *, retries: int = 2
    ) -> None:
        super().__init__(retries)
        self._machine = Machine.detect()
        self._count = len(self._machine.cores) if count is None else count
        if self._count < 1:
            raise StepError(f"LocalWorkers needs a count of at least 1, not {count}.")
        self._pin = pin and hasattr(os, "sched_setaffinity")
        self._env = env

    def _lacks(self, resources: Resources) -> str | None:
        return self._machine.lacks(resources)

    def _has_room(self, resources: Resources, beside: list[Worker]) -> bool:
        wanted = [resources, *(worker.resources for worker in beside)]
        return (
            len(wanted) <= self._count
            and sum(each.cpus for each in wanted) <= max(self._count, len(self._machine.cores))
            and sum(each.gpus for each in wanted) <= len(self._machine.gpus)
            and sum(each.tpu_chips > 0 for each in wanted) <= 1  # libtpu takes all of a host's chips.
        )

    def _spawn(self, resources: Resources) -> Worker:
        others = cast(list[_Process], self._workers)
        load = Counter(core for worker in others for core in worker.cores)
        cores = sorted(self._machine.cores, key=lambda core: load[core])[: resources.cpus] if self._pin else []
        gpus = [gpu for gpu in self._machine.gpus if not any(gpu in worker.gpus for worker in others)][: resources.gpus]
        visible = {"CUDA_VISIBLE_DEVICES": ",".join(gpus)}
        return _Process(resources, cores, gpus, {**os.environ, **visible, **variables(self._env, resources)})


class _Process(Worker):
    def __init__(self, resources: Resources, cores: list[int], gpus: list[str], env: dict[str, str]) -> None:
        from multiprocessing.connection import Pipe

        super().__init__(resources)
        self.cores, self.gpus = cores, gpus
        self._connection, theirs = Pipe()
        # While the worker lives it keeps the runner's presence, so nobody takes over a step that it still writes.
        alive = presence(os.getpid())[0]
        # The guard leads a new process group, and kills that group when its input closes, as it does when the runner
        # dies in any way. That reaches the step's own children too, and works while the step holds the GIL.
        # Slurm and a machine that shuts down send SIGTERM to every process, and the guard must outlast that.
        guard = ["/bin/sh", "-c", "trap '' TERM; read line; kill -s KILL 0"]
        self._guard = subprocess.Popen(guard, stdin=subprocess.PIPE, process_group=0, pass_fds=[alive])
        path = [os.path.abspath(entry) for entry in sys.path]
        boot = _BOOT.format(cores=cores, path=path, descriptor=theirs.fileno())
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-c", boot],
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                process_group=self._guard.pid,
                pass_fds=[theirs.fileno(), alive],
            )

    def run(self, job: Job, report: Callable[[Report], None]) -> Outcome:
        with contextlib.suppress(EOFError, OSError):
            self._connection.send((os.getcwd(), self.resources, job))
            # A child that the step forked can keep the connection open after the worker has died.
            while self._process.poll() is None:
                if self._connection.poll(1):
                    if not isinstance(message := self._connection.recv(), Report):
                        return cast(Outcome, message)
                    report(message)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        status = -signal.SIGTERM if self._process.returncode == TERMINATED else self._process.returncode
        if status is not None and status < 0:
            hint = ", perhaps for lack of memory" if -status == signal.SIGKILL else ""
            return Lost(f"its worker was ended by {signal.Signals(-status).name}{hint}")
        return Lost(f"its worker exited with status {status}")

    def has_died(self) -> bool:
        return self._process.poll() is not None

    def ask_to_stop(self) -> None:
        self._process.terminate()

    def stop(self) -> None:
        if self._guard.returncode is None:  # Until the guard is reaped, the group's id cannot be reused.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._guard.pid, signal.SIGKILL)
            self._guard.communicate()
        self._process.wait()


def serve(descriptor: int) -> None:
    """A worker's whole life."""
    from multiprocessing.connection import Connection

    stop_on_sigterm()
    connection = Connection(descriptor)
    os.set_inheritable(descriptor, False)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            folder, resources, job = connection.recv()
            os.chdir(folder)
            _serve_one(connection, resources, job)


def _serve_one(connection: "Connection[object, object]", resources: Resources, job: Job) -> None:
    lock, sent, next_report, has_ended = threading.Lock(), Report(), 0.0, False

    def send() -> None:
        nonlocal sent, next_report
        with lock:
            if not has_ended and (report := step._report()) != sent:
                sent, next_report = report, time.monotonic() + _REPORT_SECONDS
                connection.send(report)

    def send_if_due() -> None:
        if time.monotonic() >= next_report:
            send()

    step = RunningStep(resources, send_if_due)
    with every(_REPORT_SECONDS, send):
        outcome = execute(job, step, capture_process, lambda: os.killpg(0, signal.SIGKILL))
    send()
    with lock:
        has_ended = True
        connection.send(outcome)
