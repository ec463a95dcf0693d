"""An analysis as rows of text, for the terminal and the report alike."""

from collections.abc import Sequence

from marin_scaling._display.analysis import Analysis
from marin_scaling._forecast.compare import LARGEST_MULTIPLE, Comparison
from marin_scaling._records import IsoFlopRecord
from marin_scaling._text import count, printable, scientific

Rows = list[dict[str, str]]

METHOD_NAMES = {
    "trend": "Drifting power law above a floor",
    "coupled": "Coupled surface",
    "additive": "Additive surface",
}


def summary(analysis: Analysis) -> str:
    runs = f"{len(analysis.sweep.usable)} usable run{'s' * (len(analysis.sweep.usable) != 1)}"
    if analysis.law is None:
        return f"{runs}, which give no law."
    text = f"{runs}. Optimal tokens = {analysis.law.A:.4g} × FLOPs^{analysis.law.alpha:.4f}."
    if analysis.sweep.law and analysis.forecaster and (surface := analysis.forecaster.surface_law):
        text += f" The loss surface gives {surface.A:.4g} × FLOPs^{surface.alpha:.4f}."
    return text


def advice(analysis: Analysis) -> str:
    if (run := analysis.next_run) is None:
        return ""
    size = f"{count(run.params)} parameters on {count(run.tokens)} tokens"
    return f"The run to add next: {size}, at {scientific(run.flops)} FLOPs, {run.purpose}."


def forecast_rows(analysis: Analysis) -> Rows:
    return [
        {
            "FLOPs": scientific(forecast.flops),
            "Parameters": count(forecast.params),
            "Tokens": count(forecast.tokens),
            "Tokens, 95%": f"{count(forecast.tokens_low)} to {count(forecast.tokens_high)}",
            "Loss": f"{forecast.loss:#.4g}",
            "Loss, 95%": f"{forecast.low:#.4g} to {forecast.high:#.4g}",
        }
        for forecast in analysis.forecasts
    ]


def observed_rows(analysis: Analysis, observed: Sequence[IsoFlopRecord]) -> Rows:
    if analysis.forecaster is None:
        return []
    forecasts = analysis.forecaster.predict(run.budget or run.flops for run in observed)
    return [
        {
            "FLOPs": scientific(forecast.flops),
            "Parameters": count(run.params),
            "Tokens": count(run.tokens),
            "Observed": f"{run.metric:#.4g}" if run.metric > 0 else "diverged",
            "Forecast": f"{forecast.loss:#.4g}",
            "Against the forecast": f"{run.metric / forecast.loss - 1:+.2%}" if run.metric > 0 else "",
            "In the interval": "yes" if forecast.low <= run.metric <= forecast.high else "no",
        }
        for run, forecast in zip(observed, forecasts, strict=True)
    ]


def budget_rows(analysis: Analysis) -> Rows:
    return [
        {
            "Budget": scientific(budget.flops),
            "Runs": str(len(budget.runs)) + f" of {len(budget.tried)}" * (len(budget.runs) < len(budget.tried)),
            "Optimal parameters": count(budget.optimal_params) if budget.optimal_params else "",
            "Optimal tokens": count(budget.optimal_tokens) if budget.optimal_tokens else "",
            "Minimum": f"{budget.optimal_loss:#.4g}" if budget.optimal_loss else "",
            "Bracketed": "yes" if budget.bracketed else f"no: add {budget.extend} models",
        }
        for budget in analysis.sweep.budgets
    ]


def method_rows(analysis: Analysis) -> Rows:
    if analysis.forecaster is None:
        return []
    ensemble = analysis.forecaster.ensemble
    return [
        {
            "Method": METHOD_NAMES[name],
            "Backtest error": "not tested" if error is None else f"{error:.2%}",
            "Weight": f"{ensemble.weights[name]:.0%}",
        }
        for name, error in ensemble.backtest_errors().items()
    ]


def comparison_rows(comparisons: Sequence[Comparison]) -> Rows:
    return [
        {
            "FLOPs": scientific(row.flops),
            "Best": printable(row.better),
            "Against": printable(row.worse),
            "Best's loss": f"{row.better_loss:#.4g}",
            "Other's loss": f"{row.worse_loss:#.4g}",
            "Compute to match": f"{row.compute_multiple:.2f}×" if row.compute_multiple else f"> {LARGEST_MULTIPLE:g}×",
            "Beyond the intervals": "yes" if row.significant else "no",
        }
        for row in comparisons
    ]
