"""Running a ladder, and what it found."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from statistics import fmean

from marin_scaling import Comparison, compare_labels
from marin_steps import StepRunner

from experiments.builder import Builder
from experiments.ladder.analysis import Optimum, Prediction
from experiments.ladder.report import REPORT_FILE
from experiments.ladder.rounds import build_rounds
from experiments.ladder.stages import Run, Stages
from experiments.ladder.training import RunResult

# Up to here, repeated text is about as good as new: Muennighoff et al., arXiv 2305.16264.
_MOST_EPOCHS = 4


@dataclass(frozen=True)
class TargetOutcome:
    flops: float
    forecast: float
    low: float
    high: float
    observed: float | None
    """The mean over the seeds that did not diverge."""
    hidden_dim: int
    num_layers: int
    params: int
    tokens: int
    runs: tuple[str, ...]
    """Each seed's output folder, which `load_model` and `delphi sft` take."""


@dataclass(frozen=True)
class MixtureOutcome:
    alpha: float
    A: float
    budgets: tuple[Optimum, ...]
    targets: tuple[TargetOutcome, ...]
    warnings: tuple[str, ...]


@dataclass(frozen=True)
class Outcome:
    report: str
    built: int
    cached: int
    metric: str
    mixtures: dict[str, MixtureOutcome]
    comparisons: tuple[Comparison, ...]


def run_ladder(stages: Stages, builder: Builder) -> Outcome:
    runner, metric = builder.runner, stages.ladder.metric
    rounds = build_rounds(stages, builder)
    assert rounds.report is not None

    analyses = {mixture: runner.result(step) for mixture, step in rounds.analyses.items()}
    mixtures = {}
    for mixture, analysis in analyses.items():
        sweep, targets = ([run for run in runs if run.mixture == mixture] for runs in (rounds.sweep, rounds.targets))
        notes = _notes({run.step.name: runner.result(run.step) for run in sweep + targets})
        checked = tuple(_check(prediction, targets, runner, metric) for prediction in analysis.predictions)
        mixtures[mixture] = MixtureOutcome(
            analysis.alpha, analysis.A, analysis.budgets, checked, (*notes, *analysis.warnings)
        )
    records = [record for analysis in analyses.values() for record in analysis.records]
    budgets = sorted(
        {*(b.flops for a in analyses.values() for b in a.budgets), *(t.flops for t in stages.ladder.targets)}
    )
    comparisons = tuple(compare_labels(records, budgets)) if len(analyses) > 1 else ()
    report = f"{rounds.report.path(runner.prefix)}/{REPORT_FILE}"
    return Outcome(report, builder.built, builder.cached, metric, mixtures, comparisons)


def _notes(results: dict[str, RunResult]) -> Iterator[str]:
    yield from (f"{name}: {result.divergence}" for name, result in results.items() if result.divergence)
    uses = [(use.epochs, use.name, name) for name, result in results.items() for use in result.sources]
    epochs, source, run = max(uses, default=(0, "", ""))
    if epochs > _MOST_EPOCHS:
        yield (
            f"{run} read {source.removeprefix('tokens/')} {epochs:.1f} times. Repeated text is worth less than new, "
            "which a law does not foresee."
        )


def _check(prediction: Prediction, targets: Iterable[Run], runner: StepRunner, metric: str) -> TargetOutcome:
    forecast, candidate = prediction.forecast, prediction.candidate
    steps = [run.step for run in targets if run.budget == forecast.flops]
    scores = [score for step in steps if math.isfinite(score := runner.result(step).scores[metric])]
    return TargetOutcome(
        flops=forecast.flops,
        forecast=forecast.loss,
        low=forecast.low,
        high=forecast.high,
        observed=fmean(scores) if scores else None,
        hidden_dim=candidate.model_config.hidden_dim,
        num_layers=candidate.model_config.num_layers,
        params=candidate.params,
        tokens=candidate.tokens,
        runs=tuple(step.path(runner.prefix) for step in steps),
    )
