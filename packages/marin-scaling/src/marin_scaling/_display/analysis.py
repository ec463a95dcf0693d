"""All that the command and the report say about one label."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from marin_scaling._errors import ScalingError
from marin_scaling._forecast.compare import Comparison, compare, usual_budgets
from marin_scaling._forecast.optimal import Forecast, Forecaster, fit_forecaster
from marin_scaling._isoflop.laws import ScalingFit, Sweep, fit_sweep, sweep_warnings
from marin_scaling._records import IsoFlopRecord, by_label

_NEXT_BUDGET = 3


class NextRun(NamedTuple):
    flops: float
    params: float
    tokens: float
    purpose: str


@dataclass(frozen=True)
class Analysis:
    """Where the runs allow no forecast, `forecaster` is None and the last warning says why."""

    label: str
    sweep: Sweep
    forecaster: Forecaster | None
    forecasts: list[Forecast]
    warnings: tuple[str, ...]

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


def analyse(records: Iterable[IsoFlopRecord], predict: Sequence[float]) -> list[Analysis]:
    return [_analyse(label, fit_sweep(runs), predict) for label, runs in by_label(records).items()]


def _analyse(label: str, sweep: Sweep, predict: Sequence[float]) -> Analysis:
    notes = sweep_warnings(sweep)
    try:
        forecaster = fit_forecaster(sweep)
    except ScalingError as error:
        return Analysis(label, sweep, None, [], (*notes, f"There is no forecast. {error}"))
    forecasts = forecaster.predict(predict)
    doubts = [*forecaster.doubts(), *(note for forecast in forecasts for note in forecast.warnings)]
    return Analysis(label, sweep, forecaster, forecasts, (*notes, *dict.fromkeys(doubts)))


def comparisons(analyses: Sequence[Analysis], predict: Sequence[float]) -> list[Comparison]:
    forecasters = {analysis.label: analysis.forecaster for analysis in analyses if analysis.forecaster}
    return compare(forecasters, sorted({*usual_budgets(forecasters), *predict})) if len(forecasters) > 1 else []
