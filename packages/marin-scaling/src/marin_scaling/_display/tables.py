"""An analysis as rows of text, for the terminal and the report alike."""

import math
from collections.abc import Sequence

from marin_scaling._display.analysis import Analysis
from marin_scaling._forecast.models import ModelForecast
from marin_scaling._forecast.optimal import Forecast
from marin_scaling._forecast.smaller import LARGEST_TRADE
from marin_scaling._isoflop.budget import Budget, has_failed_next
from marin_scaling._records import IsoFlopRecord
from marin_scaling._text import count, plural, printable, scientific

Rows = list[dict[str, str]]

_DESIGNS = {
    "isoflop": " of an IsoFLOP sweep, which tries several model sizes at each budget of compute",
    "climb": " of a climbing sweep, which tries several model sizes only at its smallest budgets",
    "grid": " of a grid of sizes by tokens",
    "scatter": "",
}
TRADE = "The optimal model, and smaller ones that reach its loss"
SERVING = "The model that reaches the same loss for the least compute in training and serving together"
BRACKETED = "A budget is bracketed when its best model lies between a smaller and a larger one that both did worse."


def summary(analysis: Analysis) -> str:
    runs = plural(len(analysis.sweep.usable), "usable run")
    if analysis.law is None:
        return f"{runs}, which give no law."
    text = f"{runs}{_DESIGNS[analysis.sweep.design]}."
    text += f" Optimal tokens = {analysis.law.A:.4g} × FLOPs^{analysis.law.alpha:.4f}."
    if analysis.sweep.law and analysis.forecaster and (surface := analysis.forecaster.surface_law):
        text += f" The loss surface gives {surface.A:.4g} × FLOPs^{surface.alpha:.4f}."
    if analysis.forecaster and (error := analysis.forecaster.backtest_error()) is not None:
        text += f" In a backtest, the smaller budgets forecast the largest third with a mean error of {error:.2%}."
    return text


def advice(analysis: Analysis) -> str:
    if (run := analysis.next_run()) is None:
        return ""
    size = f"{count(run.params)} parameters on {count(run.tokens)} tokens"
    return f"The run to add next: {size}, at {scientific(run.flops)} FLOPs, {run.purpose}."


def forecast_rows(analysis: Analysis) -> Rows:
    return [
        {
            "FLOPs": scientific(forecast.flops),
            "Optimal parameters": count(forecast.params),
            "Optimal tokens": count(forecast.tokens),
            "Tokens, 95%": f"{count(forecast.tokens_low)} to {count(forecast.tokens_high)}",
            **({"Epochs": _epochs(forecast)} if analysis.question.unique_tokens else {}),
            **_loss_cells(forecast),
        }
        for forecast in analysis.forecasts
    ]


def model_rows(analysis: Analysis) -> Rows:
    any_limit = any(model.unique_tokens for model in analysis.models)
    return [
        {
            "FLOPs": scientific(model.flops),
            "Parameters": count(model.params),
            "Tokens": count(model.tokens),
            **({"Epochs": _epochs(model)} if any_limit else {}),
            **_loss_cells(model),
        }
        for model in analysis.models
    ]


def _epochs(forecast: Forecast | ModelForecast) -> str:
    return f"{max(1, forecast.tokens / (forecast.unique_tokens or math.inf)):.3g}"


def _loss_cells(forecast: Forecast | ModelForecast) -> dict[str, str]:
    return {
        "Loss": f"{forecast.loss:#.4g}" + (" (assumes fresh text)" if forecast.assumes_fresh_text else ""),
        "Loss, 95%": f"{forecast.low:#.4g} to {forecast.high:#.4g}",
    }


def accuracy_rows(analysis: Analysis) -> Rows:
    """A row for each task, and a column for each model."""
    if not analysis.accuracies:
        return []
    names = list(analysis.accuracies[0].tasks)
    rows = [{"Task": name} for name in ([*names, "Mean of all"] if len(names) > 1 else names)]
    for forecast, accuracy in zip(analysis.every_forecast, analysis.accuracies, strict=True):
        heading = f"{count(forecast.params)} on {count(forecast.tokens)} tokens"
        heading += "" if _epochs(forecast) == "1" else f", {_epochs(forecast)} epochs"
        for row, each in zip(rows, [*accuracy.tasks.values(), accuracy.mean], strict=False):
            known = each.value is not None
            row[heading] = f"{each.value:.1%} ({each.low:.1%} to {each.high:.1%})" if known else "not yet forecastable"
    return rows


def trade_rows(analysis: Analysis) -> Rows:
    return [
        {
            "Parameters": count(model.params),
            "Tokens": count(model.tokens) if model.tokens else "out of reach",
            "FLOPs": scientific(model.flops) if model.flops else "out of reach",
            "Compute": f"{model.compute_multiple:.2f}×" if model.compute_multiple else f"> {LARGEST_TRADE:g}×",
        }
        for model in analysis.smaller
    ]


def serving_rows(analysis: Analysis) -> Rows:
    return [
        {
            "Loss as at": scientific(optimal.flops),
            "Parameters": count(model.params),
            "Tokens": count(model.tokens),
            "Training FLOPs": scientific(model.flops),
            "Compute saved": f"{model.saving:.0%}",
            "Saved, 95%": f"{model.saving_low:.0%} to {model.saving_high:.0%}",
        }
        for optimal, model in zip(analysis.forecasts, analysis.serving, strict=False)
    ]


def run_rows(runs: Sequence[IsoFlopRecord]) -> Rows:
    return [{"Label": printable(run.label), **_run_cells(run)} for run in runs]


def _run_cells(run: IsoFlopRecord) -> dict[str, str]:
    return {
        "FLOPs": scientific(run.budget or run.flops),
        "Parameters": count(run.params),
        "Tokens": count(run.tokens),
        "Observed": f"{run.metric:#.4g}" if run.metric > 0 else "diverged",
    }


def observed_rows(analysis: Analysis) -> Rows:
    rows = []
    for run in analysis.observed:
        if forecast := analysis.forecast_of(run):
            verdict = "yes" if forecast.low <= run.metric <= forecast.high else "no"
            rows.append(
                {
                    **_run_cells(run),
                    "Forecast": _loss_cells(forecast)["Loss"],
                    "Against the forecast": f"{run.metric / forecast.loss - 1:+.2%}" if run.metric > 0 else "",
                    "In the interval": "no test: it is in the fit" if analysis.has_fitted(run) else verdict,
                }
            )
    return rows


def budget_rows(analysis: Analysis) -> Rows:
    return [
        {
            "Budget": scientific(budget.flops),
            "Runs": str(len(budget.runs))
            + (f" of {len(budget.tried)}" if len(budget.runs) < len(budget.tried) else ""),
            "Optimal parameters": count(budget.optimal_params) if budget.optimal_params else "",
            "Optimal tokens": count(budget.optimal_tokens) if budget.optimal_tokens else "",
            "Minimum": f"{budget.optimal_loss:#.4g}" if budget.optimal_loss else "",
            "Bracketed": _bracketed(analysis, budget),
        }
        for budget in analysis.sweep.budgets
    ]


def _bracketed(analysis: Analysis, budget: Budget) -> str:
    if budget not in analysis.sweep.to_bracket:
        return "yes" if budget.bracketed else "not needed in a climb"
    return f"no: add {budget.extend} models" if budget.runs and not has_failed_next(budget) else "no"
