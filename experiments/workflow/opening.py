"""Finding a ladder file and its store."""

import os
from pathlib import Path
from typing import Any

from marin_steps import ArtifactStep, InProcess

from experiments.errors import LadderError
from experiments.runs import Lab
from experiments.runs.lab import OnStale
from experiments.workflow.bases import base_runs
from experiments.workflow.checking import check_steps
from experiments.workflow.file import default_ladder, read_ladder
from experiments.workflow.report import report_step
from experiments.workflow.walk import Workflow, recall

USUAL_FILE = Path("LADDER.toml")


def ladder_file(given: str | Path | None) -> str | Path | None:
    """The file that is named, else the working folder's LADDER.toml. None means the built-in ladder."""
    return given or (USUAL_FILE if USUAL_FILE.exists() else None)


def open_workflow(
    file: str | Path | None,
    store: str | None = None,
    stale: OnStale = "error",
    *,
    until: str | None = None,
    only_to_read: bool = False,
) -> Workflow:
    """Without a file, the built-in ladder. `only_to_read` does without the cluster's client, which may be missing."""
    ladder = read_ladder(file) if file else default_ladder()
    tracking = ladder.tracking
    if tracking and "group" not in tracking.model_fields_set:
        is_titled = "title" in ladder.model_fields_set or not file
        tracking = tracking.model_copy(update={"group": ladder.title if is_titled else Path(str(file)).stem})
    owner = os.path.realpath(file) if file else "the built-in ladder"
    backend = InProcess() if only_to_read else None
    lab = Lab(store or ladder.store, ladder.hardware, stale=stale, tracking=tracking, owner=owner, backend=backend)
    return Workflow(ladder, lab, until, base_runs(ladder, lab.runner.prefix))


def steps_of(file: str, store: str) -> list[ArtifactStep[Any]]:
    """All that a finished ladder wants of a store. `marin-steps gc LADDER.toml` calls it."""
    workflow = open_workflow(file, store, only_to_read=True)
    lab, progress = workflow.lab, recall(workflow)
    if progress.remaining:
        raise LadderError(
            "the ladder is not finished, so it may still want any stored run. Nothing was deleted. "
            "Finish it with `delphi run`."
        )
    if_finished: list[ArtifactStep[Any]] = [report_step(workflow, progress), *check_steps(workflow)]
    return [
        *(step for round_ in progress.rounds for step in round_.wanted),
        *(stretch.step for stretch in lab.stretches(progress.trials)),
        *filter(lab.is_finished, if_finished),
    ]
