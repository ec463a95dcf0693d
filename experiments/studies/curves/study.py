"""Giving each target the band that its curve should keep to."""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

from marin_scaling import CurveForecast, ModelForecast, RunCurve, ScalingError, forecast_curve

from experiments.errors import LadderError
from experiments.runs import Lab, Rounds, together
from experiments.runs.watching import Watch
from experiments.studies.curves.result import Curves
from experiments.studies.ladder.result import TargetResult, VariantLadder
from experiments.studies.ladder.study import LadderResult
from experiments.studies.study import State, Study
from experiments.tables import Count, Table


class WatchTable(Table):
    stop: bool = False
    """Save and stop a target whose loss rises above its band."""
    checkpoints: Count = 1
    """How many of a target's checkpoints are kept, at even shares of its length."""


class ForecastCurves(Study[WatchTable]):
    table = "watch"
    json_if_not_asked: ClassVar = {"curves": []}

    def is_asked(self, state: State) -> bool:
        return bool(state.scope.targets or self.settings.model_fields_set)

    def check(self, state: State) -> None:
        if not state.scope.targets:
            raise LadderError("watch: there are no `targets` to watch.")
        if self.settings.stop and not state.scope.budgets:
            raise LadderError("watch.stop: without a sweep of `budgets`, a target has no band to leave.")

    def rounds(self, lab: Lab, state: State) -> Rounds[State]:
        forecast = state.result(LadderResult)
        assert forecast
        ladders = []
        for ladder in forecast.ladders:
            targets = yield from together(self._watching(lab, ladder, target) for target in ladder.targets)
            ladders.append(replace(ladder, targets=targets))
        trials = [lab.trial(run, each.variant.scoring) for each in ladders for t in each.targets for run in t.runs]
        return state.adding(LadderResult(ladders)).adding(Curves(lab, trials))

    def _watching(self, lab: Lab, ladder: VariantLadder, target: TargetResult) -> Rounds[TargetResult]:
        scoring, band = ladder.variant.scoring, None
        key = lab.sample(target.runs[0], scoring).key(scoring.metric)
        finished = tuple(
            RunCurve(each.run.params, each.run.tokens, getattr(each.scores, scoring.metric), points)
            for each in (*ladder.sweep, *ladder.extra_runs)
            if (points := each.result.sample_curves.get(key))
        )
        if target.forecast and finished:
            name = f"forecasts-of-curves/{ladder.name}"
            bands = yield from lab.fitting("Forecast the curve", name, fit_band, finished=finished, end=target.forecast)
            band = bands[0] if bands else None
        watch = Watch(key, band, self.settings.stop, self.settings.checkpoints)
        return replace(target, runs=[replace(run, watch=watch) for run in target.runs])


def fit_band(finished: Sequence[RunCurve], end: ModelForecast) -> list[CurveForecast]:
    """Empty if too few runs have a curve."""
    try:
        return [forecast_curve(finished, end)]
    except ScalingError:
        return []
