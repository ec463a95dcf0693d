"""Going through a ladder with the results that its lock holds, in place of training it."""

import math
import typing
from typing import Any

from pydantic import TypeAdapter, ValidationError

from experiments.errors import LadderError
from experiments.runs import Round, RunResult, Trial
from experiments.runs.training import source_uses
from experiments.verifying.facts import Facts, as_json, forecast_facts, input_facts, run_facts, scoring_steps
from experiments.workflow.walk import Progress, Workflow, walk

# A fit's last digits depend on the machine.
_TOLERANCE = 1e-4


def verify_against(workflow: Workflow, lock: Facts) -> list[tuple[Trial, Facts]]:
    """Raises at the first difference. Gives each run with its entry in the lock."""
    for part, facts in input_facts(workflow):
        _require_same(part, lock[part], facts)
    checker = _Checker(workflow, lock)
    progress = walk(workflow, checker)
    for run in lock["runs"]:
        if run["fingerprint"] not in checker.runs:
            raise LadderError(f"The lock has the run {run['name']}, which this ladder does not train.")
    _require_same("scores", dict.fromkeys(lock["scores"], True), dict.fromkeys(checker.scores, True))
    _require_same("forecasts", lock["forecasts"], forecast_facts(progress))
    return list(checker.runs.values())


class _Checker:
    """Builds what needs no model. Where the store has a run or a score, that must be the lock's."""

    def __init__(self, workflow: Workflow, lock: Facts) -> None:
        self._lab, self._lock = workflow.lab, lock
        self._locked = {run["fingerprint"]: run for run in lock["runs"]}
        self.runs: dict[str, tuple[Trial, Facts]] = {}
        self.scores: set[str] = set()

    def __call__(self, progress: Progress) -> bool:
        lab, round_ = self._lab, progress.rounds[-1]
        scoring = scoring_steps(round_)
        lab.build(Round(round_.title, [], [s for s in round_.steps if s not in scoring.values()], round_.arithmetic))
        for trial in round_.trials:
            if trial.training.fingerprint() not in self.runs:
                self._check_run(trial)
        for name, step in scoring.items():
            if (locked := self._lock["scores"].get(name)) is None:
                raise LadderError(f"This ladder scores on other text or in another way: the lock has no {name}.")
            if lab.is_finished(step):
                _require_same(f"scores: {name}", locked, lab.runner.result(step))
            try:
                lab.assume(step, TypeAdapter(typing.get_type_hints(step.run)["return"]).validate_python(locked))
            except ValidationError:
                raise LadderError(f"The lock's {name} is damaged.") from None
            self.scores.add(name)
        return True

    def _check_run(self, trial: Trial) -> None:
        lab, run = self._lab, trial.run
        data = lab.open_data(trial)
        facts = run_facts(trial, data.identity(rows := run.batch_size * run.steps))
        namesakes = (each for each in self._lock["runs"] if each["name"] == facts["name"])
        if (locked := self._locked.get(facts["fingerprint"]) or next(namesakes, None)) is None:
            raise LadderError(f"This ladder trains {facts['name']}, which the lock lacks.")
        _require_same(f"runs: {facts['name']}", {key: locked.get(key) for key in facts}, facts)
        if lab.is_finished(trial.training):
            stored = lab.runner.result(trial.training)
            _require_same(f"runs: {facts['name']}: the stored run's rows", locked["rows"], stored.rows_identity)
        lab.assume(trial.training, RunResult(locked["divergence"], (), source_uses(data, rows), facts["rows"]))
        self.runs[facts["fingerprint"]] = trial, locked


def _require_same(where: str, locked: Any, here: Any) -> None:
    here = as_json(here)
    if isinstance(locked, dict) and isinstance(here, dict):
        for key in locked | here:
            _require_same(f"{where}: {key}", locked.get(key), here.get(key))
    elif isinstance(locked, float) and isinstance(here, float) and math.isclose(locked, here, rel_tol=_TOLERANCE):
        return
    elif locked != here:
        in_lock, in_copy = ("none" if value is None else value for value in (locked, here))
        raise LadderError(f"This copy differs from the lock in {where}. The lock has {in_lock}, and it has {in_copy}.")
