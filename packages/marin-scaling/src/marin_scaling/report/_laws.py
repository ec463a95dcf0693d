"""Fitted laws as sections, and the report that holds them."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import matplotlib.style
from matplotlib.figure import Figure

from marin_scaling._display import tables
from marin_scaling._display.analysis import Analysis, Question, analyse
from marin_scaling._forecast.models import AnyModel, ModelForecast
from marin_scaling._forecast.optimal import Forecast
from marin_scaling._table.reader import Runs, as_records
from marin_scaling._text import count, printable, scientific
from marin_scaling.report._figures import draw_isoflop, draw_law, draw_residuals, draw_tokens, residuals
from marin_scaling.report._page import Section, file_stem, render_page, save
from marin_scaling.report._style import CARD, as_svg, new_axes, share_limits

Models = Sequence[AnyModel] | Mapping[str, Sequence[AnyModel]]

_FORECASTS = "The lowest loss that each budget of compute can reach, with the 95% interval for one optimal run."
_RUNS = (
    "A budget is an amount of training compute, in FLOPs. An IsoFLOP sweep spends each budget on several model sizes, "
    f"the smaller ones on more tokens. {tables.BRACKETED} Its parabola's minimum (◇) is then the optimal model."
)
_TRADE = "A smaller model is cheaper to run, but must train for longer. Compute is a multiple of the optimal model's."
_RESIDUALS = "Each run against the fit. A pattern, rather than scatter, means that the fitted form is wrong."


def law_sections(
    records: Runs,
    predict: Sequence[float] = (),
    observed: Runs = (),
    *,
    metric_name: str = "Loss",
    models: Models = (),
    unique_tokens: float | None = None,
    chance: Mapping[str, float] | None = None,
) -> list[Section]:
    """The methods and diagnostics of each label's law, one section for each topic. See `write_report`."""
    analyses = analyse(records, Question(predict, models, unique_tokens, chance or {}, True, as_records(observed)))
    return [*_details(analyses, metric_name), *_warnings(analyses)]


def write_report(
    path: str | os.PathLike[str] | None,
    records: Runs,
    predict: Sequence[float] = (),
    observed: Runs = (),
    *,
    title: str = "Scaling laws",
    metric_name: str = "Loss",
    sections: Iterable[Section] = (),
    models: Models = (),
    unique_tokens: float | None = None,
    chance: Mapping[str, float] | None = None,
) -> str:
    """One page that loads nothing else. It is returned and, given a `path`, written.

    `observed` runs are set against the forecasts of their labels, and never fitted. `models` are forecast for every
    label, or by label. `unique_tokens` limits the corpus of the runs in `predict`. With no `records`, the page has only
    the observed runs and the `sections`.
    """
    question = Question(predict, models, unique_tokens, chance or {}, True, as_records(observed))
    analyses = analyse(records, question)
    if question.observed and not analyses:
        sections = [Section("Runs", table=tables.run_rows(question.observed)), *sections]
    html = render_page(title, [*sections, *report_sections(analyses, metric_name)]).html
    if path is not None:
        save(Path(path), html)
    return html


@matplotlib.style.context("default")
def report_sections(analyses: Sequence[Analysis], metric_name: str) -> list[Section]:
    answers = [_answer(analysis, len(analyses) > 1, metric_name) for analysis in analyses]
    warnings = [replace(section, is_warning=True) for section in _warnings(analyses)]
    return [*filter(None, answers), *warnings, *_details(analyses, metric_name)]


@matplotlib.style.context("default")
def save_figures(folder: Path, analyses: Sequence[Analysis], metric_name: str) -> None:
    """The files are numbered, since two labels may differ only in what a file name cannot hold."""
    for number, analysis in enumerate(sorted(analyses, key=lambda analysis: analysis.label), 1):
        for name, figure in _figures(analysis, metric_name).items():
            save(folder / f"{number}-{file_stem(analysis.label)}-{name}.svg", as_svg(figure, name))


def _answer(analysis: Analysis, names_label: bool, metric_name: str) -> Section | None:
    """The largest forecast that was asked for, or else the optimal model at the largest budget that was run."""
    asked: Sequence[Forecast | ModelForecast] = analysis.forecasts or analysis.models
    if not asked and analysis.forecaster:
        asked = analysis.forecaster.predict(analysis.forecaster.flops_range[1:])
    if not asked:
        return None
    forecast = max(asked, key=lambda each: each.flops)
    size = f"{count(forecast.params)} parameters on {count(forecast.tokens)} tokens"
    if forecast in analysis.models:
        question, sentence = f"What will {size} reach?", f"It takes about {scientific(forecast.flops)} FLOPs to train."
    else:
        question, sentence = f"What can {scientific(forecast.flops)} FLOPs reach?", f"The best model has {size}."
    return Section(
        f"{printable(analysis.label)}: {question}" if names_label else question,
        sentence,
        [draw_law(new_axes(*CARD), [analysis], metric_name)] if analysis.forecaster else [],
        number=f"{metric_name} {forecast.loss:#.4g} (95% interval: {forecast.low:#.4g} to {forecast.high:#.4g})",
    )


@matplotlib.style.context("default")
def _details(analyses: Sequence[Analysis], metric_name: str) -> list[Section]:
    drawn = {printable(analysis.label): _figures(analysis, metric_name) for analysis in analyses}
    has_labels = len(analyses) > 1

    def section(title: str, text: str, rows: Callable[[Analysis], tables.Rows] | None, figure: str = "") -> Section:
        panels = {label: figures[figure] for label, figures in drawn.items() if figure in figures}
        share_limits([panel.axes[0] for panel in panels.values()])
        table = [
            {"Label": printable(analysis.label)} | row if has_labels else row
            for analysis in analyses
            for row in (rows(analysis) if rows else [])
        ]
        return Section(title, text, list(panels.values()), table, captions=list(panels) if has_labels else [])

    laws = _paragraphs(analyses, lambda analysis: [f"{tables.summary(analysis)} {tables.advice(analysis)}".strip()])
    sections = [
        section("Forecasts", _FORECASTS, tables.forecast_rows, "law"),
        section("Chosen models", "", tables.model_rows),
        section("Runs that were forecast", "", tables.observed_rows),
        section("Accuracy, with its 95% interval", "", tables.accuracy_rows),
        section(tables.TRADE, _TRADE, tables.trade_rows),
        section(tables.SERVING, "", tables.serving_rows),
        section("The runs at each budget", _RUNS, tables.budget_rows, "isoflop"),
        section("The law of optimal tokens", laws, None, "tokens"),
        section("Residuals", _RESIDUALS, None, "residuals"),
    ]
    return [section for section in sections if section.figures or section.table]


def _warnings(analyses: Sequence[Analysis]) -> list[Section]:
    text = _paragraphs(analyses, lambda analysis: analysis.warnings)
    return [Section("Warnings about the fit", text)] if text else []


def _paragraphs(analyses: Sequence[Analysis], sentences: Callable[[Analysis], Iterable[str]]) -> str:
    """Each sentence once, after the labels that it is about unless it is about them all."""
    labels: dict[str, list[str]] = {}
    for analysis in analyses:
        for sentence in sentences(analysis):
            labels.setdefault(sentence, []).append(analysis.label)
    return "\n\n".join(
        printable(sentence if len(about) == len(analyses) else f"{', '.join(about)}: {sentence}")
        for sentence, about in labels.items()
    )


def _figures(analysis: Analysis, metric_name: str) -> dict[str, Figure]:
    figures = {}
    if analysis.sweep.usable:
        figures["isoflop"] = draw_isoflop(new_axes(*CARD), analysis.sweep, metric_name)
    if analysis.forecaster:
        figures["law"] = draw_law(new_axes(*CARD), [analysis], metric_name)
        figures["tokens"] = draw_tokens(new_axes(*CARD), analysis)
    if residuals(analysis)[1]:
        figures["residuals"] = draw_residuals(new_axes(*CARD), analysis)
    return figures
