"""Following a workflow as far as its store reaches, without writing anything."""

from dataclasses import dataclass, field
from typing import Any

from marin_steps import Entry, StepContext

from experiments.files import exists
from experiments.runs import Lab, Round
from experiments.workflow.order import Workflow


@dataclass
class Recalled:
    rounds: list[Round] = field(default_factory=list)
    """Those that are finished, and the first that is not."""
    entries: dict[str, Entry] = field(default_factory=dict)
    is_whole: bool = False


class _Reading(StepContext):
    is_fingerprint = False
    output_path = ""

    def __init__(self, lab: Lab) -> None:
        self._lab = lab

    def artifact_path(self, step: Any) -> str:
        return str(step.path(self._lab.runner.prefix))

    def resolved(self, step: Any) -> Any:
        return self._lab.result(step)


def recall(workflow: Workflow) -> Recalled:
    """What is only arithmetic on finished steps, such as a forecast, is worked out in memory."""
    lab, table, recalled = workflow.lab, workflow.ladder.sweep.table, Recalled()
    for round_ in workflow.everything():
        entries = {entry.fingerprint: entry for entry in lab.runner.plan(round_.wanted)}
        recalled.rounds.append(round_)
        recalled.entries |= entries
        lacking = {key for key, entry in entries.items() if entry.state == "build"}
        if table and exists(table.path):
            lacking -= {key for key in lacking if entries[key].name == "tables/runs"}
        light = [*(round_.steps if round_.is_arithmetic else ()), *(t.scores for t in round_.trials if t.scored_itself)]
        if lacking - {step.fingerprint() for step in light}:
            return recalled
        for step in light:
            if step.fingerprint() in lacking:
                lab.assume(step, step.run(step.build_config(_Reading(lab))))
    recalled.is_whole = True
    return recalled
