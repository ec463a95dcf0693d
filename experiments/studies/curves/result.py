"""The targets' curves over their bands, as far as they have come."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from marin_scaling import Course

from experiments.runs import Lab, Measured, Trial
from experiments.runs.run_log import Points, read_log, sample_curves
from experiments.runs.watching import departure
from experiments.studies.sections import Section, warnings_section

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class CurvePlot:
    caption: str
    before: Course
    now: Course

    def draw(self) -> "Figure":
        from marin_scaling.report import figure_of, label_colour, new_axes

        axes, colour = new_axes(), label_colour(0)
        for course, label, alpha in (self.before, "Band before the run", 0.12), (self.now, "Band as it went", 0.3):
            shares, lows, highs = zip(*((point.share, point.low, point.high) for point in course.curve), strict=True)
            axes.fill_between(shares, lows, highs, color=colour, alpha=alpha, linewidth=0, label=label)
        if seen := [(point.share, point.observed) for point in self.now.curve if point.observed]:
            axes.plot(*zip(*seen, strict=True), "k.-", linewidth=1, label="Observed")
        axes.set(xlabel="Share of the run", ylabel="Score on the sample")
        axes.legend(fontsize=8, frameon=False)
        return figure_of(axes)


@dataclass(frozen=True)
class Curves:
    """It is made before the targets start, and reads the store whenever it is asked."""

    lab: Lab
    targets: Sequence[Trial]
    measured: tuple[Measured, ...] = ()

    def points(self, trial: Trial) -> Points:
        assert trial.run.watch
        if self.lab.is_finished(trial.training):
            return self.lab.result(trial.training).sample_curves.get(trial.run.watch.key, ())
        logs = (read_log(self.lab.runner.path(each.step)) for each in reversed(self.lab.stretches([trial])))
        return sample_curves(next(filter(None, logs), []), trial.run.steps).get(trial.run.watch.key, ())

    def as_json(self) -> dict[str, Any]:
        curves = [{"name": t.run.name, "label": t.run.label, **asdict(now)} for t, _, now in self._courses()]
        return {"curves": curves, "warnings": list(self._warnings())}

    def sections(self) -> Iterator[Section]:
        yield from warnings_section(self._warnings())
        if plots := tuple(CurvePlot(f"{t.run.label}/{t.run.name}", *courses) for t, *courses in self._courses()):
            text = "Each target on a small, fixed sample of the held-out text. Good evaluations narrow its band."
            yield Section("detail", "The targets' curves", text, plots=plots)

    def _courses(self) -> Iterator[tuple[Trial, Course, Course]]:
        for trial in self.targets:
            if band := trial.run.watch and trial.run.watch.band:
                yield trial, band.follow(), band.follow(self.points(trial))

    def _warnings(self) -> Iterator[str]:
        for trial, _, course in self._courses():
            if finding := departure(course):
                yield f"{trial.run.label}/{trial.run.name} {finding}" + (" It came back." if course.on_track else "")
        for run in (trial.run for trial in self.targets):
            if run.watch and run.watch.stop and not run.watch.band:
                yield f"watch.stop: too few runs of the sweep have a curve, so {run.label}/{run.name} has no band."
