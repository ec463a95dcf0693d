"""What a step can learn and use while it runs."""

import contextlib
import contextvars
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor

from marin_steps._errors import StepError


class RunningStep:
    """`coordinator` is "HOST:PORT" on the host of rank 0, for a step with several hosts, and otherwise None."""

    def __init__(
        self,
        report: Callable[[float], None],
        new_executor: Callable[[], Executor] | None = None,
        cpus: int = 1,
        rank: int = 0,
        hosts: int = 1,
        coordinator: str | None = None,
    ) -> None:
        self.rank, self.hosts, self.coordinator = rank, hosts, coordinator
        self._report = report
        self._new_executor = new_executor or (lambda: ThreadPoolExecutor(cpus))
        self._executors: list[Executor] = []

    def progress(self, fraction: float) -> None:
        """Says how much of the step is done, from 0 to 1. It is cheap enough for an inner loop."""
        self._report(min(1.0, max(0.0, float(fraction))))

    def executor(self) -> Executor:
        """Tasks across the cluster on Ray, and otherwise a thread for each of the step's CPUs. Ends with the step."""
        self._executors.append(self._new_executor())
        return self._executors[-1]


_own: contextvars.ContextVar[RunningStep] = contextvars.ContextVar("current_step")
_running: list[RunningStep] = []
_lock = threading.Lock()


def current_step() -> RunningStep:
    """The step that the calling code runs in."""
    with _lock:  # A thread that a step starts does not inherit its context.
        step = _own.get(_running[0] if len(_running) == 1 else None)
    if step is None:
        raise StepError("current_step() can only be called while a runner runs a step.")
    return step


@contextlib.contextmanager
def running(step: RunningStep) -> Iterator[None]:
    token = _own.set(step)
    with _lock:
        _running.append(step)
    try:
        yield
        for executor in step._executors:
            executor.shutdown()  # Its tasks may still be writing output.
    except Exception:
        for executor in step._executors:
            executor.shutdown(cancel_futures=True)
        raise
    except BaseException:
        for executor in step._executors:
            executor.shutdown(wait=False, cancel_futures=True)
        raise
    finally:
        with _lock:
            _running.remove(step)
        _own.reset(token)
