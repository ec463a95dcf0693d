"""Runs tasks on an executor, or in this process."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, wait
from typing import TypeVar

Task = TypeVar("Task")
Result = TypeVar("Result")

# A cluster's executor keeps a copy of each task that waits, and each future keeps its result.
_MOST_PENDING = 256


def map_tasks(function: Callable[[Task], Result], tasks: Iterable[Task], executor: Executor | None) -> Iterator[Result]:
    """The results, in the order of the tasks."""
    if executor is None:
        yield from map(function, tasks)
        return
    pending: deque[Future[Result]] = deque()
    try:
        for task in tasks:
            pending.append(executor.submit(function, task))
            if len(pending) == _MOST_PENDING:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        # Tasks under way are left to finish, so that none still writes when the caller tries again.
        wait([future for future in pending if not future.cancel()])
