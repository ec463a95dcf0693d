"""Which runs begin alike. Runs that differ only after some step share a trunk up to it, which is trained once."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass

from marin_steps import ArtifactStep

from experiments.runs.results import RunResult
from experiments.runs.run import Run
from experiments.runs.trial import Trial

TrunkOf = Callable[[Run, int], ArtifactStep[RunResult]]
"""The step that trains a run up to a given step."""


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


def stretches(trials: Iterable[Trial], trunk_of: TrunkOf) -> list[Stretch]:
    """The trials, cut wherever one of them changes its mixture. Each trunk comes before what grows from it.

    A lone run with stages is cut too, so that the next question about its last stage costs only that stage.
    """
    runs = {trial.training: trial.run for trial in trials}
    if not any(run.data.stage_steps(run.steps) for run in runs.values()):
        return [Stretch(run, training, None, 0, run.steps, 0) for training, run in runs.items()]
    by_first_step: dict[ArtifactStep[RunResult], dict[ArtifactStep[RunResult], Run]] = defaultdict(dict)
    for training, run in runs.items():
        by_first_step[trunk_of(run, 1)][training] = run
    found: dict[ArtifactStep[RunResult], Stretch] = {}
    for family in by_first_step.values():
        for stretch in _cut(family, trunk_of):
            found.setdefault(stretch.step, stretch)
    return list(found.values())


def _cut(family: dict[ArtifactStep[RunResult], Run], trunk_of: TrunkOf) -> Iterator[Stretch]:
    """The runs of a family differ only in their later stages."""
    trunks = {
        (stop, _stages_before(run, stop)): trunk_of(run, stop)
        for run in family.values()
        for stop in run.data.stage_steps(run.steps)
    }
    stops = sorted({stop for stop, _ in trunks})
    for training, run in family.items():
        shared = [(trunk, stop) for stop in stops if (trunk := trunks.get((stop, _stages_before(run, stop))))]
        below, start = None, 0
        for depth, (step, stop) in enumerate([*shared, (training, run.steps)]):
            yield Stretch(run, step, below, start, stop, depth)
            below, start = step, stop


def _stages_before(run: Run, stop: int) -> Hashable:
    return tuple(
        (start, frozenset((name, weight / sum(weights.values())) for name, weight in weights.items() if weight))
        for start, weights in run.data.stage_steps(run.steps).items()
        if start < stop
    )
