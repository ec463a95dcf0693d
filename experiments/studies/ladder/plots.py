"""The figures of a ladder. Each variant has one colour throughout, and all share their axes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from marin_scaling import ChosenModel, IsoFlopRecord

from experiments.runs import Measured
from experiments.studies.ladder.result import VariantLadder
from experiments.studies.plotting import Series, with_legend
from experiments.studies.sections import CARD_INCHES, METRIC_NAMES

if TYPE_CHECKING:
    from marin_scaling import report
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class LossCurves:
    curves: tuple[Series, ...]
    unit: str
    inches: tuple[float, float] = CARD_INCHES
    caption: str = "Training loss, averaged over short windows. The learning rate decays at the end of each run."

    def draw(self) -> "Figure":
        from marin_scaling.report import label_colour, new_axes

        axes = new_axes(*self.inches)
        for curve in self.curves:
            width, alpha = (0.7, 0.45) if curve.is_faint else (1.5, 1)
            xs, ys = zip(*curve.points, strict=True)
            axes.plot(xs, ys, color=label_colour(curve.variant), linewidth=width, alpha=alpha)
        axes.set(xscale="log", xlabel="Training tokens", ylabel=f"Training loss ({self.unit})")
        return with_legend(axes, self.curves)


@dataclass(frozen=True)
class Scatter:
    """Runs against their compute, and each forecast as (FLOPs, value, low, high)."""

    runs: tuple[Series, ...]
    forecasts: tuple[tuple[int, tuple[float, float, float, float]], ...]
    quantity: str
    caption: str = "Dots are small runs, bars are forecasts with their 95% intervals, and stars any trained targets."

    def draw(self) -> "Figure":
        from marin_scaling.report import label_colour, new_axes

        axes = new_axes(*CARD_INCHES)
        for series in filter(lambda series: series.points, self.runs):
            style = {"markersize": 3.5, "alpha": 0.5} if series.is_faint else {"markersize": 10, "marker": "*"}
            (line,) = axes.plot(*zip(*series.points, strict=True), "o", color=label_colour(series.variant))
            line.set(**style)
        for variant, (flops, value, low, high) in self.forecasts:
            beside = flops * 1.04**variant  # So that the variants' bars do not cover each other.
            reach = [[value - low], [high - value]]
            axes.errorbar(beside, value, reach, fmt="_", color=label_colour(variant), capsize=4)
        axes.set(xscale="log", xlabel="FLOPs", ylabel=self.quantity)
        return with_legend(axes, self.runs)


@dataclass(frozen=True)
class Laws:
    records: tuple[IsoFlopRecord, ...]
    budgets: tuple[float, ...]
    observed: tuple[IsoFlopRecord, ...]
    metric_name: str
    caption: str = "The best loss at each budget, its forecast with the 95% interval, and any trained targets."

    def draw(self) -> "Figure":
        from marin_scaling.report import law_figure, new_axes

        axes = new_axes(*CARD_INCHES)
        return law_figure(self.records, self.budgets, self.observed, metric_name=self.metric_name, ax=axes)


@dataclass(frozen=True)
class LawDiagnostics:
    records: tuple[IsoFlopRecord, ...]
    budgets: tuple[float, ...]
    observed: tuple[IsoFlopRecord, ...]
    metric_name: str
    models: dict[str, tuple[ChosenModel, ...]]
    chance: dict[str, float]

    def draw(self) -> "list[report.Section]":
        from marin_scaling.report import law_sections

        runs = self.records, self.budgets, self.observed
        return law_sections(*runs, metric_name=self.metric_name, models=self.models, chance=self.chance)


def law_plot(ladders: Sequence[VariantLadder]) -> Laws:
    by_law = [target for ladder in ladders for target in ladder.targets if target.optimal_params]
    metric = ladders[0].variant.scoring.metric
    return Laws(
        tuple(record for ladder in ladders if ladder.analysis for record in ladder.sweep_records),
        tuple(sorted({target.flops for target in by_law})),
        tuple(each.record(metric) for target in by_law for each in target.measured),
        METRIC_NAMES[metric],
    )


def loss_plot(ladders: Sequence[VariantLadder]) -> Scatter:
    metric = ladders[0].variant.scoring.metric
    forecasts = tuple(
        (index, (target.flops, target.forecast.loss, target.forecast.low, target.forecast.high))
        for index, ladder in enumerate(ladders)
        for target in ladder.targets
        if target.forecast
    )
    points = run_points(ladders, lambda each: getattr(each.scores, metric))
    return Scatter(points, forecasts, METRIC_NAMES[metric])


def run_points(ladders: Sequence[VariantLadder], value: Callable[[Measured], float]) -> tuple[Series, ...]:
    series = []
    for index, ladder in enumerate(ladders):
        sound = [each for each in ladder.measured if not each.result.divergence]
        for is_small in True, False:
            points = tuple((each.run.flops, value(each)) for each in sound if (each.run.role != "target") == is_small)
            series.append(Series(ladder.name, index, points, is_faint=is_small))
    return tuple(series)


def loss_curves(ladders: Sequence[VariantLadder], with_sweep: bool) -> LossCurves:
    """A loss for each token does not compare between tokenizers, so there it is scaled as the held-out loss is."""
    roles = ("sweep", "target") if with_sweep else ("target",)
    in_bits = len({ladder.variant.data.corpus.tokenizer for ladder in ladders}) > 1
    curves = []
    for index, ladder in enumerate(ladders):
        sound = (each.scores for each in ladder.measured if not each.result.divergence)
        scale = next((scores.bits_per_byte / scores.loss for scores in sound), math.nan) if in_bits else 1
        for each in ladder.measured:
            if each.run.role in roles and each.result.curve:
                points = tuple((tokens, loss * scale) for tokens, loss in each.result.curve)
                curves.append(Series(ladder.name, index, points, is_faint=each.run.role == "sweep"))
    return LossCurves(tuple(curves), "about bits per byte" if in_bits else "nats")


def law_diagnostics(ladders: Sequence[VariantLadder]) -> LawDiagnostics:
    """marin-scaling fits the records again. The law of optimal runs rests on the sweep, and other forecasts on all."""
    laws, fitted = law_plot(ladders), [ladder for ladder in ladders if ladder.analysis]
    if laws.budgets or not any(ladder.targets for ladder in fitted):
        return LawDiagnostics(laws.records, laws.budgets, laws.observed, laws.metric_name, {}, ladders[0].chance)
    forecasts = {ladder.name: [target.forecast for target in ladder.targets if target.forecast] for ladder in fitted}
    return LawDiagnostics(
        tuple(record for ladder in fitted for record in ladder.records),
        (),
        tuple(each.record(target.metric) for ladder in fitted for target in ladder.targets for each in target.measured),
        laws.metric_name,
        {
            name: tuple(ChosenModel(each.params, each.tokens, each.unique_tokens, each.flops) for each in own)
            for name, own in forecasts.items()
        },
        ladders[0].chance,
    )
