"""Making a step's config outside a runner."""

from typing import Any

from marin_steps import StepContext


class Reading(StepContext):
    """The paths and results that a `Lab` has."""

    is_fingerprint = False
    output_path = ""

    def __init__(self, lab: Any) -> None:
        self._lab = lab

    def artifact_path(self, step: Any) -> str:
        return str(self._lab.runner.path(step))

    def resolved(self, step: Any) -> Any:
        return self._lab.result(step)
