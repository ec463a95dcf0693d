"""What running a ladder would do. Planning trains nothing and writes nothing."""

from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec

from marin_steps import Entry, Resources

from experiments.runs import Arm, Run, Trial
from experiments.runs.hardware import kind_of
from experiments.workflow.checking import measured_speeds
from experiments.workflow.order import Workflow
from experiments.workflow.preflight import missing_inputs, preflight
from experiments.workflow.recall import recall


@dataclass(frozen=True)
class PlannedRun:
    run: Run
    role: str
    entry: Entry
    resources: Resources
    flops: float
    """Less those of a trunk that it goes on from."""
    seconds: float
    is_provisional: bool
    """It depends on results that are not there yet. Until they are, it is the run that the recipe expects."""


@dataclass(frozen=True)
class PlannedSource:
    arm: str
    name: str
    share: float
    tokens: float
    """Drawn by the arm's longest run."""
    available_tokens: int | None
    """Known once the source is tokenized."""


@dataclass(frozen=True)
class Plan:
    runs: list[PlannedRun]
    scoring_steps: list[Entry]
    other_steps: list[Entry]
    sources: list[PlannedSource]
    mixtures: dict[str, str]
    """Each variant's, where the file has variants."""
    missing: list[str]
    notes: list[str]
    seconds: float
    """For the runs that are still to train."""
    is_timed: bool
    """By the file or by `delphi check`, and not at a usual speed."""


def plan_ladder(workflow: Workflow) -> Plan:
    lab, hardware, recalled = workflow.lab, workflow.ladder.hardware, recall(workflow)
    known = [trial for round_ in recalled.rounds for trial in round_.trials]
    seen = {(trial.run.label, trial.run.role) for trial in known}
    later = [lab.trial(run, arm.scoring) for arm, run in workflow.expected_runs() if (run.label, run.role) not in seen]
    later = [] if recalled.is_whole else later
    entries = recalled.entries | {e.fingerprint: e for e in lab.runner.plan(s for t in later for s in t.scoring_steps)}

    stretches = lab.stretches(lab.untrained([*known, *later]))
    trunks = [stretch for stretch in stretches if stretch.is_trunk]
    entries |= {entry.fingerprint: entry for entry in lab.runner.plan(trunk.step for trunk in trunks)}
    flops_left = {stretch.step: stretch.flops for stretch in stretches}
    speeds = measured_speeds(workflow)

    def planned(run: Run, role: str, fingerprint: str, flops: float, is_provisional: bool) -> PlannedRun:
        resources = lab.resources(run)
        seconds = hardware.seconds(flops, resources, speeds.get(kind_of(resources)))
        entry = entries.get(fingerprint) or Entry(f"runs/{run.name}", "1", fingerprint, "cached")
        return PlannedRun(run, role, entry, resources, flops, seconds, is_provisional)

    def of_trial(trial: Trial, is_provisional: bool) -> PlannedRun:
        flops = flops_left.get(trial.training, trial.run.flops)
        return planned(trial.run, trial.run.role, trial.training.fingerprint(), flops, is_provisional)

    runs = [planned(trunk.run, "trunk", trunk.step.fingerprint(), trunk.flops, False) for trunk in trunks]
    runs += [of_trial(trial, False) for trial in known]
    runs += [of_trial(trial, _is_provisional(workflow, trial.run)) for trial in later]
    runs = list({each.entry.fingerprint: each for each in runs}.values())
    to_train = [each for each in runs if each.entry.state == "build"]
    notes = preflight(workflow, [each.run for each in to_train]) if to_train else []
    if to_train and hardware.ray and not find_spec("ray"):
        notes.append("Ray is not installed here. To run the ladder from this machine, `uv sync --extra ray`.")
    scoring = {step.fingerprint() for trial in (*known, *later) for step in trial.scoring_steps}
    listed = scoring | {each.entry.fingerprint for each in runs}
    return Plan(
        runs,
        [entry for entry in entries.values() if entry.fingerprint in scoring],
        [entry for entry in entries.values() if entry.fingerprint not in listed],
        [source for arm in workflow.arms for source in _sources(workflow, arm, runs)],
        {name: workflow.makers.mixture_of(name) for name in workflow.ladder.variants},
        missing_inputs(workflow),
        [*notes, *_runs_to_come(workflow, to_train)],
        sum(each.seconds * _share_of_machine(workflow, each.resources) for each in to_train),
        is_timed=bool(hardware.flops_per_second or speeds),
    )


def _is_provisional(workflow: Workflow, run: Run) -> bool:
    ladder = workflow.ladder
    awaits_tuning = bool(ladder.tune and not workflow.tunings) and run.role != "tuning"
    awaits_search = bool(ladder.search and not workflow.searched)
    awaits_a_law = run.role == "target" and bool(run.budget and (workflow.budgets or ladder.sweep.table))
    return awaits_tuning or awaits_search or awaits_a_law or (run.role == "sweep" and ladder.sweep.strategy == "climb")


def _runs_to_come(workflow: Workflow, to_train: list[PlannedRun]) -> Iterator[str]:
    """Those that cannot be listed, since results will choose them."""
    ladder, roles = workflow.ladder, {each.role for each in to_train}
    if (searcher := workflow.searcher) and not workflow.searched:
        count = searcher.settings.runs + 2 * searcher.settings.checks
        yield f"The search takes {count} runs of {searcher.flops:.3g} FLOPs in all, its checks included."
    if ladder.tune and not workflow.tunings:
        most = sum(workflow.tuner(arm).allowance for arm in workflow.arms)
        yield f"Tuning goes on until the best rates are bracketed, for at most {most:.3g} FLOPs."
    if "sweep" in roles and ladder.sweep.strategy == "climb":
        yield "A climb chooses its runs round by round, and usually trains far fewer than the grid."
    elif "sweep" in roles and ladder.sweep.extra_sizes:
        yield f"A budget whose minimum is not bracketed gets up to {ladder.sweep.extra_sizes} more runs."
    if "sweep" in roles and any(target.tokens for target in ladder.targets):
        yield "A target of a chosen size may add a few long runs of small models, for up to a quarter of its cost."


def _sources(workflow: Workflow, arm: Arm, runs: list[PlannedRun]) -> list[PlannedSource]:
    longest = max((each.run.tokens for each in runs if each.run.label == arm.name), default=0)
    available = workflow.available(arm)
    shares = arm.data.shares.items()
    return [PlannedSource(arm.name, name, share, share * longest, available.get(name)) for name, share in shares]


def _share_of_machine(workflow: Workflow, wants: Resources) -> float:
    """Runs on this machine's cores, or on one GPU, go side by side. Any others are counted one after another."""
    if wants.gpus or wants.tpu_chips:
        return min(1, wants.gpus or 1)
    return min(1, wants.cpus / workflow.ladder.hardware.local_cores)
