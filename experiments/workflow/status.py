"""What a ladder's runs are doing. `delphi run` leaves a list of them in the store, so no study is gone through."""

import contextlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from datetime import timedelta
from statistics import median
from typing import Any

from marin_steps import StepRunner
from pydantic import TypeAdapter, ValidationError

from experiments.files import is_url, read_bytes, write_whole
from experiments.runs.run_log import Points, Record, read_log, sample_curves, spikes_in
from experiments.runs.watching import Watch
from experiments.studies.sections import Row, Section, table
from experiments.wording import counted, first_few
from experiments.workflow.settings import Ladder
from experiments.workflow.walk import Progress, Workflow

_RECENT_RECORDS = 50


@dataclass(frozen=True)
class Listed:
    """A run, and what was known of it when the list was written. `keys` are its trunks' and then its own."""

    name: str
    label: str
    role: str
    keys: tuple[str, ...]
    steps: int
    tokens: float
    watch: Watch | None
    has_diverged: bool = False
    score: float | None = None
    points: Points = ()


def list_runs(workflow: Workflow, progress: Progress) -> list[Listed]:
    lab, metric = workflow.lab, workflow.ladder.metric
    trials = {(t.run.label, t.training): t for t in (*progress.trials, *progress.expected_trials(lab))}
    trunk_of = {stretch.step: stretch.trunk for stretch in lab.stretches(trials.values())}
    listed = []
    for trial in trials.values():
        run, chain = trial.run, [trial.training]
        known: dict[str, Any] = {}
        while trunk := trunk_of.get(chain[0]):
            chain.insert(0, trunk)
        if lab.is_finished(trial.training):
            result = lab.result(trial.training)
            known["has_diverged"] = bool(result.divergence)
            if run.watch and not result.divergence and lab.is_finished(trial.scores):
                known["score"] = getattr(lab.result(trial.scores), metric)
                known["points"] = result.sample_curves.get(run.watch.key, ())
        keys = tuple(map(lab.runner.key, chain))
        listed.append(Listed(run.name, run.label, run.role, keys, run.steps, run.tokens, run.watch, **known))
    return listed


def write_list(workflow: Workflow, progress: Progress) -> None:
    location = _list_location(workflow.ladder, workflow.lab.runner)
    with contextlib.suppress(OSError):  # A store may be read-only.
        write_whole(location, TypeAdapter(list[Listed]).dump_json(list_runs(workflow, progress), exclude_defaults=True))


def read_list(ladder: Ladder, runner: StepRunner) -> list[Listed] | None:
    """None unless the ladder has been started as it is written now."""
    try:
        return TypeAdapter(list[Listed]).validate_json(read_bytes(_list_location(ladder, runner)))
    except (FileNotFoundError, NotADirectoryError, ValidationError):
        return None


def statuses(listed: Sequence[Listed], runner: StepRunner) -> list[dict[str, Any]]:
    with ThreadPoolExecutor(64) as pool:
        return list((pool.map if is_url(runner.prefix) else map)(lambda run: _status(run, runner), listed))


def status_section(runs: Sequence[dict[str, Any]]) -> Section:
    """Of the runs that wait or are finished, only the targets get a row."""
    states = [run["state"] for run in runs]
    counts = ", ".join(f"{states.count(state)} {state}" for state in dict.fromkeys(states))
    shown = [run for run in runs if run["role"] == "target" or run["state"] not in ("waiting", "finished")]
    return Section("result", "Status", f"{counted(len(runs), 'run')}: {counts}.", table=table(map(_row, shown)))


def _list_location(ladder: Ladder, runner: StepRunner) -> str:
    return f"{runner.prefix}/status/{ladder._digest}.json"


def _status(run: Listed, runner: StepRunner) -> dict[str, Any]:
    state: str = runner.state(run.keys[-1])
    is_finished, has_band = state == "finished", run.watch and run.watch.band
    if state == "waiting":
        state = next((own for own in map(runner.state, run.keys[:-1]) if own != "finished"), state)
    log: list[Record] = []
    if not is_finished or (has_band and run.score is None):
        log = next(filter(None, (read_log(f"{runner.prefix}/{key}") for key in reversed(run.keys))), [])
    share = 1.0 if is_finished else max((record["step"] for record in log), default=0) / run.steps
    speeds = [speed for record in log[-_RECENT_RECORDS:] if (speed := record.get("throughput/tokens_per_second"))]
    status = {
        "name": run.name,
        "label": run.label,
        "role": run.role,
        "state": "diverged" if is_finished and run.has_diverged else state,
        "share": share,
        "seconds_left": (1 - share) * run.tokens / median(speeds) if speeds and state == "running" else None,
        "spikes": [asdict(spike) for spike in spikes_in(log)] if not is_finished else None,
        "on_track": None,
        "final": None,
    }
    if run.watch and run.watch.band:
        points = sample_curves(log, run.steps).get(run.watch.key, run.points if is_finished else ())
        course = run.watch.band.follow(points)
        status |= {"on_track": course.on_track, "final": course.final and asdict(course.final)}
        if is_finished and run.has_diverged:
            status |= {"on_track": False, "final": None}
        elif is_finished and run.score:
            status["final"] = dict.fromkeys(("loss", "low", "high"), run.score)
    return status


def _row(run: dict[str, Any]) -> Row:
    final = run["final"]
    return {
        "Run": f"{run['label']}/{run['name']}",
        "Role": run["role"],
        "State": run["state"],
        "Done": f"{run['share']:.0%}",
        "Time left": "" if run["seconds_left"] is None else timedelta(seconds=round(run["seconds_left"])),
        "On track": {True: "yes", False: "NO", None: ""}[run["on_track"]],
        "Will end at": "{loss:.4f} ({low:.4f} to {high:.4f})".format(**final) if final else "",
        "Spikes at steps": first_few([str(spike["step"]) for spike in run["spikes"]]) if run["spikes"] else "",
    }
