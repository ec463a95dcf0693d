"""A run with the steps that train and score it, and the same with their results."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from marin_scaling import IsoFlopRecord
from marin_scaling import TaskScore as TaskColumn
from marin_steps import ArtifactStep

from experiments.runs.results import RunResult, Scores
from experiments.runs.run import Run
from experiments.runs.sample import Sample
from experiments.runs.scoring_steps import TaskResult
from experiments.tasks import TaskScore


@dataclass(frozen=True)
class Trial:
    run: Run
    training: ArtifactStep[RunResult]
    scores: ArtifactStep[Scores]
    tasks: Mapping[str, ArtifactStep[TaskResult]]
    sample: Callable[[], Sample] | None = field(default=None, compare=False)

    @property
    def scoring_steps(self) -> list[ArtifactStep[Any]]:
        return [self.scores, *self.tasks.values()]


@dataclass(frozen=True)
class Measured:
    trial: Trial
    folder: str
    """It holds the checkpoint and the tokenizer. `load_model`, `delphi sft` and `delphi eval` take it."""
    result: RunResult
    scores: Scores
    tasks: Mapping[str, TaskScore]
    """Empty if the run diverged."""

    @property
    def run(self) -> Run:
        return self.trial.run

    def record(self, metric: str = "bits_per_byte") -> IsoFlopRecord:
        """The row that marin-scaling fits."""
        run = self.run
        return IsoFlopRecord(
            run.tokens,
            getattr(self.scores, metric),
            run.flops,
            run.params,
            run.label,
            run.budget,
            f"runs/{run.name}",
            seed=run.seed,
            unique_tokens=self.result.unique_tokens,
            tasks=tuple(
                TaskColumn(name, task.accuracy, task.bits_per_byte) for name, task in sorted(self.tasks.items())
            ),
        )
