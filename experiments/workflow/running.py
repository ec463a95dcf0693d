"""Running a ladder file: each round in turn, with what would fail later refused first, and then the report."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from experiments.runs import Round, Rounds
from experiments.runs.census import CENSUS
from experiments.workflow.display.findings import findings_text
from experiments.workflow.order import Until, Workflow
from experiments.workflow.outcome import Findings, findings_of
from experiments.workflow.preflight import preflight
from experiments.workflow.report.contents import report_step
from experiments.workflow.report.page import REPORT_FILE, RUNS_FILE

_ROLES_UNTIL = {"search": {"proxy"}, "tune": {"proxy", "tuning"}, "forecast": {"proxy", "tuning", "sweep"}}


@dataclass(frozen=True)
class Outcome:
    report: str
    runs_csv: str
    built: int
    cached: int
    trained: int
    """Runs that took a training step."""
    stale: int
    findings: Findings

    def as_json(self) -> dict[str, Any]:
        """Everything, and at the top level the baseline's budgets and its largest target."""
        whole = asdict(self)
        whole |= whole.pop("findings")
        baseline = whole["mixtures"].get(whole["baseline"], {})
        whole |= {"budgets": baseline.get("budgets", []), "target": (baseline.get("targets") or [None])[-1]}
        for name, arm in whole["mixtures"].items():  # Without a sweep, the largest target gives the verdict.
            if arm["targets"] and (found := arm["targets"][-1]["against_baseline"]):
                whole["variants"].setdefault(
                    name, dict.fromkeys(["multiplier", "low", "high"]) | {"verdict": found["verdict"]}
                )
        if search := whole["search"]:
            search |= search.pop("found")
        finite: dict[str, Any] = _without_nan(whole)
        return finite

    def lines(self) -> Iterator[str]:
        yield from findings_text(self.findings)
        yield f"{self.built} steps built, {self.cached} cached" + f", {self.stale} stale" * bool(self.stale) + "."
        yield f"Runs: {self.runs_csv}"
        yield f"Report: {self.report}"


def run_workflow(workflow: Workflow, until: Until | None = None) -> Outcome:
    lab = workflow.lab
    lab.follow(_checked_first(workflow, _rounds(workflow, until), until))
    folder = report_step(workflow).path(lab.runner.prefix)
    files = f"{folder}/{REPORT_FILE}", f"{folder}/{RUNS_FILE}"
    return Outcome(*files, lab.built, lab.cached, len(lab.trained), len(lab.stale), findings_of(workflow))


def _rounds(workflow: Workflow, until: Until | None) -> Rounds[None]:
    lab = workflow.lab
    yield from workflow.up_to_the_forecast(until)
    for round_ in () if until else workflow.the_targets():
        if lab.untrained(round_.trials):
            lab.say("\n".join(["", *findings_text(findings_of(workflow))]))
        yield round_
    yield Round("Report", steps=[report_step(workflow)])


def _checked_first(workflow: Workflow, rounds: Rounds[None], until: Until | None) -> Rounds[None]:
    """A finished ladder needs neither its text nor its hardware, so they are checked only once there is work to do."""
    lab, is_checked, said = workflow.lab, False, 0
    for round_ in rounds:
        trains = bool(lab.untrained(round_.trials))
        counts = any(step.name == CENSUS and not lab.is_finished(step) for step in round_.steps)
        if not is_checked and (trains or (counts and not workflow.is_tokenized())):
            _check(workflow, round_, until)
            is_checked = True
        if trains:
            lab.say_stale()
            for note in workflow.overlaps[said:]:
                lab.say(f"Warning: {note}")
            said = len(workflow.overlaps)
        yield round_


def _check(workflow: Workflow, round_: Round, until: Until | None) -> None:
    """The runner checks each round as it comes, but a target's turn may come only after days of sweeping."""
    lab, trials = workflow.lab, list(round_.trials)
    if not any(trial.run.role == "target" for trial in trials):
        later = [(arm, run) for arm, run in workflow.expected_runs() if not until or run.role in _ROLES_UNTIL[until]]
        trials += [lab.trial(run, arm.scoring) for arm, run in later]
    trials = lab.untrained(trials)
    for note in preflight(workflow, [trial.run for trial in trials]):
        lab.say(f"Note: {note}")
    lab.runner.check(trial.training for trial in trials)


def _without_nan(value: Any) -> Any:
    """JSON has no such number."""
    if isinstance(value, dict):
        return {key: _without_nan(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_nan(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
