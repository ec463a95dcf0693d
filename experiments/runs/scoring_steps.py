"""The steps that score a stored model, on held-out text and on tasks. Their configs are in stored fingerprints."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
from marin_data import validation_set
from marin_steps import ArtifactStep, Resources, StepContext

from experiments.errors import LadderError
from experiments.files import local_copy
from experiments.runs.devices import claim_devices
from experiments.runs.leaks import TASKS, leaks_step
from experiments.runs.results import PositionLoss, Scores
from experiments.runs.run import Run
from experiments.runs.scoring import Scoring
from experiments.runs.steps import base_weights, cpu_devices
from experiments.runs.train_settings import ComputeDtype
from experiments.runs.weights import EXECUTION, Weights
from experiments.tasks import PinnedTask, TaskScore, read_task, score_task


@dataclass(frozen=True)
class ScoreText:
    weights: Weights
    seq_len: int
    compute_dtype: ComputeDtype
    caches: dict[str, str]
    held_out: tuple[str, ...]
    rows: int | None
    max_bytes: int | None
    left_out: dict[str, tuple[int, ...]]
    cpu_devices: int = field(default=1, metadata=EXECUTION)


@dataclass(frozen=True)
class ScoreTask:
    weights: Weights
    seq_len: int
    task: PinnedTask
    left_out: tuple[int, ...]
    cpu_devices: int = field(default=1, metadata=EXECUTION)


@dataclass(frozen=True)
class TaskResult:
    score: TaskScore | None
    """None for a run that diverged."""


class Scorer:
    """Makes the steps that score `weights`, which are the run's own or those that it starts from."""

    def __init__(
        self, run: Run, weights: Callable[[StepContext], Weights], scoring: Scoring, resources: Resources, name: str
    ) -> None:
        self._run, self._weights, self._scoring, self._resources, self._name = run, weights, scoring, resources, name
        self._devices = cpu_devices(run, resources)
        self._leaks = leaks_step([run.data], scoring, scoring.sources) if scoring.left_out is None else None

    def on_text(self) -> ArtifactStep[Scores]:
        return self._text_step("scores", score_text)

    def by_position(self) -> ArtifactStep[list[PositionLoss]]:
        return self._text_step("position-scores", score_positions)

    def _text_step(self, kind: str, score: Callable[[ScoreText], Any]) -> ArtifactStep[Any]:
        run, scoring = self._run, self._scoring

        def build_config(ctx: StepContext) -> ScoreText:
            return ScoreText(
                self._weights(ctx),
                run.seq_len,
                run.numerics.compute_dtype,
                {name: run.data.cache_path(ctx, name) for name in scoring.sources},
                scoring.held_out,
                None if scoring.max_bytes else scoring.rows,
                scoring.max_bytes,
                {name: left_out for name in scoring.sources if _is_any(left_out := self._left_out(ctx, name))},
                self._devices,
            )

        return self._step(f"{kind}/{self._name}", score, build_config)

    def on_task(self, name: str) -> ArtifactStep[TaskResult]:
        def build_config(ctx: StepContext) -> ScoreTask:
            task, left_out = self._scoring.tasks[name].pinned, self._left_out(ctx, TASKS + name)
            return ScoreTask(self._weights(ctx), self._run.seq_len, task, left_out, self._devices)

        return self._step(f"task-scores/{name}/{self._name}", score_on_task, build_config)

    def _left_out(self, ctx: StepContext, name: str) -> tuple[int, ...]:
        if self._leaks:
            return ctx.resolved(self._leaks)[name].left_out
        return (self._scoring.left_out or {}).get(name, ())

    def _step(self, name: str, score: Callable[[Any], Any], build_config: Any) -> ArtifactStep[Any]:
        affinity = self._run.model, self._run.batch_size
        return ArtifactStep(
            name, "1", score, build_config, resources=self._resources, cost=0.3, affinity=affinity, quiet=True
        )


def base_scorer(run: Run, scoring: Scoring, resources: Resources) -> Scorer:
    """Of the model that the run starts from, as it was saved."""
    base = base_weights(run, resources)
    if base is None:
        raise LadderError(f"{run.name} has no `init`, so there is nothing to score before it.")
    return Scorer(run, base, scoring, resources, "base")


def _is_any(left_out: tuple[int, ...]) -> bool:
    """The placeholder of another step's result counts as not empty."""
    return not isinstance(left_out, tuple) or bool(left_out)


def score_text(config: ScoreText) -> Scores:
    if config.weights.divergence:
        return Scores()
    claim_devices(config.cpu_devices)
    from marin_train import evaluate

    return Scores.of(evaluate(config.weights.load(), _validation(config), compute_dtype=config.compute_dtype))


def score_positions(config: ScoreText) -> list[PositionLoss]:
    """In four stretches, each as long as all before it. One that no document reaches is left out."""
    claim_devices(config.cpu_devices)
    from marin_train import evaluate

    edges = sorted({0, *(config.seq_len // part for part in (8, 4, 2, 1))})
    stretches = [_Stretch(name, rows, *ends) for name, rows in _validation(config).items() for ends in pairwise(edges)]
    reached = {f"{each.name} from {each.start}": each for each in stretches if each.is_reached}
    scores = evaluate(config.weights.load(), reached, compute_dtype=config.compute_dtype).sources
    return [PositionLoss(each.name, each.start, each.stop, scores[key].loss) for key, each in reached.items()]


class _Stretch:
    """A validation set that scores only some positions of each document."""

    num_bytes = 0

    def __init__(self, name: str, whole: Any, start: int, stop: int) -> None:
        self.name, self._whole, self.start, self.stop, self.num_rows = name, whole, start, stop, whole.num_rows

    @property
    def is_reached(self) -> bool:
        return any(self.rows(row, row + 1).loss_weight.any() for row in range(self.num_rows))

    def rows(self, start: int, stop: int) -> Any:
        batch = self._whole.rows(start, stop)
        columns = np.arange(batch.tokens.shape[1])
        opens_a_document = np.diff(batch.segment_ids, prepend=-2) != 0
        positions = columns - np.maximum.accumulate(np.where(opens_a_document, columns, 0), axis=1)
        is_inside = (self.start <= positions) & (positions < self.stop)
        return batch._replace(loss_weight=np.where(is_inside, batch.loss_weight, 0))


def _validation(config: ScoreText) -> dict[str, Any]:
    return {
        name: validation_set(
            path,
            config.seq_len,
            held_out=name in config.held_out,
            max_rows=config.rows,
            max_bytes=config.max_bytes,
            leave_out=config.left_out.get(name, ()),
        )
        for name, path in config.caches.items()
    }


def score_on_task(config: ScoreTask) -> TaskResult:
    if config.weights.divergence:
        return TaskResult(None)
    claim_devices(config.cpu_devices)
    left_out = set(config.left_out)
    items = [item for index, item in enumerate(read_task(config.task)) if index not in left_out]
    with local_copy(config.weights.tokenizer) as tokenizer:
        return TaskResult(score_task(config.weights.load(), tokenizer, items, config.seq_len))
