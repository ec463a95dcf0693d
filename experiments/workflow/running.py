"""Running a ladder file: each round in turn, with what would fail later refused first, and then the report."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from experiments.runs import Round
from experiments.studies.sections import AnySection, Section
from experiments.workflow.preflight import preflight
from experiments.workflow.report import REPORT_FILE, RUNS_FILE, report_step, sections_of, spikes
from experiments.workflow.settings import STUDIES
from experiments.workflow.status import read_list, write_list
from experiments.workflow.terminal import sections_text
from experiments.workflow.walk import Progress, Workflow, walk


@dataclass(frozen=True)
class Outcome:
    workflow: Workflow
    progress: Progress
    folder: str
    """The report's."""

    def as_json(self) -> dict[str, Any]:
        lab, state = self.workflow.lab, self.progress.state
        whole: dict[str, Any] = {
            "report": f"{self.folder}/{REPORT_FILE}",
            "runs_csv": f"{self.folder}/{RUNS_FILE}",
            "built": lab.built,
            "cached": lab.cached,
            "trained": len(lab.trained),
            "stale": len(lab.stale),
            "metric": self.workflow.ladder.metric,
            "baseline": state.variants[0].name,
            "spikes": [{"name": run.name, "label": run.label, **asdict(spike)} for run, spike in spikes(self.progress)],
            "warnings": [],
        }
        for keys in *(study.json_if_not_asked for study in STUDIES), *(r.as_json() for r in state.results.values()):
            whole |= {**keys, "warnings": [*whole["warnings"], *keys.get("warnings", [])]}
        finite: dict[str, Any] = _without_nan(whole)
        return finite

    def lines(self) -> Iterator[str]:
        lab = self.workflow.lab
        yield from sections_text(sections_of(self.workflow, self.progress))
        stale = f", {len(lab.stale)} stale" if lab.stale else ""
        yield f"{lab.built} steps built, {lab.cached} cached{stale}."
        yield f"Runs: {self.folder}/{RUNS_FILE}"
        yield f"Report: {self.folder}/{REPORT_FILE}"


def run_workflow(workflow: Workflow) -> Outcome:
    lab = workflow.lab
    with lab.working():
        progress = walk(workflow, _Builder(workflow))
        if lab.built or read_list(workflow.ladder, lab.runner) is None:
            write_list(workflow, progress)
        report = report_step(workflow, progress)
        lab.build(Round("Write the report", steps=[report]))
    return Outcome(workflow, progress, lab.runner.path(report))


class _Builder:
    """A finished ladder needs neither its text nor its hardware, so they are checked only once there is work to do."""

    def __init__(self, workflow: Workflow) -> None:
        self._workflow, self._lab = workflow, workflow.lab
        self._has_built = self._has_checked = False
        self._shown: list[AnySection] = []

    def __call__(self, progress: Progress) -> bool:
        lab, round_ = self._lab, progress.rounds[-1]
        if not all(map(lab.is_finished, round_.wanted)):
            trains = bool(lab.untrained(round_.trials))
            if not self._has_built:
                self._refuse_stale_runs(progress)
            if not self._has_checked and (trains or self._tokenizes(round_)):
                self._check_later_runs(progress)
            if trains:
                self._show(sections_of(self._workflow, progress))
                write_list(self._workflow, progress)
            self._has_built = True
        lab.build(round_)
        return True

    def _tokenizes(self, round_: Round) -> bool:
        entries = self._lab.runner.plan(round_.wanted)
        return any(entry.state == "build" and entry.name.startswith("tokens/") for entry in entries)

    def _refuse_stale_runs(self, progress: Progress) -> None:
        """Otherwise the rounds before theirs would be built first."""
        trainings = (trial.training for trial in progress.expected_trials(self._lab))
        self._lab.runner.check(step.result_only() for step in trainings if self._lab.is_finished(step))

    def _check_later_runs(self, progress: Progress) -> None:
        """The runner checks each round as it comes, but a target's turn may come only after days of sweeping."""
        lab = self._lab
        trials = lab.untrained([*progress.rounds[-1].trials, *progress.expected_trials(lab)])
        for note in preflight(self._workflow, progress.state, [trial.run for trial in trials]):
            lab.say(f"Note: {note}")
        lab.runner.check(trial.training for trial in trials)
        self._has_checked = True

    def _show(self, sections: Sequence[AnySection]) -> None:
        """What is known before more is trained: a forecast must be seen before the run that tests it."""
        news = [each for each in sections if isinstance(each, Section) and each not in self._shown]
        self._shown += news
        if text := "\n".join(sections_text(news)):
            self._lab.say(f"\n{text}")


def _without_nan(value: Any) -> Any:
    """JSON has no such number."""
    if isinstance(value, dict):
        return {key: _without_nan(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_nan(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
