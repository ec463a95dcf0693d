"""Which of a ladder's runs a user means."""

import math
from collections.abc import Sequence

from experiments.errors import LadderError, suggestion
from experiments.runs import Measured, Trial
from experiments.workflow.order import Workflow
from experiments.workflow.recall import recall

_SHORTEST_FINGERPRINT = 6


def best_target(workflow: Workflow, label: str | None = None) -> Measured:
    """The largest target's first seed, of the arm named or else of the one that scored best. The workflow has run."""
    if not workflow.ladder.targets:
        raise LadderError("The ladder has no target. Add one, or name one of its runs.")
    aims = [study.aims[-1] for study in workflow.studies if study.aims and label in (None, study.arm.name)]
    if not aims or not all(aim.measured for aim in aims):
        raise LadderError("The ladder's targets are not trained yet. `delphi run` trains them.")

    def loss(measured: Measured) -> float:
        return math.inf if measured.result.divergence else getattr(measured.scores, workflow.ladder.metric)

    firsts = [next((each for each in aim.measured if not each.result.divergence), aim.measured[0]) for aim in aims]
    return min(firsts, key=loss)


def finished_run(workflow: Workflow, wanted: str | None) -> Trial:
    """By NAME, LABEL/NAME or the start of a fingerprint, as in runs.csv. A LABEL alone is that arm's largest target."""
    lab, recalled = workflow.lab, recall(workflow)
    if wanted is None or wanted in (arm.name for arm in workflow.arms):
        return best_target(workflow, wanted).trial
    trials = [trial for round_ in recalled.rounds for trial in round_.trials if lab.is_finished(trial.training)]
    if not trials:
        raise LadderError("The ladder has no finished run. `delphi run` trains them.")
    matches = list({trial.training: trial for trial in trials if _answers_to(trial, wanted)}.values())
    if not matches:
        names = [f"{trial.run.label}/{trial.run.name}" for trial in trials]
        raise LadderError(f"--run: the ladder has no finished run {wanted!r}. {suggestion(wanted, names)}")
    if len(matches) > 1:
        raise LadderError(f"--run: {wanted!r} could be any of these. Give a fingerprint.\n{_listing(matches)}")
    return matches[0]


def _answers_to(trial: Trial, wanted: str) -> bool:
    run = trial.run
    by_fingerprint = len(wanted) >= _SHORTEST_FINGERPRINT and trial.training.fingerprint().startswith(wanted.lower())
    return by_fingerprint or wanted in (run.name, f"runs/{run.name}", f"{run.label}/{run.name}")


def _listing(trials: Sequence[Trial]) -> str:
    return "\n".join(f"  {t.training.fingerprint()[:12]}  {t.run.label}/{t.run.name} ({t.run.role})" for t in trials)
