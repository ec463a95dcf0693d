"""The backend of a command that builds steps."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout

from marin_steps import LocalWorkers, Ray

from experiments.ladder.hardware import backend_for
from experiments.ladder.settings import Hardware, Target


@contextmanager
def workers(hardware: Hardware, targets: list[Target]) -> Iterator[LocalWorkers | Ray]:
    backend = backend_for(hardware, targets)
    # Ray reports a lost node on standard output, which is for the result alone.
    with redirect_stdout(sys.stderr), backend:
        yield backend
