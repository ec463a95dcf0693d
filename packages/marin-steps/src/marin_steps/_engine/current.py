"""What a step can learn and use while it runs."""

import contextlib
import contextvars
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor

from marin_steps._errors import StepError
from marin_steps._report import Report
from marin_steps._resources import Resources
from marin_steps._secrets import without_secrets


class RunningStep:
    """`resources` is what the step was given on each host. `coordinator` is "HOST:PORT" on the host of rank 0, for a
    step with several hosts, and otherwise None."""

    def __init__(
        self,
        resources: Resources,
        on_change: Callable[[], None] = lambda: None,
        new_executor: Callable[[], Executor] | None = None,
        rank: int = 0,
        coordinator: str | None = None,
    ) -> None:
        self.resources, self.rank, self.hosts, self.coordinator = resources, rank, resources.hosts, coordinator
        self._on_change = on_change
        self._new_executor = new_executor or (lambda: ThreadPoolExecutor(resources.cpus))
        self._executors: list[Executor] = []
        self._progress = 0.0, ""
        self._said: dict[str, None] = {}
        self._is_asked_to_stop = self._has_looked = self._has_seen_stop = False

    @property
    def stopping(self) -> bool:
        """Whether the step should save and end. Only a step that has looked here is given the time for that.

        Once it has seen True, its output does not count as finished, whether it raises or returns.
        """
        self._has_looked = True
        if self._is_asked_to_stop:
            self._has_seen_stop = True
        return self._has_seen_stop

    def progress(self, fraction: float, note: str = "") -> None:
        """Says how much of the step is done, from 0 to 1, with a few words such as "loss 2.31".

        It is cheap enough for an inner loop. A step that resumes counts the work of its earlier attempts too.
        """
        self._progress = min(1.0, max(0.0, float(fraction))), without_secrets(str(note))
        self._on_change()

    def say(self, text: str) -> None:
        """Prints to the step's log and to the runner's terminal, where equal texts appear once."""
        if (text := without_secrets(str(text))) not in self._said:
            self._said[text] = None
            print(text)
            self._on_change()

    def executor(self) -> Executor:
        """Tasks across the cluster on Ray, and otherwise a thread for each of the step's CPUs. Ends with the step."""
        self._executors.append(self._new_executor())
        return self._executors[-1]

    def _report(self) -> Report:
        return Report(*self._progress, tuple(self._said), self._is_asked_to_stop)

    def _ask_to_stop(self) -> bool:
        """Returns whether the step can be expected to notice. It takes no lock, so a signal handler may call it."""
        self._is_asked_to_stop = True
        return self._has_looked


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


def steps_here() -> list[RunningStep]:
    return _running.copy()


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
