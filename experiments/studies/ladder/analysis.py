"""From one arm's sweep to its law, and to a forecast and a model for each budget.

The names and fields of these classes are in stored fingerprints and results.
"""

import dataclasses
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field

from marin_scaling import (
    CandidateConfig,
    CompletedAdamH,
    Forecast,
    IsoFlopRecord,
    ScalingFit,
    ScalingWarning,
    fit_scaling_laws,
    forecast_law,
    forecast_loss,
    predict_optimal_config,
    read_runs,
)
from marin_steps import ArtifactStep, StepContext

from experiments.errors import LadderError, suggestion
from experiments.files import local_copy
from experiments.runs import Arm, RunResult
from experiments.studies.ladder.settings import FinishedRuns, Target


@dataclass(frozen=True)
class FinishedRun:
    """A run that was scored as it ended. With these a graph can be whole before anything has run."""

    name: str
    budget: float
    result: RunResult

    def record(self, label: str, metric: str) -> IsoFlopRecord:
        run = self.result.candidate
        assert run is not None
        return IsoFlopRecord(
            run.tokens, self.result.scores[metric], run.flops, run.params, label, self.budget, self.name
        )


@dataclass(frozen=True)
class RunTable:
    path: str
    metric: str | None
    where: dict[str, str]
    is_shared: bool
    """Between mixtures, so that each must find its own label."""


@dataclass(frozen=True)
class AnalysisConfig:
    label: str
    runs: tuple[FinishedRun | IsoFlopRecord, ...] | RunTable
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


@dataclass(frozen=True)
class Analysis:
    alpha: float
    A: float
    budgets: tuple[Optimum, ...]
    predictions: tuple[Prediction, ...]
    warnings: tuple[str, ...]
    records: tuple[IsoFlopRecord, ...]


SweepRow = IsoFlopRecord | tuple[float, ArtifactStep[RunResult]]
"""A run's record, or its budget and the step whose result holds its scores."""


def analysis_step(
    arm: Arm,
    rows: Sequence[SweepRow] | FinishedRuns,
    targets: Sequence[Target],
    is_only_arm: bool,
    has_climbed: bool = False,
) -> ArtifactStep[Analysis]:
    batch_sizes = {target.flops: target.batch_size for target in targets if target.flops}
    recipe = arm.recipe

    def build_config(ctx: StepContext) -> AnalysisConfig:
        runs: RunTable | tuple[FinishedRun | IsoFlopRecord, ...]
        if isinstance(rows, FinishedRuns):
            table = ctx.artifact_path(ArtifactStep.adopt("tables/runs", rows.version, rows.path))
            runs = RunTable(table, rows.metric, rows.where, not is_only_arm)
        else:
            runs = tuple(
                row if isinstance(row, IsoFlopRecord) else FinishedRun(row[1].name, row[0], ctx.resolved(row[1]))
                for row in rows
            )
        metric, by_flops = arm.scoring.metric, dict(sorted(batch_sizes.items()))
        return AnalysisConfig(arm.name, runs, metric, recipe.rules, recipe.seq_len, by_flops, has_climbed)

    return ArtifactStep(f"forecasts/{arm.name}", "1", analyse, build_config)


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
    doubts = () if config.has_climbed else laws.warnings[label]
    candidates = [
        optimal_candidate(law, config.heuristic, config.seq_len, flops, batch_size)
        for flops, batch_size in config.targets.items()
    ]
    forecasts = forecast_loss(records, list(config.targets))
    return Analysis(
        law.alpha,
        law.A,
        budgets=tuple(Optimum(b.flops, b.optimal_tokens, b.bracketed) for b in laws.budgets[label]),
        predictions=tuple(map(Prediction, forecasts, candidates)),
        warnings=tuple(dict.fromkeys([*doubts, *(note for f in forecasts for note in f.warnings)])),
        records=tuple(records),
    )


def optimal_candidate(
    law: ScalingFit, heuristic: CompletedAdamH, seq_len: int, flops: float, batch_size: int | None
) -> CandidateConfig:
    width = predict_optimal_config({"ladder": law}, flops, "ladder", heuristic, seq_len).model_config.hidden_dim
    return heuristic.candidate(width, flops, seq_len, batch_size)


def _records(config: AnalysisConfig) -> list[IsoFlopRecord]:
    if not isinstance(config.runs, RunTable):
        return [r.record(config.label, config.metric) if isinstance(r, FinishedRun) else r for r in config.runs]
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
