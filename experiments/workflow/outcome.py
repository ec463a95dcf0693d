"""What a ladder found, as plain values. `delphi run --json` prints them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from marin_scaling import AccuracyForecast, Comparison, IsoFlopRecord, VariantComparison

from experiments.runs import Measured, Run
from experiments.studies.ladder.analysis import Optimum
from experiments.studies.ladder.study import MOST_EPOCHS, Aim, LadderStudy
from experiments.studies.mixture.study import Searched
from experiments.studies.tuning.law import TunedRates
from experiments.studies.variants.difference import Difference, paired_difference
from experiments.workflow.order import Workflow


@dataclass(frozen=True)
class TaskOutcome:
    observed: float | None
    forecast: float | None = None
    low: float | None = None
    high: float | None = None
    reason: str | None = None
    """Why there is no forecast."""


@dataclass(frozen=True)
class TargetOutcome:
    flops: float
    forecast: float | None
    low: float | None
    high: float | None
    observed: float | None
    """The mean over the seeds that did not diverge."""
    hidden_dim: int
    num_layers: int
    params: int
    total_params: int
    tokens: int
    runs: tuple[str, ...] = field(metadata={"fingerprint": "never"})
    """Each seed's output folder, which `load_model` and `delphi sft` take. Empty until it is trained."""
    optimal_params: float | None
    assumes_fresh_text: bool
    is_a_test: bool
    """False where the forecast was fitted to runs that reach as far."""
    sources: dict[str, float]
    tasks: dict[str, TaskOutcome]
    mean_accuracy: TaskOutcome | None
    against_baseline: Difference | None


@dataclass(frozen=True)
class ArmOutcome:
    alpha: float | None = None
    A: float | None = None
    budgets: tuple[Optimum, ...] = ()
    targets: tuple[TargetOutcome, ...] = ()
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class Findings:
    metric: str
    baseline: str
    mixtures: dict[str, ArmOutcome]
    """By the name of a variant, or where there are none, of a mixture."""
    comparisons: tuple[Comparison, ...]
    variants: dict[str, VariantComparison]
    search: Searched | None
    tuning: dict[str, TunedRates]
    bytes_per_token: dict[str, dict[str, float]]
    """In each source, for each tokenizer that was learnt."""
    warnings: tuple[str, ...]


def findings_of(workflow: Workflow) -> Findings:
    """Of the studies that have been followed so far."""
    lab, searched, verdicts = workflow.lab, workflow.searched, workflow.verdicts
    learnt = [corpus.tokenizer for settings, corpus in workflow.makers.corpora.items() if settings.train]
    notes = [*workflow.overlaps, *(f"{each.arm.name}: {note}" for each in workflow.tunings for note in each.notes)]
    return Findings(
        workflow.ladder.metric,
        workflow.arms[0].name,
        {study.arm.name: _arm_outcome(study, workflow.studies[0]) for study in workflow.studies},
        verdicts.by_law,
        verdicts.variants,
        searched,
        {each.arm.name: each.rates for each in workflow.tunings},
        {step.name: lab.result(step).bytes_per_token for step in learnt if lab.is_finished(step)},
        tuple(notes),
    )


def _arm_outcome(study: LadderStudy, baseline: LadderStudy) -> ArmOutcome:
    targets = tuple(_target_outcome(study, aim, baseline) for aim in study.aims)
    notes = [*_run_notes(study), *study.notes]
    if (analysis := study.analysis) is None:
        return ArmOutcome(targets=targets, warnings=tuple(notes))
    warnings = tuple(dict.fromkeys([*notes, *analysis.warnings]))
    return ArmOutcome(analysis.alpha, analysis.A, analysis.budgets, targets, warnings)


def _run_notes(study: LadderStudy) -> Iterator[str]:
    measured = study.measured
    yield from (f"runs/{each.run.name}: {each.result.divergence}" for each in measured if each.result.divergence)
    unplanned = [each for each in measured if each.run.role != "repeats"]
    uses = [(use.epochs, use.source, each.run.name) for each in unplanned for use in each.result.sources]
    epochs, source, run = max(uses, default=(0, "", ""))
    if epochs > MOST_EPOCHS:
        is_counted = any(each.run.role == "repeats" for each in measured)
        caveat = "and small runs measured by how much" if is_counted else "which the law does not foresee"
        yield f"runs/{run} read {source} {epochs:.1f} times. Repeated text is worth less than new, {caveat}."
    tasks = {name: score for each in measured for name, score in each.tasks.items()}
    yield from (f"tasks.{name}: {note}" for name, score in tasks.items() for note in score.too_long.notes())


def _target_outcome(study: LadderStudy, aim: Aim, baseline: LadderStudy) -> TargetOutcome:
    metric, expected = study.arm.scoring.metric, aim.expected
    runs = study.target_runs(aim)
    run, finished = runs[0], [each for each in aim.measured if not each.result.divergence]
    partners = [each for other in baseline.aims if other.target == aim.target for each in other.measured]
    scored = finished[0].scores.sources if finished else {}
    tasks, mean_accuracy = _task_outcomes(list(study.arm.scoring.tasks), finished, aim.accuracy)
    return TargetOutcome(
        flops=aim.target.flops or run.flops,
        forecast=expected.loss if expected else None,
        low=expected.low if expected else None,
        high=expected.high if expected else None,
        observed=_mean([getattr(each.scores, metric) for each in finished]),
        hidden_dim=run.width,
        num_layers=run.model.num_layers,
        params=run.params,
        total_params=run.total_params,
        tokens=int(run.tokens),
        runs=tuple(each.folder for each in aim.measured),
        optimal_params=aim.optimal_params,
        assumes_fresh_text=bool(expected and expected.assumes_fresh_text),
        is_a_test=bool(expected) and _is_beyond_the_fit(aim, run, study.records),
        sources={
            name: fmean(getattr(e.scores.sources[name], metric) for e in finished if name in e.scores.sources)
            for name in scored
        },
        tasks=tasks,
        mean_accuracy=mean_accuracy,
        against_baseline=None if study is baseline else paired_difference(partners, aim.measured, metric),
    )


def _is_beyond_the_fit(aim: Aim, run: Run, fitted: Sequence[IsoFlopRecord]) -> bool:
    if aim.target.flops:
        return aim.target.flops > max(each.budget or each.flops for each in fitted)
    return any(
        getattr(run, size) > max(getattr(each, size) for each in fitted) for size in ("flops", "params", "tokens")
    )


def _task_outcomes(
    names: Sequence[str], finished: Sequence[Measured], expected: AccuracyForecast | None
) -> tuple[dict[str, TaskOutcome], TaskOutcome | None]:
    def outcome(among: Sequence[str], name: str | None) -> TaskOutcome:
        observed = _mean([each.tasks[task].accuracy for each in finished for task in among])
        forecast = expected and (expected.tasks.get(name) if name else expected.mean)
        if not forecast:
            return TaskOutcome(observed)
        return TaskOutcome(observed, forecast.value, forecast.low, forecast.high, forecast.reason)

    return {name: outcome([name], name) for name in names}, outcome(names, None) if len(names) > 1 else None


def _mean(values: Sequence[float]) -> float | None:
    return fmean(values) if values and all(map(math.isfinite, values)) else None
