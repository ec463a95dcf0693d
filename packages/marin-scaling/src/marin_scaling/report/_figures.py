"""The four figures. Each has a `draw_` function for a finished analysis, and a public one for runs."""

import math
from collections.abc import Sequence

import matplotlib
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from marin_scaling._arrays import Floats, column, evenly_spread
from marin_scaling._display.analysis import Analysis, Question, analyse
from marin_scaling._forecast.optimal import Forecast, Forecaster
from marin_scaling._isoflop.laws import Sweep, fit_sweep
from marin_scaling._labels import only_label
from marin_scaling._laws.points import Points
from marin_scaling._records import IsoFlopRecord
from marin_scaling._table.reader import Runs, as_records
from marin_scaling._text import count
from marin_scaling.report._style import (
    CARD,
    COLOURS,
    INK,
    MUTED,
    figure_of,
    label_axes,
    label_colour,
    legend,
    new_axes,
    power,
    power_ticks,
    style,
)

_MOST_POINTS = 2000
_MOST_CURVES = 12
# In percent. Smaller residuals are rounding, and the axis does not zoom in on them.
_LEAST_RESIDUAL = 0.1
_DOTS = {"linestyle": "none", "marker": "o", "markersize": 4, "markeredgewidth": 0}


def isoflop_figure(records: Runs, *, metric_name: str = "Loss", ax: Axes | None = None) -> Figure:
    """One label's runs, with each budget's parabola and minimum."""
    return draw_isoflop(ax or new_axes(), fit_sweep(only_label(records)), metric_name)


def law_figure(
    records: Runs,
    predict: Sequence[float] = (),
    observed: Runs = (),
    *,
    metric_name: str = "Loss",
    ax: Axes | None = None,
) -> Figure:
    """Each label's lowest loss against compute, with its 95% band and the runs that were forecast."""
    return draw_law(
        ax or new_axes(*CARD), analyse(records, Question(predict, observed=as_records(observed))), metric_name
    )


def tokens_figure(records: Runs, predict: Sequence[float] = (), *, ax: Axes | None = None) -> Figure:
    """One label's optimal tokens against compute, by the parabolas and by the loss surface."""
    return draw_tokens(ax or new_axes(), analyse(only_label(records), Question(predict))[0])


def residual_figure(records: Runs, *, ax: Axes | None = None) -> Figure:
    """How far one label's runs lie from their parabolas, or from the loss surface where they have none."""
    return draw_residuals(ax or new_axes(), analyse(only_label(records), Question())[0])


def draw_isoflop(ax: Axes, sweep: Sweep, metric_name: str) -> Figure:
    entries: list[tuple[Artist, str]] = []
    if sweep.is_isoflop:
        budgets = [budget for budget in sweep.budgets if budget.runs]
        budgets = [budgets[index] for index in evenly_spread(len(budgets), _MOST_CURVES)]
        for budget, colour in zip(budgets, _shades(len(budgets)), strict=True):
            entries.append((_scatter(ax, budget.runs, "tokens", colour), power(budget.flops)))
            if budget.curve and budget.optimal_tokens and budget.optimal_loss:
                tokens = np.geomspace(budget.curve.token_min, budget.curve.token_max, 48)
                ax.plot(tokens, np.polyval(budget.curve[:3], np.log10(tokens)), color=colour, linewidth=1.2)
                ax.plot(budget.optimal_tokens, budget.optimal_loss, "D", color="white", mec=INK, ms=5, zorder=3)
            else:
                _join(ax, budget.runs, colour)
    else:
        sizes = sorted({run.params for run in sweep.usable})
        if len(sizes) > _MOST_CURVES:
            _scatter(ax, sweep.usable, "tokens", COLOURS[0])
        else:
            for size, colour in zip(sizes, _shades(len(sizes)), strict=True):
                runs = [run for run in sweep.usable if run.params == size]
                entries.append((_scatter(ax, runs, "tokens", colour), count(size)))
                _join(ax, runs, colour)
    if entries:
        # Room on the right, where the curves' ends would otherwise run under the legend.
        ax.set_xscale("log")
        low, high = ax.get_xlim()
        ax.set_xlim(low, high * (high / low) ** 0.25)
    legend(ax, entries, title="FLOPs" if sweep.is_isoflop else "Parameters")
    return _finish(ax, "Training tokens", metric_name)


def draw_law(ax: Axes, analyses: Sequence[Analysis], metric_name: str) -> Figure:
    """Several labels' bands would hide one another, so they have only bars, at their forecasts."""
    entries: list[tuple[Artist, str]] = []
    for analysis in analyses:
        colour = label_colour(analysis.index)
        observed = [run for run in analysis.observed if math.isfinite(run.metric)]
        if analysis.forecaster:
            curve = _curve(analysis.forecaster, [each.flops for each in (*analysis.every_forecast, *observed)])
            line, band = _line_and_band(ax, curve, ("loss", "low", "high"), colour)
            frontier = analysis.forecaster.frontier
            (dots,) = ax.plot(np.exp(frontier.flops), np.exp(frontier.loss), "D", color="white", mec=colour, ms=4)
            for forecast in analysis.every_forecast:
                ax.plot([forecast.flops] * 2, [forecast.low, forecast.high], "-_", color=colour, linewidth=1)
            if len(analyses) > 1:
                band.remove()
                entries.append((line, analysis.label))
            else:
                entries += [(dots, "Estimated from runs"), (line, "Forecast"), (band, "95% interval")]
        if observed:
            star = {"marker": "*", "markersize": 11, "markeredgewidth": 0.5, "markeredgecolor": "white", "zorder": 4}
            stars = _scatter(ax, observed, "flops", colour, **star)
            if len(analyses) == 1:
                entries.append((stars, "Observed"))
    legend(ax, entries)
    return _finish(ax, "Training FLOPs", metric_name)


def draw_tokens(ax: Axes, analysis: Analysis) -> Figure:
    entries: list[tuple[Artist, str]] = []
    colour = label_colour(analysis.index)
    optima = [(budget.flops, budget.optimal_tokens) for budget in analysis.sweep.budgets if budget.optimal_tokens]
    if forecaster := analysis.forecaster:
        curve = _curve(forecaster, [forecast.flops for forecast in analysis.forecasts])
        line, band = _line_and_band(ax, curve, ("tokens", "tokens_low", "tokens_high"), colour)
        entries += [(line, f"Law, α = {forecaster.law.alpha:.3f}"), (band, "95% interval")]
        if analysis.sweep.law and (surface := forecaster.surface_law):
            ends = [curve[0].flops, curve[-1].flops]
            (dashed,) = ax.plot(ends, [surface.optimal_tokens(end) for end in ends], "--", color=INK, lw=1.2)
            entries.append((dashed, f"Loss surface, α = {surface.alpha:.3f}"))
    if optima:
        (dots,) = ax.plot(*zip(*optima, strict=True), "D", color="white", mec=colour, ms=5)
        entries.insert(0, (dots, "Parabolas' minima"))
    ax.set_yscale("log")
    legend(ax, entries)
    power_ticks(ax.yaxis)
    return _finish(ax, "Training FLOPs", "Optimal tokens")


def residuals(analysis: Analysis) -> tuple[str, list[tuple[list[IsoFlopRecord], Floats]]]:
    """What was fitted, and groups of runs with their fitted losses. A parabola through three sizes has no residuals."""
    groups = []
    for budget in analysis.sweep.budgets if analysis.sweep.law else ():
        if budget.curve and len({run.params for run in budget.runs}) > 3:
            runs = _thinned(budget.runs)
            groups.append((runs, np.polyval(budget.curve[:3], np.log10(column(runs, "tokens")))))
    surface = analysis.forecaster.surface if analysis.forecaster else None
    if groups or not surface:
        return "parabola", [groups[index] for index in evenly_spread(len(groups), _MOST_CURVES)]
    runs = _thinned(analysis.sweep.usable)
    return "surface", [(runs, np.exp(surface.law.log_loss(Points.of(runs).fresh())))]


def draw_residuals(ax: Axes, analysis: Analysis) -> Figure:
    fit, groups = residuals(analysis)
    entries: list[tuple[Artist, str]] = []
    for (runs, fitted), colour in zip(groups, _shades(len(groups)), strict=True):
        ratio = column(runs, "tokens") / column(runs, "params")
        (dots,) = ax.plot(ratio, 100 * (column(runs, "metric") / fitted - 1), "o", color=colour, ms=4, mew=0)
        entries.append((dots, power(runs[0].budget or runs[0].flops)))
    if fit == "parabola":
        legend(ax, entries, title="FLOPs")
    ax.axhline(0, color=MUTED, linewidth=0.8)
    reach = max(_LEAST_RESIDUAL, *map(abs, ax.get_ylim()))
    ax.set_ylim(-reach, reach)
    return _finish(ax, "Tokens per parameter", f"Above the {fit} (%)", plain=True)


def _curve(forecaster: Forecaster, also: Sequence[float]) -> list[Forecast]:
    reach = [*forecaster.flops_range, *also]
    return forecaster.predict(np.geomspace(min(reach), max(reach), 40).tolist())


def _line_and_band(
    ax: Axes, curve: Sequence[Forecast], fields: tuple[str, str, str], colour: str
) -> tuple[Artist, Artist]:
    flops, middle, low, high = ([getattr(point, field) for point in curve] for field in ("flops", *fields))
    (line,) = ax.plot(flops, middle, color=colour, linewidth=1.5)
    return line, ax.fill_between(flops, low, high, color=colour, alpha=0.16, linewidth=0)


def _scatter(ax: Axes, runs: Sequence[IsoFlopRecord], x: str, colour: str, **marker: object) -> Artist:
    runs = _thinned(runs)
    (dots,) = ax.plot(column(runs, x), column(runs, "metric"), color=colour)
    dots.set(**{**_DOTS, **marker})
    return dots


def _join(ax: Axes, runs: Sequence[IsoFlopRecord], colour: str) -> None:
    """Dotted, since it is no fit."""
    runs = _thinned(sorted(runs, key=lambda run: run.tokens))
    ax.plot(column(runs, "tokens"), column(runs, "metric"), ":", color=colour, linewidth=1)


def _thinned(runs: Sequence[IsoFlopRecord]) -> list[IsoFlopRecord]:
    return [runs[index] for index in evenly_spread(len(runs), _MOST_POINTS)]


def _shades(number: int) -> list[str]:
    return [matplotlib.colors.to_hex(rgba) for rgba in matplotlib.colormaps["viridis"](np.linspace(0.85, 0.05, number))]


def _finish(ax: Axes, x: str, y: str, plain: bool = False) -> Figure:
    style(ax)
    if not ax.dataLim.xmin > 0 or not math.isfinite(ax.dataLim.xmin):
        ax.set_xlim(1, 10)
    ax.set_xscale("log")
    power_ticks(ax.xaxis, plain)
    label_axes(ax, x, y)
    return figure_of(ax)
