"""A grid of learning rates, as a figure and as a section of the report."""

from collections.abc import Iterable, Mapping

import matplotlib
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from marin_scaling._arrays import evenly_spread
from marin_scaling._text import count
from marin_scaling._tuning.grid import cells_of, grid_edges
from marin_scaling._tuning.law import Tuned
from marin_scaling._tuning.optima import FAR_ABOVE
from marin_scaling._tuning.table import TuningRuns, as_tuning_runs
from marin_scaling.report._page import Section
from marin_scaling.report._style import figure_of, label_axes, legend, new_axes, power_ticks

_MOST_CURVES = 8


def tuning_figure(runs: TuningRuns, *, rate_name: str = "Learning rate", ax: Axes | None = None) -> Figure:
    """For each size and length, the loss above its best run at each rate, with the best batch for that rate."""
    ax = ax or new_axes()
    cells = [cell for cell in cells_of(as_tuning_runs(runs)) if cell.has_result and 0 in cell.varied]
    cells = [cells[index] for index in evenly_spread(len(cells), _MOST_CURVES)]
    entries: list[tuple[Artist, str]] = []
    for cell, shade in zip(cells, np.linspace(0.85, 0, len(cells)), strict=True):
        colour, rates = matplotlib.colormaps["viridis"](shade), np.unique(cell.points[:, 0])
        excess = np.array([cell.excess[cell.points[:, 0] == rate].min() for rate in rates])
        x, y, is_far = np.exp(rates), 100 * np.expm1(np.minimum(excess, FAR_ABOVE)), excess >= FAR_ABOVE
        (line,) = ax.plot(x, np.where(is_far, np.nan, y), "o-", color=colour, markersize=4, linewidth=1.3)
        ax.plot(x[is_far], np.ones(is_far.sum()), "x", color=colour, transform=ax.get_xaxis_transform(), clip_on=False)
        entries.append((line, f"{count(cell.params)}, {count(cell.tokens)}"))
    if cells:
        ax.set_xscale("log")
        power_ticks(ax.xaxis, plain=True)
    label_axes(ax, rate_name, "Loss above the best (%)")
    legend(ax, entries, title="Parameters, tokens")
    return figure_of(ax)


def tuning_section(
    runs: Mapping[str, TuningRuns],
    tuned: Mapping[str, Iterable[Tuned]],
    remarks: str = "",
    *,
    rate_name: str = "Learning rate",
) -> Section:
    """For `write_report(sections=...)`: each label's grid, and the values that were `tuned` from it."""
    grids = {label: as_tuning_runs(grid) for label, grid in runs.items()}
    figures = [tuning_figure(grid, rate_name=f"{rate_name}: {label}") for label, grid in grids.items()]
    explanation = (
        "Each curve is one size and length of run. A cross at the top is a rate that diverged, or came close. The "
        "table has the laws' best values, with 95% intervals."
    )
    edges = [f"{label}: {edge}" for label, grid in grids.items() for edge in grid_edges(grid)]
    rows = [{"Label": label} | one.cells(rate_name) for label, models in tuned.items() for one in models]
    return Section("Tuning", "\n\n".join([remarks, explanation, *edges]), figures, rows)
