"""A ladder in rounds: run some steps, read their results, and make the next steps from them."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from marin_scaling import fit_scaling_laws, next_candidate
from marin_steps import ArtifactStep, StepRunner

from experiments.builder import Builder
from experiments.ladder.analysis import Analysis
from experiments.ladder.preflight import check_before_training
from experiments.ladder.stages import Run, Stages


class Round(NamedTuple):
    title: str
    steps: list[ArtifactStep[Any]]


class Rounds:
    """Whoever iterates must see that each round's steps are in the store before asking for the next round.

    The attributes hold what has been decided so far.
    """

    def __init__(self, stages: Stages, runner: StepRunner) -> None:
        self._stages, self._runner = stages, runner
        self.sweep: list[Run] = []
        self.analyses: dict[str, ArtifactStep[Analysis]] = {}
        self.targets: list[Run] = []
        self.report: ArtifactStep[None] | None = None

    def __iter__(self) -> Iterator[Round]:
        stages, ladder = self._stages, self._stages.ladder
        added: Counter[tuple[str, float]] = Counter()
        title, runs = "Sweep", stages.sweep()
        while runs:
            self.sweep += runs
            yield _training_round(title, runs)
            title = "More sizes, for budgets whose minimum is not bracketed"
            runs = [run for run in self._repairs() if added[run.mixture, run.budget] < ladder.sweep.extra_sizes]
            added.update((run.mixture, run.budget) for run in runs)

        # The forecast is in the store before the run that checks it starts.
        self.analyses = {mixture: stages.analysis(mixture, self.sweep) for mixture in ladder.weights}
        yield Round("Fit and forecast", list(self.analyses.values()))

        for mixture, step in self.analyses.items():
            for target, prediction in zip(ladder.targets, self._runner.result(step).predictions, strict=True):
                self.targets += stages.target_runs(mixture, target, prediction.candidate)
        if self.targets:
            yield _training_round("Predicted-optimal models", self.targets)

        self.report = stages.report(self.sweep, self.analyses, self.targets)
        yield Round("Report", [self.report])

    def _repairs(self) -> Iterator[Run]:
        """One further size for each budget that lacks a minimum, where the recipe has one."""
        stages = self._stages
        finished = [(run.mixture, run.finished(self._runner.result(run.step))) for run in self.sweep]
        laws = fit_scaling_laws([run.record(mixture, stages.ladder.metric) for mixture, run in finished])
        for mixture, budgets in laws.budgets.items():
            for budget in budgets:
                if candidate := next_candidate(budget, stages.recipe.candidates(budget.flops)):
                    yield stages.sweep_run(mixture, budget.flops, candidate)


def build_rounds(stages: Stages, builder: Builder) -> Rounds:
    check_before_training(stages, builder.runner)
    rounds = Rounds(stages, builder.runner)
    for title, steps in rounds:
        builder.build(title, steps)
    return rounds


def _training_round(title: str, runs: list[Run]) -> Round:
    flops = sum(run.candidate.flops for run in runs)
    return Round(f"{title}: {len(runs)} run{'s' * (len(runs) > 1)}, {flops:.2g} FLOPs", [run.step for run in runs])
