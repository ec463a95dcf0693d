"""What SIGTERM and Ctrl-C mean to a runner and to a worker."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any, Self

from marin_steps._engine.current import steps_here

SAVE_SECONDS = 25.0  # Slurm and most spot machines allow 30.
TERMINATED = 128 + signal.SIGTERM
_ECHO_SECONDS = 0.5  # Launchers such as `uv run` pass on a Ctrl-C that the terminal has already delivered.


class Interruption(contextlib.ExitStack):
    """While it is entered, SIGTERM raises as Ctrl-C does, and only a second Ctrl-C disturbs the stop that follows.

    `let_save` asks a step in this very thread to stop. If it says that the step will, the exception is held back.
    """

    def __init__(self, let_save: Callable[[], bool], warn: Callable[[str], None]) -> None:
        super().__init__()
        self._let_save, self._warn = let_save, warn
        self._process = os.getpid()
        self._previous: dict[int, Any] = {}
        self._error: BaseException | None = None
        self._began = 0.0
        self._is_overdue = False

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in signal.SIGINT, signal.SIGTERM:
                if (previous := signal.getsignal(number)) not in (signal.SIG_IGN, None):
                    self._previous[number] = previous
                    self.callback(signal.signal, number, previous)
                    signal.signal(number, self._handle)
        return self

    def raise_if_held_back(self) -> None:
        if self._error is not None:
            raise self._error

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._process:  # A child that a step forked.
            signal.signal(number, self._previous[number])
            signal.raise_signal(number)
        elif self._error is None:
            self._begin(number, frame)
        elif self._is_overdue or (number == signal.SIGINT and time.monotonic() > self._began + _ECHO_SECONDS):
            raise self._error

    def _begin(self, number: int, frame: FrameType | None) -> None:
        try:
            if self._previous[number] == signal.SIG_DFL:
                raise SystemExit(128 + number)
            self._previous[number](number, frame)  # A program whose own handler returns does not mean to end.
        except BaseException as error:
            self._error, self._began = error, time.monotonic()
            notice = f"Stopping: steps have up to {SAVE_SECONDS:.0f} s to save. Ctrl-C ends them at once."
            self._after(_ECHO_SECONDS, lambda: self._warn(notice))
            if not self._let_save():
                raise
            self._after(SAVE_SECONDS, lambda: self._insist(number))

    def _insist(self, number: int) -> None:
        self._is_overdue = True
        signal.pthread_kill(threading.main_thread().ident or 0, number)

    def _after(self, seconds: float, action: Callable[[], None]) -> None:
        timer = threading.Timer(seconds, action)
        timer.daemon = True
        timer.start()
        self.callback(timer.cancel)


def stop_on_sigterm() -> None:
    """For the main thread of a worker. SIGTERM then asks its step to stop, and ends the process if that is in vain."""

    def handle(*_: object) -> None:
        will_stop = [step._ask_to_stop() for step in steps_here()]
        if not any(will_stop) and signal.getsignal(signal.SIGTERM) is handle:
            os._exit(TERMINATED)

    # The pipe tells of a signal even while the main thread is in a long C call, or has another handler.
    def listen() -> None:
        while True:
            if signal.SIGTERM in os.read(heard, 64):
                handle()

    def forget() -> None:
        if signal.getsignal(signal.SIGTERM) is handle:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.set_wakeup_fd(-1)
        unblock()

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])

    heard, told = os.pipe()
    os.set_blocking(told, False)
    signal.set_wakeup_fd(told, warn_on_full_buffer=False)
    signal.signal(signal.SIGTERM, handle)
    threading.Thread(target=listen, daemon=True).start()
    # A process pool ends its children with SIGTERM, which must not be taken for the worker's own.
    os.register_at_fork(
        before=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM]),
        after_in_parent=unblock,
        after_in_child=forget,
    )
