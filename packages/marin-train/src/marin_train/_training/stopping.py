"""The two reasons to end early: being asked to, and a loss that has blown up."""

import math
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from statistics import fmean

from marin_train._errors import Diverged, Preempted

# As multiples of the loss of a uniform guess. A run recovers from a spike of a few times that, but not from these.
_HOPELESS_AT_ONCE, _HOPELESS_AT_THE_END = 20, 3
_LAST_STEPS = 8


@contextmanager
def sigterm_watch(output_path: str) -> Iterator[Callable[[], bool]]:
    """Gives a function that tells whether SIGTERM has arrived. Only the main thread can listen for it."""
    arrived: list[int] = []
    if threading.current_thread() is not threading.main_thread():
        yield lambda: False
        return
    previous = signal.signal(signal.SIGTERM, lambda number, _: arrived.append(number))
    try:
        yield lambda: bool(arrived)
    finally:
        signal.signal(signal.SIGTERM, previous or signal.SIG_DFL)
    if arrived:  # After the last step. The sender still expects this process to end.
        raise Preempted(f"Stopped by SIGTERM. Run again to resume from {output_path}.")


class DivergenceWatch:
    def __init__(self, vocab_size: int, steps: int) -> None:
        self._uniform, self._steps = math.log(max(vocab_size, 2)), steps
        self._first: float | None = None
        self._recent: deque[float] = deque(maxlen=_LAST_STEPS)

    def verdict(self, step: int, loss: float, gradient_norm: float) -> Diverged | None:
        """Takes each step in turn. A model that came in worse than a guess is not held to have diverged for that."""
        self._first = loss if self._first is None else self._first
        self._recent.append(loss)
        blown_up = loss > max(_HOPELESS_AT_ONCE * self._uniform, self._first)
        if step == self._steps:
            blown_up |= min(loss, fmean(self._recent)) > max(_HOPELESS_AT_THE_END * self._uniform, self._first)
        if not math.isfinite(loss):
            cause = f"the loss is not finite at step {step}"
        elif not math.isfinite(gradient_norm):
            cause = f"the gradient is not finite at step {step}"
        elif blown_up:
            cause = f"the loss is {loss:.4g} at step {step}, where a uniform guess has {self._uniform:.3g}"
        else:
            return None
        return Diverged(cause, "Earlier checkpoints are kept. Try a lower learning rate or a longer warm-up.")
