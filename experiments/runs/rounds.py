"""A study is a generator of rounds: it yields what to build next, and when it resumes, the results are in the store."""

from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from marin_steps import ArtifactStep

from experiments.runs.trial import Trial

T = TypeVar("T")


@dataclass(frozen=True)
class Round:
    title: str
    trials: Sequence[Trial] = ()
    steps: Sequence[ArtifactStep[Any]] = ()
    """Steps that train nothing."""
    arithmetic: Sequence[ArtifactStep[Any]] = ()
    """Steps that only compute on what is stored, so that a plan may work them out without writing them."""

    @property
    def wanted(self) -> list[ArtifactStep[Any]]:
        """Of a run, only the results are wanted, so weights that were deleted are not trained again."""
        trainings = [trial.training.result_only() for trial in self.trials]
        scores = [step for trial in self.trials for step in trial.scoring_steps]
        return [*self.steps, *self.arithmetic, *trainings, *scores]


Rounds: TypeAlias = Generator[Round, None, T]


def together(studies: Iterable[Rounds[T]]) -> Rounds[list[T]]:
    """Several studies in step with each other, so that their runs keep the workers busy and share their trunks."""
    going = dict(enumerate(studies))
    results: dict[int, T] = {}
    while going:
        rounds = []
        for index, study in list(going.items()):
            try:
                rounds.append(next(study))
            except StopIteration as end:
                results[index] = end.value
                del going[index]
        if rounds:
            yield Round(
                "; ".join(dict.fromkeys(each.title for each in rounds)),
                [trial for each in rounds for trial in each.trials],
                [step for each in rounds for step in each.steps],
                [step for each in rounds for step in each.arithmetic],
            )
    return [results[index] for index in sorted(results)]
