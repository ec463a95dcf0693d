"""From one mixture's runs to its law, and to a forecast and a model for each target."""

import dataclasses
import warnings
from dataclasses import dataclass

from marin_scaling import (
    CandidateConfig,
    CompletedAdamH,
    Forecast,
    IsoFlopRecord,
    ScalingFit,
    ScalingWarning,
    fit_scaling_laws,
    forecast_loss,
    predict_optimal_config,
    read_runs,
)

from experiments.errors import LadderError, suggestion
from experiments.files import local_copy
from experiments.ladder.training import RunResult


@dataclass(frozen=True)
class FinishedRun:
    name: str
    budget: float
    result: RunResult

    def record(self, label: str, metric: str) -> IsoFlopRecord:
        run = self.result.candidate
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
    runs: tuple[FinishedRun, ...] | RunTable
    metric: str
    heuristic: CompletedAdamH
    seq_len: int
    targets: dict[float, int | None]
    """Each budget to forecast, and the batch size to train it with if not the recipe's."""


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


def analyse(config: AnalysisConfig) -> Analysis:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ScalingWarning)
        analysis = _analyse(config)
    assumed = [str(warning.message) for warning in caught if warning.category is ScalingWarning]
    return dataclasses.replace(analysis, warnings=(*analysis.warnings, *assumed))


def _analyse(config: AnalysisConfig) -> Analysis:
    label, records = config.label, _records(config)
    laws = fit_scaling_laws(records)
    if label not in laws.scaling_fits:
        remedy = "Raise sweep.extra_sizes, widen recipe.overrides.widths, or move the budgets. Finished runs are kept."
        raise LadderError("\n".join([f"The runs of {label!r} give no law.", *laws.warnings[label], remedy]))
    law = laws.scaling_fits[label]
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
        warnings=tuple(dict.fromkeys([*laws.warnings[label], *(note for f in forecasts for note in f.warnings)])),
        records=tuple(records),
    )


def optimal_candidate(
    law: ScalingFit, heuristic: CompletedAdamH, seq_len: int, flops: float, batch_size: int | None
) -> CandidateConfig:
    width = predict_optimal_config({"ladder": law}, flops, "ladder", heuristic, seq_len).model_config.hidden_dim
    return heuristic.candidate(width, flops, seq_len, batch_size)


def _records(config: AnalysisConfig) -> list[IsoFlopRecord]:
    if not isinstance(config.runs, RunTable):
        return [run.record(config.label, config.metric) for run in config.runs]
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
