"""The figures that a ladder adds to marin-scaling's. Matplotlib is imported late, so a cached ladder does not wait."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from marin_scaling import IsoFlopRecord

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_TARGET_COLOUR = "#d55e00"


@dataclass(frozen=True)
class Curve:
    flops: float
    is_target: bool
    points: tuple[tuple[int, float], ...]


def loss_curves(curves: Sequence[Curve]) -> "Figure":
    from marin_scaling.report import new_axes
    from matplotlib import colormaps

    axes = new_axes(8.0, 3.7)
    budgets = sorted({curve.flops for curve in curves if not curve.is_target})
    labelled = set()
    for curve in sorted((curve for curve in curves if curve.points), key=lambda curve: curve.flops):
        label = f"{curve.flops:.3g}" + " (target)" * curve.is_target
        style: dict[str, object] = {"color": _TARGET_COLOUR, "linewidth": 1.5}
        if not curve.is_target:  # The same colours as the IsoFLOP curves.
            shade = 0.85 - 0.8 * budgets.index(curve.flops) / max(1, len(budgets) - 1)
            style = {"color": colormaps["viridis"](shade), "linewidth": 0.8}
        (line,) = axes.plot(*zip(*curve.points, strict=True), label="_" if label in labelled else label)
        line.set(**style)
        labelled.add(label)
    axes.set(xscale="log", xlabel="Training tokens", ylabel="Training loss (nats)")
    if labelled:
        axes.legend(title="FLOPs", fontsize=8, title_fontsize=8, frameon=False)
    figure = axes.get_figure(root=True)
    assert figure is not None
    return figure


def laws(records: list[IsoFlopRecord], predict: list[float], observed: list[IsoFlopRecord], unit: str) -> "Figure":
    """The first arm's IsoFLOP curves beside every arm's law."""
    from marin_scaling.report import isoflop_figure, law_figure
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.7), layout="constrained")
    first = [record for record in records if record.label == records[0].label]
    isoflop_figure(first, metric_name=unit, ax=figure.add_subplot(1, 2, 1))
    law_figure(records, predict, observed, metric_name=unit, ax=figure.add_subplot(1, 2, 2))
    return figure
