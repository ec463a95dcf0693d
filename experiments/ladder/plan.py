"""What running a ladder would do. Planning trains nothing and writes nothing."""

import os
from dataclasses import dataclass

from marin_data import TokenizedCache
from marin_steps import Entry, StepRunner

from experiments.ladder.hardware import local_cores, seconds_for
from experiments.ladder.rounds import Rounds
from experiments.ladder.stages import Run, Stages


@dataclass(frozen=True)
class PlannedRun:
    run: Run
    entry: Entry
    seconds: float
    is_target: bool
    is_provisional: bool
    """A target's model is only known once the sweep is fitted. Until then it is the one that the recipe expects."""


@dataclass(frozen=True)
class PlannedSource:
    mixture: str
    name: str
    share: float
    tokens: float
    """Drawn by the mixture's longest run."""
    available_tokens: int | None
    """Known once the source is tokenized."""


@dataclass(frozen=True)
class Plan:
    runs: list[PlannedRun]
    other_steps: list[Entry]
    sources: list[PlannedSource]
    missing: list[str]
    """The files and folders that the ladder names, and that are not on this machine. URLs are not looked up."""
    seconds: float
    """For the runs that are still to train."""


def plan_ladder(stages: Stages, runner: StepRunner) -> Plan:
    ladder, rounds = stages.ladder, Rounds(stages, runner)
    entries: dict[str, Entry] = {}
    for _, steps in rounds:
        entries |= {entry.fingerprint: entry for entry in runner.plan(steps)}
        if any(entries[step.fingerprint()].state == "build" for step in steps):
            break
    targets = rounds.targets or stages.expected_targets()
    entries |= {entry.fingerprint: entry for entry in runner.plan([run.step for run in targets])}

    def planned(run: Run, is_target: bool) -> PlannedRun:
        seconds = seconds_for(run.candidate.flops, run.step.resources, ladder.hardware)
        return PlannedRun(run, entries[run.step.fingerprint()], seconds, is_target, is_target and not rounds.targets)

    runs = [planned(run, False) for run in rounds.sweep] + [planned(run, True) for run in targets]
    trained = {each.entry.fingerprint for each in runs}
    others = [entry for entry in entries.values() if entry.fingerprint not in trained]
    sources = _sources(stages, runs, entries, runner.prefix)
    missing = [path for path in ladder.inputs if "://" not in path and not os.path.exists(path)]
    return Plan(runs, others, sources, missing, _seconds_left(stages, runs))


def _sources(stages: Stages, runs: list[PlannedRun], entries: dict[str, Entry], prefix: str) -> list[PlannedSource]:
    sizes = {
        name: TokenizedCache(step.path(prefix)).num_tokens("train")
        for name, step in stages.corpus.caches.items()
        if (entry := entries.get(step.fingerprint())) and entry.state != "build"
    }
    sources = []
    for mixture, weights in stages.ladder.weights.items():
        longest = max((each.run.candidate.tokens for each in runs if each.run.mixture == mixture), default=0)
        shares = {name: weight / sum(weights.values()) for name, weight in weights.items() if weight}
        sources += [
            PlannedSource(mixture, name, share, share * longest, sizes.get(name)) for name, share in shares.items()
        ]
    return sources


def _seconds_left(stages: Stages, runs: list[PlannedRun]) -> float:
    """Runs on this machine's cores go side by side. Any others are counted one after another."""
    cores = local_cores(stages.ladder.hardware)

    def share_of_machine(run: Run) -> float:
        wants = run.step.resources
        return 1 if wants.gpus or wants.tpu_chips else min(1, wants.cpus / cores)

    return sum(each.seconds * share_of_machine(each.run) for each in runs if each.entry.state == "build")
