"""All that the command and the report say about one label."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from marin_scaling._errors import ScalingError
from marin_scaling._forecast.accuracy import AccuracyForecast, predict_accuracy
from marin_scaling._forecast.anywhere import Blend, fit_blend
from marin_scaling._forecast.budgets import SmallerModel, trade, within_corpus
from marin_scaling._forecast.compare import Comparison, compare, usual_budgets
from marin_scaling._forecast.models import AnyModel, ModelForecast, predict_models
from marin_scaling._forecast.optimal import Forecast, Forecaster, fit_forecaster
from marin_scaling._isoflop.laws import ScalingFit, Sweep, fit_sweep, sweep_warnings
from marin_scaling._planning.design import is_same_run
from marin_scaling._records import IsoFlopRecord, by_label

_NEXT_BUDGET = 3


class NextRun(NamedTuple):
    flops: float
    params: float
    tokens: float
    purpose: str


@dataclass(frozen=True)
class Question:
    """`chosen` are the models to forecast: for every label, or by label."""

    budgets: Sequence[float] = ()
    chosen: Sequence[AnyModel] | Mapping[str, Sequence[AnyModel]] = ()
    unique_tokens: float | None = None
    chance: Mapping[str, float] = field(default_factory=dict)
    wants_trade: bool = False

    def models(self, label: str) -> Sequence[AnyModel]:
        return self.chosen.get(label, ()) if isinstance(self.chosen, Mapping) else self.chosen


@dataclass(frozen=True)
class Analysis:
    """A warning explains each part that the runs do not allow. `accuracies` are of `forecasts`, then of `models`."""

    label: str
    sweep: Sweep
    question: Question
    forecaster: Forecaster | None = None
    forecasts: Sequence[Forecast] = ()
    blend: Blend | None = None
    models: Sequence[ModelForecast] = ()
    accuracies: Sequence[AccuracyForecast] = ()
    smaller: Sequence[SmallerModel] = ()
    warnings: tuple[str, ...] = ()

    def noting(self, *notes: str) -> "Analysis":
        return replace(self, warnings=tuple(dict.fromkeys([*self.warnings, *notes])))

    def forecast_of(self, run: IsoFlopRecord) -> Forecast | ModelForecast | None:
        """A chosen model's, if the run is one, or else that of the optimal run at its compute."""
        for model in self.models:
            if is_same_run(run, replace(run, params=model.params, tokens=model.tokens)):
                return model
        if self.forecaster is None:
            return None
        forecasts = self.forecaster.predict([run.budget or run.flops])
        return (within_corpus(self.blend, forecasts, self.question.unique_tokens) if self.blend else forecasts)[0]

    def has_fitted(self, run: IsoFlopRecord) -> bool:
        return any(is_same_run(run, own) and run.metric == own.metric for own in self.sweep.usable)

    @property
    def law(self) -> ScalingFit | None:
        return self.forecaster.law if self.forecaster else self.sweep.law

    @property
    def next_run(self) -> NextRun | None:
        """The cheapest step towards bracketing a budget that was swept, or else a test of the forecast."""
        for budget in self.sweep.budgets:
            swept = self.sweep.law is None or len({run.params for run in budget.tried}) > 1
            if swept and budget.next_params and budget.next_tokens:
                return NextRun(budget.flops, budget.next_params, budget.next_tokens, "to bracket that budget")
        if self.forecaster is None:
            return None
        (forecast,) = self.forecaster.predict([float(f"{_NEXT_BUDGET * self.forecaster.flops_range[1]:.0e}")])
        return NextRun(forecast.flops, forecast.params, forecast.tokens, "to test the forecast")


def analyse(records: Iterable[IsoFlopRecord], question: Question) -> list[Analysis]:
    return [_analyse(label, fit_sweep(runs), question) for label, runs in by_label(records).items()]


def _analyse(label: str, sweep: Sweep, question: Question) -> Analysis:
    analysis = Analysis(label, sweep, question, warnings=sweep_warnings(sweep))
    try:
        forecaster = fit_forecaster(sweep)
    except ScalingError as error:
        analysis = analysis.noting(f"There is no forecast of optimal runs. {error}")
    else:
        analysis = replace(analysis, forecaster=forecaster, forecasts=forecaster.predict(question.budgets))
        analysis = analysis.noting(*forecaster.doubts())
    if question.models(label) or (question.budgets and analysis.forecaster):
        analysis = _beyond_the_frontier(analysis)
    return analysis.noting(*(note for each in (*analysis.forecasts, *analysis.models) for note in each.warnings))


def _beyond_the_frontier(analysis: Analysis) -> Analysis:
    """Chosen models, a corpus that runs out, and tasks."""
    question, models = analysis.question, analysis.question.models(analysis.label)
    has_tasks = any(run.tasks for run in analysis.sweep.usable)
    if not (models or has_tasks or question.unique_tokens or question.wants_trade):
        return analysis
    try:
        blend = fit_blend(analysis.sweep)
    except ScalingError as error:
        return analysis.noting(f"There is no forecast of other models, or of tasks. {error}")
    forecasts = within_corpus(blend, analysis.forecasts, question.unique_tokens)
    analysis = replace(analysis, blend=blend, forecasts=forecasts, models=predict_models(blend, models))
    if has_tasks:
        analysis = replace(analysis, accuracies=predict_accuracy(blend, [*forecasts, *models], question.chance))
    if question.wants_trade and forecasts:
        analysis = replace(
            analysis, smaller=trade(blend, max(forecasts, key=lambda each: each.flops), question.unique_tokens)
        )
    return analysis


def comparisons(analyses: Sequence[Analysis], predict: Sequence[float]) -> list[Comparison]:
    forecasters = {analysis.label: analysis.forecaster for analysis in analyses if analysis.forecaster}
    return compare(forecasters, sorted({*usual_budgets(forecasters), *predict})) if len(forecasters) > 1 else []
