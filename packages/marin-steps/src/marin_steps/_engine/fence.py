"""Keeping a worker that has lost its lease away from the output, which is now its successor's.

A thread looks at the lease from time to time, and a successor waits that long. That is too slow for a worker that was
paused, which may write the moment it wakes. So the lease is also checked on SIGCONT, and before Python opens, moves or
removes anything in the output folder.
"""

import contextlib
import functools
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from marin_steps._store.lease import Lease, every, is_held_here
from marin_steps._store.records import Store

# Python's audit events that change files, and how many of their first arguments are paths.
_WRITES = {"open": 1, "os.rename": 2, "os.link": 2, "os.symlink": 2}
_WRITES |= dict.fromkeys(["os.mkdir", "os.remove", "os.rmdir", "os.truncate", "shutil.rmtree"], 1)

_checks: list[tuple[str, Callable[[], None]]] = []  # For each running step, its folder.


class LeaseLost(BaseException):
    """Not an Exception, so that a step's own handlers let it through."""


@contextlib.contextmanager
def fenced(store: Store, lease: Lease, stop: Callable[[], None]) -> Iterator[None]:
    """Once the lease is lost, raises LeaseLost in the step or calls `stop` from another thread."""
    with _watched(lease.watch_seconds, lambda: not lease.is_honoured(store), stop), _checked(store, lease):
        yield


@contextlib.contextmanager
def guarded(store: Store, lease: Lease) -> Iterator[None]:
    """For the runner, while it moves or deletes a step's files. Raises LeaseLost if it has been overtaken."""
    with _checked(store, lease) as check:
        check()
        yield


@contextlib.contextmanager
def _checked(store: Store, lease: Lease) -> Iterator[Callable[[], None]]:
    def check() -> None:
        if not lease.is_honoured(store) and not is_held_here(store, lease.key):
            raise LeaseLost

    with _on_waking(check), _before_writes(store.output(lease.key), check):
        yield check


@contextlib.contextmanager
def _watched(seconds: float, is_lost: Callable[[], bool], stop: Callable[[], None]) -> Iterator[None]:
    may_stop = threading.Lock()  # Taken once: by the watcher to stop the job, or by the job as it ends.
    stopped = threading.Event()

    def watch() -> None:
        if is_lost() and may_stop.acquire(blocking=False):
            try:
                stop()
            finally:
                stopped.set()

    try:
        with every(seconds, watch):
            yield
    finally:
        if not may_stop.acquire(blocking=False):
            stopped.wait()


@contextlib.contextmanager
def _on_waking(check: Callable[[], None]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def on_signal(*_: object) -> None:
        with contextlib.suppress(Exception):  # A store that does not answer is no reason to lose the step.
            check()

    before = signal.signal(signal.SIGCONT, on_signal)
    try:
        yield
    finally:
        signal.signal(signal.SIGCONT, before or signal.SIG_DFL)


@contextlib.contextmanager
def _before_writes(folder: str, check: Callable[[], None]) -> Iterator[None]:
    _install_hook()
    _checks.append((f"{folder}/", check))
    try:
        yield
    finally:
        _checks.remove((f"{folder}/", check))


@functools.cache
def _install_hook() -> None:
    sys.addaudithook(_audit)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in _WRITES or not _checks or (event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR)):
        return
    for path in arguments[: _WRITES[event]]:
        if not isinstance(path, int):
            target = os.path.abspath(os.fsdecode(path)) + "/"
            for folder, check in list(_checks):
                if target.startswith(folder):
                    check()
