"""Which of a ladder's runs a user means."""

import math
from collections.abc import Sequence

from experiments.errors import LadderError, suggestion
from experiments.runs import Lab, Trial
from experiments.studies.ladder.result import TargetResult
from experiments.studies.ladder.study import LadderResult
from experiments.workflow.walk import Progress, Workflow, recall, walk

_SHORTEST_FINGERPRINT = 6


def best_target(progress: Progress, label: str | None = None) -> Trial:
    """The largest target's first seed, of the variant named or else of the one that scored best."""
    if not progress.state.scope.targets:
        raise LadderError("The ladder has no target. Add one, or name one of its runs.")
    result = progress.state.result(LadderResult)
    ladders = [each for each in result.ladders if each.targets and label in (None, each.name)] if result else []
    targets = [ladder.targets[-1] for ladder in ladders]
    if not targets or not all(target.measured for target in targets):
        raise LadderError("The ladder's targets are not trained yet. `delphi run` trains them.")

    def rank(target: TargetResult) -> tuple[int, float]:
        return len(target.measured) - len(target.finished), target.observed or math.inf

    best = min(targets, key=rank)
    return (best.finished or best.measured)[0].trial


def finished_run(workflow: Workflow, wanted: str | None, may_score: bool = True) -> Trial:
    """By NAME, LABEL/NAME or the start of a fingerprint, as in runs.csv. A LABEL alone means its largest target."""
    lab, progress = workflow.lab, as_far_as_trained(workflow) if may_score else recall(workflow)
    # The choice rests on every run's score, so none of them may be stale.
    lab.runner.check(trial.scores for trial in progress.trials if lab.is_finished(trial.scores))
    if wanted is None or wanted in (variant.name for variant in progress.state.variants):
        return best_target(progress, wanted)
    trials = finished_trials(lab, progress)
    if not trials:
        raise LadderError("The ladder has no finished run. `delphi run` trains them.")
    return _only_match(lab, trials, wanted, "finished run")


def started_run(workflow: Workflow, wanted: str | None) -> Trial:
    """Like `finished_run`, but it may still be going, and it builds nothing."""
    lab, progress = workflow.lab, recall(workflow)
    trials = [*progress.trials, *finished_trials(lab, progress)]
    if not trials:
        raise LadderError("The ladder has started no run. `delphi run` trains them.")
    if wanted is not None and wanted not in (variant.name for variant in progress.state.variants):
        return _only_match(lab, trials, wanted, "run")
    targets = [trial for trial in trials if trial.run.role == "target" and wanted in (None, trial.run.label)]
    if progress.remaining and targets:
        return max(targets, key=lambda trial: trial.run.budget or trial.run.flops)
    return best_target(progress, wanted)


def _only_match(lab: Lab, trials: Sequence[Trial], wanted: str, kind: str) -> Trial:
    matches = list({trial.training: trial for trial in trials if _answers_to(lab, trial, wanted)}.values())
    if not matches:
        names = [f"{trial.run.label}/{trial.run.name}" for trial in trials]
        raise LadderError(f"--run: the ladder has no {kind} {wanted!r}. {suggestion(wanted, names)}")
    if len(matches) > 1:
        raise LadderError(f"--run: {wanted!r} could be any of these. Give a fingerprint.\n{_listing(matches)}")
    return matches[0]


def finished_trials(lab: Lab, progress: Progress) -> list[Trial]:
    return [trial for trial in (*progress.trials, *progress.expected_trials(lab)) if lab.is_finished(trial.training)]


def as_far_as_trained(workflow: Workflow) -> Progress:
    """Like `recall`, but finished runs are scored again where that is all that the ladder lacks."""
    lab, progress = workflow.lab, recall(workflow)
    if not progress.remaining or not finished_trials(lab, progress):
        return progress

    def finish(progress: Progress) -> bool:
        round_ = progress.rounds[-1]
        if any(e.state == "build" and e.name.startswith("runs/") for e in lab.runner.plan(round_.wanted)):
            return False
        lab.build(round_)
        return True

    with lab.working():
        return walk(workflow, finish)


def _answers_to(lab: Lab, trial: Trial, wanted: str) -> bool:
    run = trial.run
    if wanted in (run.name, f"runs/{run.name}", f"{run.label}/{run.name}", trial.training.name):
        return True
    key = lab.runner.key(trial.training)
    fingerprints = [
        trial.training.fingerprint(),
        *(old for old, own in lab.migrated.fingerprints.items() if own == key),
    ]
    return len(wanted) >= _SHORTEST_FINGERPRINT and any(each.startswith(wanted.lower()) for each in fingerprints)


def _listing(trials: Sequence[Trial]) -> str:
    return "\n".join(f"  {t.training.fingerprint()[:12]}  {t.run.label}/{t.run.name} ({t.run.role})" for t in trials)
