"""Running steps in rounds, with one count of what was built."""

import sys
from collections.abc import Iterable
from typing import Any

from marin_steps import ArtifactStep, StepRunner


class Builder:
    def __init__(self, runner: StepRunner) -> None:
        self.runner = runner
        self._built: set[str] = set()
        self._served: set[str] = set()

    @property
    def built(self) -> int:
        return len(self._built)

    @property
    def cached(self) -> int:
        """A step that one round built and a later round reused does not count."""
        return len(self._served - self._built)

    def build(self, title: str, steps: Iterable[ArtifactStep[Any]]) -> None:
        print(title, file=sys.stderr, flush=True)
        summary = self.runner.run([step.lower() for step in steps])
        self._built.update(entry.fingerprint for entry in summary.built)
        self._served.update(entry.fingerprint for entry in summary.cached)
