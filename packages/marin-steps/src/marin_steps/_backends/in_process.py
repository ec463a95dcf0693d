"""The backend without workers."""

import dataclasses
import threading
from collections.abc import Callable, Iterable

from marin_steps._backends.machine import Machine
from marin_steps._engine.backend import Backend
from marin_steps._engine.current import RunningStep
from marin_steps._engine.fence import LeaseLost
from marin_steps._engine.job import Failed, Job, Lost, Outcome, execute
from marin_steps._planning.graph import Node
from marin_steps._report import Report
from marin_steps._resources import Resources
from marin_steps._store.logs import capture_thread


class InProcess(Backend):
    """Runs one step at a time, in the calling thread. Nothing is pickled."""

    def __init__(self) -> None:
        self._step: RunningStep | None = None

    def close(self) -> None:
        """There is nothing to end."""

    def _lacks(self, resources: Resources) -> str | None:
        return Machine.detect().lacks(resources)

    def _choose(self, ready: Iterable[Node]) -> Node | None:
        return next(iter(ready), None)

    def _start(self, node: Node, job: Job, report: Callable[[Report], None], done: Callable[[Outcome], None]) -> None:
        thread = threading.get_ident()
        errors: list[BaseException] = []

        def interrupt() -> None:
            import ctypes

            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(LeaseLost))

        step: RunningStep = RunningStep(node.step.resources, lambda: report(step._report()))
        try:
            self._step = step
            outcome = execute(job, step, capture_thread, interrupt, errors.append)
        except LeaseLost:
            outcome = Lost("another runner took the step over")
        finally:
            self._step = None
        done(dataclasses.replace(outcome, cause=errors[0]) if isinstance(outcome, Failed) else outcome)

    def _ask_step_here(self) -> bool:
        return self._step is not None and self._step._ask_to_stop()

    def _let_save(self, seconds: float) -> None:
        """The step has had its time, while the signal was held back."""

    def _cancel(self) -> None:
        """The step ran in the thread that is now here."""
