"""Content-addressed pipeline steps that explain themselves and survive a crash."""

from marin_steps._backends.in_process import InProcess
from marin_steps._backends.local import LocalWorkers
from marin_steps._backends.ray_cluster import Ray
from marin_steps._backends.slurm_cluster import Slurm
from marin_steps._code.digest import code_identity
from marin_steps._code.loading import import_file
from marin_steps._engine.current import current_step
from marin_steps._errors import StaleError, StepError
from marin_steps._identity.context import StepContext
from marin_steps._identity.shorthand import step
from marin_steps._identity.step import ArtifactStep
from marin_steps._resources import Resources
from marin_steps._runner import StepRunner
from marin_steps._secrets import without_secrets
from marin_steps._store.results import Artifact
from marin_steps._summary import Entry, Summary

__all__ = [
    "Artifact",
    "ArtifactStep",
    "Entry",
    "InProcess",
    "LocalWorkers",
    "Ray",
    "Resources",
    "Slurm",
    "StaleError",
    "StepContext",
    "StepError",
    "StepRunner",
    "Summary",
    "code_identity",
    "current_step",
    "import_file",
    "step",
    "without_secrets",
]
