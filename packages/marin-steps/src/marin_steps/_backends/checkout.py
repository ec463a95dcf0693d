"""Making sure that another machine runs the source that the record will credit."""

import os
import socket
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from marin_steps._code.modules import Module, file_hash, locate
from marin_steps._errors import StepError


@dataclass(frozen=True)
class Checkout:
    path: tuple[str, ...]
    hashes: tuple[tuple[str, tuple[str | None, ...]], ...]

    @classmethod
    def here(cls, modules: Iterable[Module]) -> Self:
        # On a shared disk a file may have been edited since it was read. Then the step shows as stale the next time.
        hashes = tuple((module.name, (module.sha256, file_hash(module.path))) for module in modules)
        return cls(tuple(map(os.path.abspath, sys.path)), hashes)

    def enter(self) -> None:
        sys.path[:0] = [entry for entry in self.path if entry not in sys.path]
        for name, allowed in self.hashes:
            # A script is absent here, as its functions came with the job. Any other absence fails on import.
            file = (locate(name) or (None, []))[0]
            if file and file_hash(file) not in allowed:
                raise StepError(
                    f"{file} on {socket.gethostname()} differs from the runner's copy. Install the same source there."
                )
