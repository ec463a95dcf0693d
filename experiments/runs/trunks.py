"""Which runs begin alike. Runs that differ only after some step share a trunk up to it, which is trained once."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from marin_steps import ArtifactStep

from experiments.runs.results import RunResult
from experiments.runs.run import Run
from experiments.runs.trial import Trial


@dataclass(frozen=True)
class Stretch:
    """Steps `start` to `stop` of a run."""

    run: Run
    step: ArtifactStep[RunResult]
    trunk: ArtifactStep[RunResult] | None
    start: int
    stop: int
    depth: int
    """How many trunks lie under it."""

    @property
    def is_trunk(self) -> bool:
        return self.stop < self.run.steps

    @property
    def flops(self) -> float:
        return self.run.flops * (self.stop - self.start) / self.run.steps


def stretches(trials: Iterable[Trial], trunk_of: Callable[[Run, int], ArtifactStep[RunResult]]) -> list[Stretch]:
    """The trials cut wherever one of them changes its weights. Each trunk comes before what grows from it.

    A lone run with stages is cut too, so that the next question about its last stage costs only that stage.
    """
    runs = {trial.training: trial.run for trial in trials}
    cuts = {(trunk_of(run, stop), stop) for run in runs.values() for stop in run.data.stage_steps(run.steps)}
    stops = sorted({stop for _, stop in cuts})
    found: dict[ArtifactStep[RunResult], Stretch] = {}
    for training, run in runs.items():
        shared = [cut for stop in stops if stop < run.steps and (cut := (trunk_of(run, stop), stop)) in cuts]
        trunk, start = None, 0
        for depth, (step, stop) in enumerate([*shared, (training, run.steps)]):
            found.setdefault(step, Stretch(run, step, trunk, start, stop, depth))
            trunk, start = step, stop
    return list(found.values())
