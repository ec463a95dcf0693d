"""The steps that score a finished run, on held-out text and on tasks."""

from dataclasses import dataclass, field
from typing import Any

from marin_data import validation_set
from marin_scaling import ModelShape
from marin_steps import ArtifactStep, Resources, StepContext

from experiments.files import local_copy
from experiments.runs.devices import claim_devices
from experiments.runs.results import RunResult, Scores, logged_scores
from experiments.runs.run import Run
from experiments.runs.scoring import Scoring
from experiments.runs.training import Numerics
from experiments.tasks import PinnedTask, Task, TaskScore, read_task, score_task

_EXECUTION = {"fingerprint": "never"}


@dataclass(frozen=True)
class Trained:
    """A run as a later step finds it."""

    folder: str
    divergence: str | None
    seq_len: int
    numerics: Numerics
    model: Any = field(metadata=_EXECUTION)
    """The run's own fingerprint covers it. A checkpoint cannot supply a user's class."""
    cores: int = field(metadata=_EXECUTION)

    def load(self) -> Any:
        claim_devices(self.cores)
        return load_trained(self.folder, self.model)


def load_trained(folder: str, model: Any) -> Any:
    """The weights that the run ended with, and never those of an earlier checkpoint."""
    from marin_train import load_model

    config = None if isinstance(model, ModelShape) else model
    return load_model(folder, config=config, finished=True, sharded=True, accept_edits=True)


@dataclass(frozen=True)
class ScoresConfig:
    run: Trained
    caches: dict[str, str]
    held_out: tuple[str, ...]
    rows: int | None
    max_bytes: int | None


@dataclass(frozen=True)
class StoredScores:
    result: RunResult
    folder: str = field(metadata=_EXECUTION)


@dataclass(frozen=True)
class TaskConfig:
    run: Trained
    task: PinnedTask


@dataclass(frozen=True)
class TaskResult:
    score: TaskScore | None
    """None for a run that diverged."""


def scores_step(
    run: Run, training: ArtifactStep[RunResult], scoring: Scoring, resources: Resources
) -> ArtifactStep[Scores]:
    def build_config(ctx: StepContext) -> ScoresConfig:
        caches = {name: ctx.artifact_path(run.data.corpus.caches[name]) for name in scoring.sources}
        rows = None if scoring.max_bytes else scoring.rows
        return ScoresConfig(_trained(ctx, run, training, resources), caches, scoring.held_out, rows, scoring.max_bytes)

    return ArtifactStep(f"scores/{run.name}", "1", score_run, build_config, **_placement(run, resources))


def stored_scores_step(run: Run, training: ArtifactStep[RunResult], folder: str) -> ArtifactStep[Scores]:
    """For a run that was scored on the same sources as it ended. It needs neither the weights nor their hardware."""
    return ArtifactStep(
        f"scores/{run.name}", "1", take_stored_scores, lambda ctx: StoredScores(ctx.resolved(training), folder), cost=0
    )


def task_steps(
    run: Run, training: ArtifactStep[RunResult], scoring: Scoring, resources: Resources
) -> dict[str, ArtifactStep[TaskResult]]:
    def step(name: str, task: Task) -> ArtifactStep[TaskResult]:
        def build_config(ctx: StepContext) -> TaskConfig:
            return TaskConfig(_trained(ctx, run, training, resources), task.pinned)

        return ArtifactStep(f"task-scores/{name}/{run.name}", "1", score_on_task, build_config, **placement)

    placement = _placement(run, resources)
    return {name: step(name, task) for name, task in scoring.tasks.items()}


def score_run(config: ScoresConfig) -> Scores:
    if config.run.divergence:
        return Scores()
    model = config.run.load()
    from marin_train import evaluate

    limits = {"max_rows": config.rows, "max_bytes": config.max_bytes}
    validation = {
        name: validation_set(path, config.run.seq_len, held_out=name in config.held_out, **limits)
        for name, path in config.caches.items()
    }
    return Scores.of(evaluate(model, validation, compute_dtype=config.run.numerics.compute_dtype))


def take_stored_scores(config: StoredScores) -> Scores:
    result = config.result
    return Scores(**result.scores, sources=result.source_scores or logged_scores(config.folder, result))


def score_on_task(config: TaskConfig) -> TaskResult:
    if config.run.divergence:
        return TaskResult(None)
    with local_copy(f"{config.run.folder}/tokenizer") as tokenizer:
        return TaskResult(score_task(config.run.load(), tokenizer, read_task(config.task), config.run.seq_len))


def _trained(ctx: StepContext, run: Run, training: ArtifactStep[RunResult], resources: Resources) -> Trained:
    divergence = ctx.resolved(training).divergence
    return Trained(ctx.artifact_path(training), divergence, run.seq_len, run.numerics, run.model, resources.cpus)


def _placement(run: Run, resources: Resources) -> dict[str, Any]:
    return {"resources": resources, "cost": 0.3, "affinity": (run.model, run.batch_size)}
