"""Variants against their baseline, as a figure and as a section of the report."""

from collections.abc import Iterable

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from marin_scaling._variants.result import VariantComparison
from marin_scaling.report._page import Section
from marin_scaling.report._style import COLOURS, MUTED, label_axes, legend, new_axes, power_ticks


def variants_figure(comparisons: Iterable[VariantComparison], ax: Axes | None = None) -> Figure:
    """Each variant's multiplier with its 95% band, dashed beyond the runs. A dot is one budget's pairs alone."""
    ax = ax or new_axes(7.0, 4.0)
    compared = [one for one in comparisons if one.budgets]
    entries: list[tuple[Artist, str]] = []
    for index, one in enumerate(compared):
        colour = COLOURS[(index + 1) % len(COLOURS)]
        points = sorted((*one.budgets, *one.targets), key=lambda point: point.flops)
        flops, swept = [point.flops for point in points], [point.flops for point in one.budgets]
        ax.fill_between(flops, [p.low for p in points], [p.high for p in points], color=colour, alpha=0.13, linewidth=0)
        ax.plot(flops, [point.multiplier for point in points], "--", color=colour, linewidth=1.1)
        (line,) = ax.plot(swept, [point.multiplier for point in one.budgets], color=colour, linewidth=1.8)
        ax.plot(swept, [point.observed or 1.0 for point in one.budgets], "o", color=colour, markersize=4.5)
        entries.append((line, f"{one.label}: {one.verdict}"))
    ax.axhline(1, color=MUTED, linewidth=1)
    if compared:
        ax.set(xscale="log", yscale="log")
        power_ticks(ax.xaxis)
        _multiplier_ticks(ax)
    label_axes(ax, "FLOPs", f"Compute multiplier over {compared[0].baseline if compared else 'the baseline'}")
    legend(ax, entries)
    figure = ax.get_figure(root=True)
    assert figure is not None
    return figure


def variants_section(comparisons: Iterable[VariantComparison]) -> Section:
    """For `write_report(sections=...)`, from the values of `compare_variants`."""
    variants = list(comparisons)
    explanation = (
        "A multiplier is the compute that the baseline needs to match a variant, over the variant's own. Each line is "
        "fitted to runs paired by budget, size and seed, and its band is a 95% interval. A dot is one budget alone."
    )
    notes = dict.fromkeys(note for one in variants for note in one.warnings)
    common = [note for note in notes if all(note in one.warnings for one in variants)]
    findings = [" ".join([one.summary, *(note for note in one.warnings if note not in common)]) for one in variants]
    return Section(
        "Variants",
        "\n\n".join([*findings, *common, explanation]),
        [variants_figure(variants)] if any(one.budgets for one in variants) else [],
        [row for one in variants for row in one.rows],
    )


def _multiplier_ticks(ax: Axes) -> None:
    low, high = ax.get_ylim()
    ax.yaxis.set_major_locator(MaxNLocator(7) if high / low < 6 else LogLocator(subs=(1, 2, 5)))
    ax.yaxis.set_minor_locator(NullLocator())
    ax.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}×"))
