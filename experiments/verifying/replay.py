"""Training a few steps of a run again, and comparing them with those in the lock."""

import math
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal

from marin_steps import Resources, step

from experiments.files import exists
from experiments.runs import Hardware, Lab, Round, Trial
from experiments.runs.devices import claim_devices
from experiments.runs.reading import Reading
from experiments.runs.run_log import read_log
from experiments.runs.training import Training
from experiments.verifying.facts import Facts

Agreement = Literal["agree bit for bit", "agree up to rounding", "do not agree"]

_FEWEST_STEPS, _MOST_STEPS, _MOST_SHARE = 3, 8, 0.05
_ROUNDING = {"float32": 1e-3, "bfloat16": 1e-2}
_COMPARED = "train/loss", "grad/norm/total"


def replay_facts(lab: Lab, trial: Trial) -> list[Facts]:
    """The loss and the gradient's norm a few steps after the start, and after each checkpoint that the run keeps."""
    run, log = trial.run, read_log(lab.runner.path(trial.training))
    length = max(_FEWEST_STEPS, min(_MOST_STEPS, int(_MOST_SHARE * run.steps)))
    kept = run.watch.keep_every(run.steps) if run.watch else None
    facts = []
    for start in range(0, run.steps, kept or run.steps):
        ends = (r for r in log if r["step"] >= min(start + length, run.steps) and all(map(r.get, _COMPARED)))
        setups = [record for record in log if "run/compute_dtype" in record and record["step"] <= start]
        if (end := next(ends, None)) and setups:
            mesh = [setups[-1][f"run/mesh/{axis}"] for axis in ("data", "fsdp", "tensor")]
            setup = {"dtype": setups[-1]["run/compute_dtype"], "mesh": mesh}
            facts.append({"from": start, "to": end["step"], **{key: end[key] for key in _COMPARED}, **setup})
    return facts


def replay(lab: Lab, runs: Sequence[tuple[Trial, Facts]]) -> list[tuple[str, Facts, Agreement]]:
    """Each run's name, a stretch of its steps, and how well they agree. They run on this machine's workers."""
    hardware = Hardware(gpus=lab.hardware.gpus)
    steps = []
    for trial, entry in runs:
        training = trial.training.build_config(Reading(lab))
        for stretch, checkpoint in _starts(lab, trial, entry["replay"]):
            # The bits depend on the threads too, so a worker gets the cores that the run had.
            cores = max(math.prod(stretch["mesh"]), lab.resources(trial.run).cpus)
            resources = Resources(cpus=min(cores, hardware.local_cores), gpus=hardware.gpus)
            options: dict[str, Any] = {"resources": resources, "affinity": trial.training.affinity, "quiet": True}
            again = step(_train_again, name="replay", **options)(training, stretch, checkpoint)
            steps.append((entry["name"], stretch, again))
    with tempfile.TemporaryDirectory() as scratch:
        local = Lab(scratch, hardware)
        with local.working():
            local.build(Round("Replay", steps=[again for *_, again in steps]))
        return [(name, stretch, _agreement(stretch, local.result(again))) for name, stretch, again in steps]


def _starts(lab: Lab, trial: Trial, stretches: list[Facts]) -> list[tuple[Facts, str | None]]:
    """The run's start, and the last kept checkpoint that the store has."""
    folders = [lab.runner.path(each.step) for each in lab.stretches([trial])]
    checkpoints = [
        (stretch, checkpoint)
        for stretch in stretches
        for folder in folders
        if exists(checkpoint := f"{folder}/checkpoints/step-{stretch['from']:08d}")
    ]
    return [*((stretch, None) for stretch in stretches if stretch["from"] == 0), *checkpoints[-1:]]


def _train_again(training: Training, locked: Facts, checkpoint: str | None) -> dict[str, float]:
    claim_devices(devices := math.prod(locked["mesh"]))
    import jax
    from marin_train import Diverged, MeshConfig, train

    base, config = training.load_start()
    mesh = MeshConfig(*locked["mesh"]) if devices <= jax.device_count() else MeshConfig()
    config = replace(config, mesh=mesh, compute_dtype=locked["dtype"], log_every=1)
    data, records = training.open_data(), list[Facts]()
    # The locked run may have diverged at this very step.
    with tempfile.TemporaryDirectory() as folder, suppress(Diverged):
        train(config, data, folder, base, records.append, False, checkpoint, until=locked["to"], accept_edits=True)
    return {key: each[key] for each in records for key in _COMPARED if each["step"] == locked["to"] and key in each}


def _agreement(locked: Facts, found: dict[str, float]) -> Agreement:
    if all(found.get(key) == locked[key] for key in _COMPARED):
        return "agree bit for bit"
    is_close = math.isclose(found.get("train/loss", math.inf), locked["train/loss"], rel_tol=_ROUNDING[locked["dtype"]])
    return "agree up to rounding" if is_close else "do not agree"
