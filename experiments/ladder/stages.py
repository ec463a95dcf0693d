"""The steps of a ladder. Making them runs nothing."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from marin_scaling import CandidateConfig, ScalingWarning
from marin_steps import ArtifactStep, Resources, StepContext

from experiments.errors import LadderError
from experiments.ladder.analysis import Analysis, AnalysisConfig, FinishedRun, RunTable, analyse, optimal_candidate
from experiments.ladder.corpus import Corpus
from experiments.ladder.hardware import resources_for
from experiments.ladder.recipes import recipe_of
from experiments.ladder.report import ReportConfig, write_ladder_report
from experiments.ladder.settings import Ladder, Target
from experiments.ladder.training import VOLATILE, RunResult, TrainingRun, train_run

# Even the smallest run compiles and is scored, which takes about as long as this many FLOPs on a core.
_OVERHEAD_FLOPS = 5e10
# With fewer, rounding to whole steps can miss a budget by more than 1%.
_FEWEST_STEPS = 50


@dataclass(frozen=True)
class Run:
    mixture: str
    budget: float
    candidate: CandidateConfig
    seed: int
    step: ArtifactStep[RunResult]

    def finished(self, result: RunResult) -> FinishedRun:
        return FinishedRun(self.step.name, self.budget, result)


class Stages:
    def __init__(self, ladder: Ladder) -> None:
        self.ladder = ladder
        self.corpus = Corpus(ladder)
        self.recipe = recipe_of(ladder, self.corpus.vocab_size)
        table = ladder.sweep.table
        self._table = ArtifactStep.adopt("tables/runs", table.version, table.path) if table else None
        self._check_budgets()

    def _check_budgets(self) -> None:
        """A budget that the recipe cannot serve must fail now, and not after the sweep."""
        ladder = self.ladder
        needs = [("budgets", budget, 3) for budget in self._budgets] + [("targets", t.flops, 1) for t in ladder.targets]
        for key, budget, least in needs:
            if (count := len(self.recipe.candidates(budget))) < least:
                raise LadderError(
                    f"{key}: the {ladder.recipe.name} recipe has {count} model size{'s' * (count != 1)} for "
                    f"{budget:g} FLOPs with a vocabulary of {self.corpus.vocab_size:,}, and this needs {least}. "
                    "Move the budget, or choose another recipe or other widths."
                )
        for target in ladder.targets:
            if target.batch_size and (steps := self.expected_candidate(target).train_steps) < _FEWEST_STEPS:
                raise LadderError(
                    f"targets: a batch_size of {target.batch_size:,} leaves {steps} of at least {_FEWEST_STEPS} steps "
                    f"for {target.flops:g} FLOPs. It counts rows of {self.recipe.seq_len:,} tokens, and not tokens."
                )

    def sweep(self) -> list[Run]:
        """The runs that the sweep starts with."""
        return [
            self.sweep_run(mixture, budget, candidate)
            for mixture in self.ladder.weights
            for budget in self._budgets
            for candidate in self.recipe.likeliest(budget, self.ladder.sweep.sizes)
        ]

    def sweep_run(self, mixture: str, budget: float, candidate: CandidateConfig) -> Run:
        resources = resources_for(self.ladder.hardware, candidate)
        return self._run(mixture, budget, candidate, self.ladder.sweep.seed, resources)

    def analysis(self, mixture: str, sweep: list[Run]) -> ArtifactStep[Analysis]:
        ladder, recipe, table = self.ladder, self.recipe, self.ladder.sweep.table
        own = sorted((run for run in sweep if run.mixture == mixture), key=lambda r: (r.budget, r.candidate.params))
        targets = {target.flops: target.batch_size for target in ladder.targets}

        def build_config(ctx: StepContext) -> AnalysisConfig:
            runs: RunTable | tuple[FinishedRun, ...] = tuple(run.finished(ctx.resolved(run.step)) for run in own)
            if table and self._table:
                runs = RunTable(ctx.artifact_path(self._table), table.metric, table.where, len(ladder.weights) > 1)
            return AnalysisConfig(mixture, runs, ladder.metric, recipe.heuristic, recipe.seq_len, targets)

        return ArtifactStep(f"forecasts/{mixture}", "1", analyse, build_config)

    def target_runs(self, mixture: str, target: Target, candidate: CandidateConfig) -> list[Run]:
        resources = self._target_resources(target, candidate)
        return [self._run(mixture, target.flops, candidate, seed, resources) for seed in self._seeds(target)]

    def expected_candidate(self, target: Target) -> CandidateConfig:
        """The target's model if the sweep finds the law that the recipe expects."""
        recipe = self.recipe
        with warnings.catch_warnings(action="ignore", category=ScalingWarning):  # The real fit gives its own.
            return optimal_candidate(recipe.expected, recipe.heuristic, recipe.seq_len, target.flops, target.batch_size)

    def expected_targets(self) -> list[Run]:
        return [
            run
            for mixture in self.ladder.weights
            for target in self.ladder.targets
            for run in self.target_runs(mixture, target, self.expected_candidate(target))
        ]

    def deferred_runs(self, mixture: str, analysis: ArtifactStep[Analysis]) -> list[ArtifactStep[RunResult]]:
        """The target runs as steps that read their model from `analysis`, for a graph that must exist up front."""

        def run_of(index: int, target: Target, seed: int) -> ArtifactStep[RunResult]:
            return self._training_step(
                f"runs/{_compact(target.flops)}-optimal-s{seed}",
                mixture,
                lambda ctx: ctx.resolved(analysis).predictions[index].candidate,
                seed,
                resources=self._target_resources(target, self.expected_candidate(target)),
                cost=target.flops / _OVERHEAD_FLOPS,
            )

        targets = enumerate(self.ladder.targets)
        return [run_of(index, target, seed) for index, target in targets for seed in self._seeds(target)]

    def report(
        self, sweep: list[Run], analyses: dict[str, ArtifactStep[Analysis]], targets: list[Run]
    ) -> ArtifactStep[None]:
        ladder, corpus = self.ladder, self.corpus
        steps: list[ArtifactStep[Any]] = [*corpus.inputs, *corpus.caches.values(), *filter(None, [self._table])]
        steps += [*(run.step for run in sweep), *analyses.values(), *(run.step for run in targets)]
        fingerprints = tuple((step.name, step.version, step.fingerprint()) for step in dict.fromkeys(steps))

        def build_config(ctx: StepContext) -> ReportConfig:
            def by_mixture(runs: list[Run]) -> dict[str, tuple[FinishedRun, ...]]:
                return {m: tuple(r.finished(ctx.resolved(r.step)) for r in runs if r.mixture == m) for m in analyses}

            results = {mixture: ctx.resolved(step) for mixture, step in analyses.items()}
            return ReportConfig(
                ladder.title,
                ladder.metric,
                results,
                by_mixture(sweep),
                by_mixture(targets),
                fingerprints,
                ctx.output_path,
            )

        return ArtifactStep("report", "1", write_ladder_report, build_config)

    @property
    def _budgets(self) -> list[float]:
        return [] if self._table else self.ladder.budgets

    def _seeds(self, target: Target) -> list[int]:
        return target.seeds or self.ladder.seeds

    def _target_resources(self, target: Target, candidate: CandidateConfig) -> Resources:
        side_by_side = len(self.ladder.weights) * sum(len(self._seeds(each)) for each in self.ladder.targets)
        return resources_for(self.ladder.hardware, candidate, target, side_by_side)

    def _run(self, mixture: str, budget: float, candidate: CandidateConfig, seed: int, resources: Resources) -> Run:
        # The name says neither which mixture nor whether this is a target, so a run that changes role is reused.
        step = self._training_step(
            f"runs/{_compact(budget)}-d{candidate.model_config.hidden_dim}-s{seed}",
            mixture,
            lambda ctx: candidate,
            seed,
            resources=resources,
            cost=1 + candidate.flops / _OVERHEAD_FLOPS,
            affinity=(candidate.model_config, candidate.batch_size),
        )
        return Run(mixture, budget, candidate, seed, step)

    def _training_step(
        self,
        name: str,
        mixture: str,
        candidate: Callable[[StepContext], CandidateConfig],
        seed: int,
        resources: Resources,
        **options: Any,
    ) -> ArtifactStep[RunResult]:
        def build_config(ctx: StepContext) -> TrainingRun:
            data, numerics, rows = self.corpus.mixture(ctx, mixture), self.recipe.numerics, self.ladder.validation_rows
            return TrainingRun(data, candidate(ctx), seed, numerics, rows, ctx.output_path, resources.cpus)

        return ArtifactStep(
            name, "1", train_run, build_config, resources=resources, resumable=True, volatile=VOLATILE, **options
        )


def _compact(flops: float) -> str:
    return f"{flops:g}".replace("+", "")
