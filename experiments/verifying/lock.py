"""Writing and reading a lock. It is JSON with one line for each entry, so that a diff of it can be read."""

import json
from pathlib import Path

from experiments.errors import LadderError
from experiments.files import write_whole
from experiments.runs.card import versions
from experiments.runs.migrated import UNCHECKED
from experiments.verifying.facts import Facts, as_json, forecast_facts, input_facts, run_facts, scoring_steps
from experiments.verifying.replay import replay_facts
from experiments.workflow.walk import Workflow, recall

_FORMAT = {"format": "delphi/lock", "version": 1}
_PARTS = "versions", "text", "tasks", "code", "tokenizers", "runs", "scores", "forecasts"


def lock_path(ladder_file: str | Path | None) -> Path:
    return Path(ladder_file or "LADDER.toml").with_suffix(".lock")


def write_lock(workflow: Workflow, path: Path) -> int:
    """Gives the number of runs."""
    if path.is_file() and b"delphi/lock" not in path.read_bytes():
        raise LadderError(f"{path} is not the lock of a ladder, and would be overwritten. Rename the ladder file.")
    lab, progress = workflow.lab, recall(workflow)
    if progress.remaining:
        raise LadderError("The ladder is not finished, so it has no results to lock. Finish it with `delphi run`.")
    if lab.migrated.unchecked:
        raise LadderError(f"No other copy would score these runs as this store did. {UNCHECKED}")
    # It raises if the text or the code is no longer what the results came from.
    lab.runner.check(step for round_ in progress.rounds for step in round_.wanted if lab.is_finished(step))
    with lab.working():
        lock = _FORMAT | {"versions": versions(), **dict(input_facts(workflow))}
    runs = {}
    for trial in progress.trials:
        if trial.training not in runs:
            result = lab.result(trial.training)
            ending = {"divergence": result.divergence, "replay": replay_facts(lab, trial)}
            runs[trial.training] = run_facts(trial, result.rows_identity) | ending
    scores = {name: lab.result(step) for round_ in progress.rounds for name, step in scoring_steps(round_).items()}
    lock |= {"runs": list(runs.values()), "scores": scores, "forecasts": forecast_facts(progress)}
    parts = (f" {json.dumps(key)}: {_one_entry_a_line(part)}" for key, part in as_json(lock).items())
    try:
        write_whole(str(path), ("{\n" + ",\n".join(parts) + "\n}\n").encode())
    except OSError as error:
        raise LadderError(f"Cannot write {path}: {error.strerror}.") from error
    return len(runs)


def read_lock(path: Path) -> Facts:
    try:
        lock: Facts = json.loads(path.read_bytes())
        if lock["format"] == _FORMAT["format"] and lock["version"] > _FORMAT["version"]:
            raise LadderError(f"{path} was written by a later release. Upgrade the toolkit.")
        is_whole = all(isinstance(lock[part], list if part == "runs" else dict) for part in _PARTS)
        if is_whole and all(run.keys() >= {"name", "fingerprint", "divergence", "replay"} for run in lock["runs"]):
            return lock
    except OSError as error:
        raise LadderError(f"Cannot read {path}: {error.strerror}. `delphi lock` writes it.") from error
    except (ValueError, KeyError, TypeError, AttributeError):
        pass
    raise LadderError(f"{path} is damaged, or is not the lock of a ladder.")


def _one_entry_a_line(part: object) -> str:
    if isinstance(part, list) and part:
        return "[\n  " + ",\n  ".join(map(json.dumps, part)) + "\n ]"
    if isinstance(part, dict) and part:
        return "{\n  " + ",\n  ".join(f"{json.dumps(key)}: {json.dumps(each)}" for key, each in part.items()) + "\n }"
    return json.dumps(part)
