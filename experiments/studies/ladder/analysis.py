"""From one variant's sweep to its law, and to a forecast and a model for each budget.

The names and fields of these classes are in stored fingerprints and results.
"""

import dataclasses
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field

from marin_scaling import (
    CandidateConfig,
    ChosenModel,
    CompletedAdamH,
    Forecast,
    IsoFlopRecord,
    ModelForecast,
    ScalingFit,
    ScalingWarning,
    best_candidate,
    fit_scaling_laws,
    forecast_law,
    forecast_loss,
    forecast_models,
    predict_optimal_config,
    read_runs,
)
from marin_steps import ArtifactStep, StepContext

from experiments.errors import LadderError, suggestion
from experiments.files import local_copy
from experiments.runs import Scores, Variant
from experiments.studies.scope import Scope


@dataclass(frozen=True)
class ScoredRun:
    """A record whose loss is another step's result. With these a graph can be whole before anything has run."""

    record: IsoFlopRecord
    scores: Scores


@dataclass(frozen=True)
class RunTable:
    path: str
    metric: str | None
    where: dict[str, str]
    is_shared: bool
    """Several variants read it, so each must find its own label there."""


@dataclass(frozen=True)
class AnalysisConfig:
    label: str
    runs: tuple[ScoredRun | IsoFlopRecord, ...] | RunTable
    metric: str
    heuristic: CompletedAdamH
    seq_len: int
    targets: dict[float, int | None]
    """Each budget to forecast, and the batch size to train it with if not the recipe's."""
    has_climbed: bool = field(default=False, metadata={"fingerprint": "unless_default"})
    """Its largest budgets then have too few runs for a parabola, on purpose."""


@dataclass(frozen=True)
class Optimum:
    flops: float
    optimal_tokens: float | None
    bracketed: bool


@dataclass(frozen=True)
class Prediction:
    forecast: Forecast
    candidate: CandidateConfig
    of_candidate: ModelForecast | None = field(default=None, metadata={"fingerprint": "unless_default"})
    """The recipe's nearest size does a little worse than the ideal one."""


@dataclass(frozen=True)
class Analysis:
    alpha: float
    A: float
    budgets: tuple[Optimum, ...]
    predictions: tuple[Prediction, ...]
    warnings: tuple[str, ...]
    records: tuple[IsoFlopRecord, ...]


def analysis_step(
    variant: Variant,
    scope: Scope,
    rows: Callable[[StepContext], tuple[ScoredRun | IsoFlopRecord, ...]],
    has_climbed: bool = False,
) -> ArtifactStep[Analysis]:
    """It reads the scope's table of finished runs, if there is one, in place of `rows`."""
    recipe, finished = variant.recipe, scope.sweep.table
    batch_sizes = {target.flops: target.batch_size for target in scope.targets if target.flops}

    def build_config(ctx: StepContext) -> AnalysisConfig:
        runs: RunTable | tuple[ScoredRun | IsoFlopRecord, ...]
        if finished:
            path = ctx.artifact_path(ArtifactStep.adopt("tables/runs", finished.version, finished.path))
            runs = RunTable(path, finished.metric, finished.where, is_shared=scope.variant_count > 1)
        else:
            runs = rows(ctx)
        metric, by_flops = variant.scoring.metric, dict(sorted(batch_sizes.items()))
        return AnalysisConfig(variant.name, runs, metric, recipe.rules, recipe.seq_len, by_flops, has_climbed)

    return ArtifactStep(f"forecasts/{variant.name}", "1", analyse, build_config, quiet=True, cheap=True)


def analyse(config: AnalysisConfig) -> Analysis:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ScalingWarning)
        analysis = _analyse(config)
    assumed = [str(warning.message) for warning in caught if warning.category is ScalingWarning]
    return dataclasses.replace(analysis, warnings=(*analysis.warnings, *assumed))


def _analyse(config: AnalysisConfig) -> Analysis:
    label, records = config.label, _records(config)
    laws = fit_scaling_laws(records)
    if label not in laws.scaling_fits and not config.has_climbed:
        raise LadderError("\n".join([f"The runs of {label!r} give no law.", *laws.warnings[label]]))
    law = forecast_law(records) if config.has_climbed else laws.scaling_fits[label]
    fit_warnings = () if config.has_climbed else laws.warnings[label]
    candidates = [_best_size(config, records, law, flops) for flops in config.targets]
    forecasts = forecast_loss(records, list(config.targets))
    models = [ChosenModel(each.params, each.tokens, flops=each.flops) for each in candidates]
    return Analysis(
        law.alpha,
        law.A,
        budgets=tuple(Optimum(b.flops, b.optimal_tokens, b.bracketed) for b in laws.budgets[label]),
        predictions=tuple(map(Prediction, forecasts, candidates, forecast_models(records, models) if models else ())),
        warnings=tuple(dict.fromkeys([*fit_warnings, *(note for f in forecasts for note in f.warnings)])),
        records=tuple(records),
    )


def _best_size(config: AnalysisConfig, records: list[IsoFlopRecord], law: ScalingFit, flops: float) -> CandidateConfig:
    recipe, seq_len = config.heuristic, config.seq_len
    if recipe == CompletedAdamH():  # Delphi's own suite keeps Delphi's rule, and so its three models.
        best = predict_optimal_config({config.label: law}, flops, config.label, recipe, seq_len)
    else:
        best = best_candidate(records, recipe.candidates(flops, seq_len))
    return recipe.candidate(best.model_config.hidden_dim, flops, seq_len, config.targets[flops])


def _records(config: AnalysisConfig) -> list[IsoFlopRecord]:
    if not isinstance(config.runs, RunTable):
        return [
            dataclasses.replace(run.record, metric=getattr(run.scores, config.metric))
            if isinstance(run, ScoredRun)
            else run
            for run in config.runs
        ]
    with local_copy(config.runs.path) as path:
        records = read_runs(path, config.runs.metric, where=config.runs.where)
    labels = {record.label for record in records}
    if len(labels) == 1 and not config.runs.is_shared:
        return [dataclasses.replace(record, label=config.label) for record in records]
    if config.label not in labels:
        raise LadderError(
            f"With several labels or mixtures, each mixture needs the name of a label, and {config.runs.path} has "
            f"none called {config.label!r}. {suggestion(config.label, sorted(labels))}"
        )
    return [record for record in records if record.label == config.label]
