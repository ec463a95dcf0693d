"""What the scheduler asks of a backend, and the policy that the two with workers share."""

import functools
import itertools
import os
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, Self, TypeAlias

from marin_steps._code.modules import Module
from marin_steps._engine.job import Failed, Job, Lost, Outcome
from marin_steps._errors import StepError, describe
from marin_steps._identity.step import ArtifactStep
from marin_steps._planning.graph import Node
from marin_steps._report import Report
from marin_steps._resources import Resources

_LOOKAHEAD = 256
_SHARED_MEMORY = 0.8  # Of a GPU. Each process also needs some for CUDA itself, which JAX does not count.

Environment: TypeAlias = Mapping[str, str] | Callable[[Resources], Mapping[str, str]] | None


def variables(env: Environment, resources: Resources) -> dict[str, str]:
    """What a worker's environment gains. A step that asked for no GPU sees none."""
    given = {}
    for name, value in ((env(resources) if callable(env) else env) or {}).items():
        try:
            given[os.fsdecode(name)] = os.fsdecode(value)
        except TypeError:
            raise StepError(f"env must map the names of variables to strings, not {name!r} to {value!r}.") from None
    if not resources.gpus:
        return {"CUDA_VISIBLE_DEVICES": "", **given}
    if resources.gpus < 1 and "XLA_CLIENT_MEM_FRACTION" not in given:
        # JAX would take three quarters of the memory at once. It knows the setting by two names, and refuses both.
        share = f"{_SHARED_MEMORY * resources.gpus:.3g}"
        return {"XLA_PYTHON_CLIENT_MEM_FRACTION": share, "XLA_CLIENT_MEM_FRACTION": "", **given}
    return given


class Backend(ABC):
    """Where steps run. The methods are private to the package: there is no plug-in interface."""

    _retries = 2
    _has_remote_workers = False
    _outlives_runner = False  # Its steps go on when the runner is killed, for the next runner to take over.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def close(self) -> None:
        """Ends the workers. A later run starts new ones."""

    @abstractmethod
    def _lacks(self, resources: Resources) -> str | None:
        """What there is instead, if these resources can never be had."""

    @abstractmethod
    def _choose(self, ready: Iterable[Node]) -> Node | None:
        """Which of the ready steps, given most urgent first, to start now."""

    @abstractmethod
    def _start(
        self, node: Node, job: Job, report: Callable[[Report], None], done: Callable[[Outcome], None]
    ) -> None: ...

    @abstractmethod
    def _let_save(self, seconds: float) -> None:
        """Asks the running steps to stop, and waits up to so long for those that will."""

    def _ask_step_here(self) -> bool:
        """Called in a signal handler. Asks a step that runs in this thread to stop, and returns whether it will."""
        return False

    @abstractmethod
    def _cancel(self) -> None:
        """Ends the steps that are running, and returns when they can write no more."""


class Worker(ABC):
    """A process, or one on each of several hosts, that runs one step at a time."""

    is_reusable = True

    def __init__(self, resources: Resources) -> None:
        self.resources = resources
        self.is_busy = False
        self.affinities: set[Hashable] = set()
        self.modules: dict[str, Module] = {}  # By path: the source that its steps are credited to.

    @abstractmethod
    def run(self, job: Job, report: Callable[[Report], None]) -> Outcome: ...

    @abstractmethod
    def has_died(self) -> bool:
        """Asked of an idle worker, whose death must not count against the next step."""

    @abstractmethod
    def ask_to_stop(self) -> None:
        """Makes `run` return soon: once the step has saved, or at once if it is not one that does."""

    @abstractmethod
    def stop(self) -> None:
        """Kills it and waits. May be called from any thread, and more than once."""


class WorkerPool(Backend):
    def __init__(self, retries: int) -> None:
        if retries < 0:
            raise StepError(f"retries cannot be negative, and is {retries}.")
        self._retries = retries
        self._workers: list[Worker] = []
        self._attendants: list[threading.Thread] = []
        self._lock = threading.RLock()

    @abstractmethod
    def _has_room(self, resources: Resources, beside: list[Worker]) -> bool: ...

    @abstractmethod
    def _spawn(self, step: ArtifactStep[Any]) -> Worker: ...

    def close(self) -> None:
        self._cancel()
        self._retire(self._workers)

    def _let_save(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        for worker in self._workers.copy():
            if worker.is_busy:
                worker.ask_to_stop()
        # Not Thread.join: if Ctrl-C interrupts that, the thread counts as ended although it runs.
        while any(map(threading.Thread.is_alive, self._attendants)) and time.monotonic() < deadline:
            time.sleep(0.01)

    def _cancel(self) -> None:
        self._retire(worker for worker in self._workers if worker.is_busy)
        # A thread that went on to call Ray after its shutdown would start a new cluster.
        for attendant in self._attendants:
            attendant.join()

    def _retire(self, workers: Iterable[Worker]) -> None:
        with self._lock:
            for worker in list(workers):
                worker.stop()
                if worker in self._workers:
                    self._workers.remove(worker)

    def _choose(self, ready: Iterable[Node]) -> Node | None:
        """The most urgent step that no busy worker has an affinity for. Failing that, the most urgent of all."""
        with self._lock:
            busy = [worker for worker in self._workers if worker.is_busy]
            fits = functools.cache(lambda resources: not busy or self._has_room(resources, busy))
            fallback = None
            for node in itertools.islice(ready, _LOOKAHEAD):
                if fits(node.step.resources):
                    familiar = [worker for worker in self._workers if node.step.affinity in worker.affinities]
                    if not familiar or not all(worker.is_busy for worker in familiar):
                        return node
                    fallback = fallback or node
            return fallback

    def _start(self, node: Node, job: Job, report: Callable[[Report], None], done: Callable[[Outcome], None]) -> None:
        try:
            job = job.packed()
        except Exception as error:
            done(Failed(f"its run function or config cannot be sent to a worker: {describe(error)}", None, error))
            return
        try:
            worker = self._claim(node)
        except Exception as error:
            done(Failed(f"its worker cannot be started: {describe(error)}", None, error))
            return

        def attend() -> None:
            try:
                outcome = worker.run(job, report)
            except Exception as error:
                outcome = Lost(describe(error))
            try:
                # A step that failed may have left threads or children behind.
                if isinstance(outcome, Lost | Failed) or not worker.is_reusable:
                    self._retire([worker])
            finally:
                worker.is_busy = False
                done(outcome)

        attendant = threading.Thread(target=attend, daemon=True)
        attendant.start()
        self._attendants = [*filter(threading.Thread.is_alive, self._attendants), attendant]

    def _claim(self, node: Node) -> Worker:
        step, modules = node.step, {module.path: module for module in node.code.modules}

        def is_outdated(worker: Worker) -> bool:
            """A worker keeps what it has imported, so one that has seen other source would run old code."""
            return any(worker.modules.get(path, module).sha256 != module.sha256 for path, module in modules.items())

        with self._lock:
            self._retire(filter(is_outdated, self._idle()))
            while fitting := [worker for worker in self._idle() if worker.resources == step.resources]:
                worker = max(fitting, key=lambda each: (step.affinity in each.affinities, -len(each.affinities)))
                if not worker.has_died():
                    break
                self._retire([worker])
            else:
                while self._idle() and not self._has_room(step.resources, self._workers):
                    self._retire([min(self._idle(), key=lambda each: len(each.affinities))])
                worker = self._spawn(step)
                self._workers.append(worker)
            worker.is_busy = True
        worker.modules |= modules
        if step.affinity is not None:
            worker.affinities.add(step.affinity)
        return worker

    def _idle(self) -> list[Worker]:
        return [worker for worker in self._workers if not worker.is_busy]
