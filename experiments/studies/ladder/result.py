"""What each variant's ladder found: its runs, its law, and each target's forecast and score."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from statistics import fmean
from typing import Any

from marin_scaling import AccuracyForecast, CandidateConfig, IsoFlopRecord, ModelForecast, SeedDifference, Serving

from experiments.runs import Measured, Run, Scores, Variant
from experiments.runs.results import PositionLoss
from experiments.studies.ladder.analysis import Analysis
from experiments.studies.settings import Target
from experiments.tasks import TaskScore

# Up to here, repeated text is about as good as new: Muennighoff et al., arXiv 2305.16264.
MOST_EPOCHS = 4


@dataclass(frozen=True)
class TaskResult:
    observed: float | None
    forecast: float | None = None
    low: float | None = None
    high: float | None = None
    reason: str | None = None
    """Why there is no forecast."""


@dataclass(frozen=True)
class Before:
    """The scores of the model that a variant starts from."""

    scores: Scores
    tasks: Mapping[str, TaskScore]
    by_position: Sequence[PositionLoss]

    def as_json(self, metric: str) -> dict[str, Any]:
        return {
            "before": {name: getattr(score, metric) for name, score in self.scores.sources.items()},
            "tasks_before": {name: score.accuracy for name, score in self.tasks.items()},
            "by_position_before": [asdict(each) for each in self.by_position],
        }


@dataclass(frozen=True)
class TargetResult:
    target: Target
    size: CandidateConfig
    runs: Sequence[Run]
    """One for each seed."""
    metric: str
    forecast: ModelForecast | None = None
    optimal_params: float | None = None
    """What the law would choose if a model could have any size. None unless the law gave the forecast."""
    accuracy: AccuracyForecast | None = None
    is_a_test: bool = False
    """It reaches further than the runs that the forecast was fitted to."""
    measured: Sequence[Measured] = ()
    against_baseline: SeedDifference | None = None
    serving: Serving | None = None
    by_position: Sequence[PositionLoss] = ()

    @property
    def flops(self) -> float:
        return self.target.budget or self.runs[0].flops

    @property
    def losses(self) -> dict[int, float]:
        """By seed. A run that diverged has NaN."""
        return {each.run.seed: getattr(each.scores, self.metric) for each in self.measured}

    @property
    def finished(self) -> list[Measured]:
        """The runs that did not diverge."""
        return [each for each in self.measured if not each.result.divergence]

    @property
    def observed(self) -> float | None:
        return _mean([getattr(each.scores, self.metric) for each in self.finished])

    def task(self, names: Sequence[str]) -> TaskResult:
        """Of one task, or the mean of all."""
        observed = _mean([each.tasks[name].accuracy for each in self.finished for name in names])
        forecast = self.accuracy and (self.accuracy.tasks.get(names[0]) if len(names) == 1 else self.accuracy.mean)
        if not forecast:
            return TaskResult(observed)
        return TaskResult(observed, forecast.value, forecast.low, forecast.high, forecast.reason)

    def as_json(self, tasks: Sequence[str]) -> dict[str, Any]:
        run, forecast = self.runs[0], self.forecast
        return {
            "flops": self.flops,
            "forecast": forecast and forecast.loss,
            "low": forecast and forecast.low,
            "high": forecast and forecast.high,
            "observed": self.observed,
            "hidden_dim": run.width,
            "num_layers": run.model.num_layers,
            "params": run.params,
            "total_params": run.total_params,
            "tokens": int(run.tokens),
            "runs": [each.folder for each in self.measured],
            "optimal_params": self.optimal_params,
            "assumes_fresh_text": bool(forecast and forecast.assumes_fresh_text),
            "is_a_test": self.is_a_test,
            "sources": source_means(self.measured, self.metric),
            "by_position": [asdict(each) for each in self.by_position],
            "tasks": {name: asdict(self.task([name])) for name in tasks},
            "mean_accuracy": asdict(self.task(tasks)) if len(tasks) > 1 else None,
            "serving": self.serving and asdict(self.serving),
            "against_baseline": self.against_baseline and asdict(self.against_baseline),
        }


@dataclass(frozen=True)
class VariantLadder:
    variant: Variant
    sweep: Sequence[Measured] = ()
    has_climbed: bool = False
    extra_runs: Sequence[Measured] = ()
    """Long runs, and runs that repeat their text."""
    analysis: Analysis | None = None
    targets: Sequence[TargetResult] = ()
    """By rising cost."""
    notes: Sequence[str] = ()
    before: Before | None = None

    @property
    def name(self) -> str:
        return self.variant.name

    @property
    def measured(self) -> list[Measured]:
        return [*self.sweep, *self.extra_runs, *(each for target in self.targets for each in target.measured)]

    @property
    def sweep_records(self) -> list[IsoFlopRecord]:
        """Those of the sweep, or of the table that replaces it."""
        if self.analysis and not self.sweep:
            return list(self.analysis.records)
        return [each.record(self.variant.scoring.metric) for each in self.sweep]

    @property
    def records(self) -> list[IsoFlopRecord]:
        """All that a forecast may rest on."""
        return [*self.sweep_records, *(each.record(self.variant.scoring.metric) for each in self.extra_runs)]

    @property
    def chance(self) -> dict[str, float]:
        """The accuracy of guessing, on each task."""
        return dict(sorted((name, score.chance) for each in self.measured for name, score in each.tasks.items()))

    @property
    def warnings(self) -> list[str]:
        """Beside those of the fit."""
        return list(dict.fromkeys([*self._run_warnings(), *self._broken_limits(), *self.notes]))

    def as_json(self) -> dict[str, Any]:
        analysis, scoring = self.analysis, self.variant.scoring
        before = self.before.as_json(scoring.metric) if self.before else {}
        return before | {
            "alpha": analysis and analysis.alpha,
            "A": analysis and analysis.A,
            "budgets": [asdict(budget) for budget in analysis.budgets] if analysis else [],
            "targets": [target.as_json(list(scoring.tasks)) | before for target in self.targets],
            "warnings": list(dict.fromkeys([*self.warnings, *(analysis.warnings if analysis else ())])),
        }

    def _broken_limits(self) -> Iterator[str]:
        for target in self.targets:
            for name, loss in source_means(target.measured, target.metric).items():
                if loss > (most := self.variant.max_losses.get(name, math.inf)):
                    yield (
                        f"After {target.runs[0].tokens:,} tokens, {name} scores {loss:.4f}, and search.max_forgetting "
                        f"allows {most:.4f}. The search's runs were shorter. Raise search.flops, or tighten the limit."
                    )

    def _run_warnings(self) -> Iterator[str]:
        measured = self.measured
        yield from (f"runs/{each.run.name}: {each.result.divergence}" for each in measured if each.result.divergence)
        unplanned = [each for each in measured if each.run.role != "repeats"]
        uses = [(use.epochs, use.source, each.run.name) for each in unplanned for use in each.result.sources]
        epochs, source, run = max(uses, default=(0, "", ""))
        if epochs > MOST_EPOCHS:
            is_counted = len(unplanned) < len(measured)
            caveat = "and small runs measured by how much" if is_counted else "which the law does not foresee"
            yield f"runs/{run} read {source} {epochs:.1f} times. Repeated text is worth less than new, {caveat}."
        tasks = {name: score for each in measured for name, score in each.tasks.items()}
        yield from (f"tasks.{name}: {note}" for name, score in tasks.items() for note in score.too_long.notes())


def source_means(measured: Sequence[Measured], metric: str) -> dict[str, float]:
    """Each source's score, over the runs that did not diverge."""
    scores = [each.scores.sources for each in measured if not each.result.divergence]
    return {name: fmean(getattr(each[name], metric) for each in scores) for name in (scores[0] if scores else ())}


def _mean(values: Sequence[float]) -> float | None:
    return fmean(values) if values and all(map(math.isfinite, values)) else None
