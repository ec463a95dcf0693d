"""What running a ladder would do. Planning trains nothing and writes nothing."""

from dataclasses import dataclass
from importlib.util import find_spec

from marin_steps import ArtifactStep, Entry, Resources

from experiments.runs import Run, RunResult, Trial, Variant
from experiments.runs.hardware import kind_of
from experiments.workflow.checking import measured_speeds
from experiments.workflow.preflight import missing_inputs, preflight
from experiments.workflow.walk import Progress, Workflow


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
    variant: str
    name: str
    share: float
    tokens: float
    """Read by the variant's longest run."""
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
    price_per_hour: float | None


def plan_ladder(workflow: Workflow, progress: Progress) -> Plan:
    lab, hardware, state = workflow.lab, workflow.ladder.hardware, progress.state
    known, later = progress.trials, _later_trials(workflow, progress)
    stretches = lab.stretches(lab.untrained([*known, *(trial for trial, _ in later)]))
    trunks = [stretch for stretch in stretches if stretch.is_trunk]
    wanted = [step for round_ in progress.rounds for step in round_.wanted]
    wanted += [*(trial.training.result_only() for trial, _ in later), *(trunk.step for trunk in trunks)]
    entries = {entry.key: entry for entry in lab.runner.plan(wanted)}
    flops_left = {stretch.step: stretch.flops for stretch in stretches}
    speeds = measured_speeds(workflow)

    def planned(run: Run, role: str, step: ArtifactStep[RunResult], is_provisional: bool) -> PlannedRun:
        resources, flops = lab.resources(run), flops_left.get(step, run.flops)
        seconds = hardware.seconds(flops, resources, speeds.get(kind_of(resources)))
        return PlannedRun(run, role, entries[lab.runner.key(step)], resources, flops, seconds, is_provisional)

    runs = [planned(trunk.run, "trunk", trunk.step, False) for trunk in trunks]
    runs += [planned(trial.run, trial.run.role, trial.training, False) for trial in known]
    runs += [planned(trial.run, trial.run.role, trial.training, is_provisional) for trial, is_provisional in later]
    by_key = {each.entry.key: each for each in runs}
    to_train = [each for each in by_key.values() if each.entry.state == "build"]
    notes = preflight(workflow, state, [each.run for each in to_train]) if to_train else []
    if to_train and hardware.ray and not find_spec("ray"):
        notes.append("Ray is not installed here. To run the ladder from this machine, `uv sync --extra ray`.")
    scoring = {lab.runner.key(step) for trial in known for step in trial.scoring_steps}
    return Plan(
        list(by_key.values()),
        [entry for key, entry in entries.items() if key in scoring],
        [entry for key, entry in entries.items() if key not in scoring and key not in by_key],
        [source for variant in state.variants for source in _sources(progress, variant, runs)],
        {variant.name: variant.mixture for variant in state.variants if workflow.ladder.variants},
        missing_inputs(workflow),
        [*notes, *(note for expected in progress.expected() for note in expected.notes)],
        sum(each.seconds * _share_of_machine(workflow, each.resources) for each in to_train),
        is_timed=bool(hardware.flops_per_second or speeds),
        price_per_hour=hardware.price_per_hour,
    )


def _later_trials(workflow: Workflow, progress: Progress) -> list[tuple[Trial, bool]]:
    """Those that the remaining studies expect, each with whether it is provisional. Real rounds replace them."""
    begun = {(trial.run.label, trial.run.role) for trial in progress.trials}
    return [
        (workflow.lab.trial(run, variant.scoring), expected.is_provisional)
        for expected in progress.expected()
        for variant, run in expected.runs
        if (run.label, run.role) not in begun
    ]


def _sources(progress: Progress, variant: Variant, runs: list[PlannedRun]) -> list[PlannedSource]:
    longest = max((each.run.tokens for each in runs if each.run.label == variant.name), default=0)
    available, shares = progress.state.available(variant), variant.data.shares.items()
    return [PlannedSource(variant.name, name, share, share * longest, available.get(name)) for name, share in shares]


def _share_of_machine(workflow: Workflow, wants: Resources) -> float:
    """Runs on this machine's cores, or on one GPU, go side by side. Any others are counted one after another."""
    if wants.gpus or wants.tpu_chips:
        return min(1, wants.gpus or 1)
    return min(1, wants.cpus / workflow.ladder.hardware.local_cores)
