"""What the studies' figures share: one colour for each variant, and a legend."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Series:
    """One variant's points. `variant` is its place in the ladder file, which gives its colour."""

    label: str
    variant: int
    points: tuple[tuple[float, float], ...]
    is_faint: bool = False


def with_legend(axes: "Axes", series: Sequence[Series]) -> "Figure":
    """The figure, with a legend if it shows several variants."""
    from marin_scaling.report import figure_of, label_colour
    from matplotlib.lines import Line2D

    labels = dict(sorted({each.variant: each.label for each in series}.items()))
    if len(labels) > 1:
        lines = [Line2D([], [], color=label_colour(variant)) for variant in labels]
        axes.legend(lines, labels.values(), fontsize=8, frameon=False)
    return figure_of(axes)
