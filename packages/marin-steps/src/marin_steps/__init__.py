"""Content-addressed pipeline steps that explain themselves and survive a crash."""

from ._context import StepContext
from ._current import current_step
from ._errors import StepError
from ._in_process import InProcess
from ._local import LocalWorkers
from ._ray import Ray
from ._resources import Resources
from ._results import Artifact
from ._runner import StepRunner
from ._shorthand import step
from ._step import ArtifactStep
from ._summary import Entry, Summary

__all__ = [
    "Artifact",
    "ArtifactStep",
    "Entry",
    "InProcess",
    "LocalWorkers",
    "Ray",
    "Resources",
    "StepContext",
    "StepError",
    "StepRunner",
    "Summary",
    "current_step",
    "step",
]
