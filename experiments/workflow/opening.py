"""A ladder file with its store."""

import os
from pathlib import Path
from typing import Any

from marin_steps import ArtifactStep, InProcess

from experiments.runs import Lab
from experiments.runs.lab import OnStale
from experiments.workflow.checking import check_steps
from experiments.workflow.file import default_ladder, read_ladder
from experiments.workflow.order import Workflow
from experiments.workflow.recall import recall
from experiments.workflow.report.contents import report_step


def open_workflow(
    file: str | Path | None, store: str | None = None, stale: OnStale = "warn", *, only_to_read: bool = False
) -> Workflow:
    """Without a file, the built-in ladder. `only_to_read` does without the cluster's client, which may be missing."""
    ladder = read_ladder(file) if file else default_ladder()
    tracking = ladder.tracking
    if tracking and "group" not in tracking.model_fields_set:
        is_titled = "title" in ladder.model_fields_set or not file
        tracking = tracking.model_copy(update={"group": ladder.title if is_titled else Path(str(file)).stem})
    owner = os.path.realpath(file) if file else None
    backend = InProcess() if only_to_read else None
    lab = Lab(store or ladder.store, ladder.hardware, stale=stale, tracking=tracking, owner=owner, backend=backend)
    return Workflow(ladder, lab)


def steps_of(file: str, store: str) -> list[ArtifactStep[Any]]:
    """All that a ladder file wants of a store, as far as that is known yet. `marin-steps gc LADDER.toml` calls it."""
    workflow = open_workflow(file, store, only_to_read=True)
    lab, recalled = workflow.lab, recall(workflow)
    trials = [trial for round_ in recalled.rounds for trial in round_.trials]
    if not recalled.is_whole:
        trials += [lab.trial(run, arm.scoring) for arm, run in workflow.expected_runs()]
    if_finished: list[ArtifactStep[Any]] = [report_step(workflow), *check_steps(workflow)]
    return [
        *(step for round_ in recalled.rounds for step in round_.steps),
        *(stretch.step for stretch in lab.stretches(trials)),
        *(step for trial in trials for step in trial.scoring_steps),
        *filter(lab.is_finished, if_finished),
    ]
