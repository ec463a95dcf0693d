"""Training a few steps of a run again, and comparing them with those in the lock."""

import math
import tempfile
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal

from experiments.errors import trainer_errors
from experiments.files import exists
from experiments.runs import Lab, Trial
from experiments.runs.devices import MOST_CPU_DEVICES
from experiments.runs.reading import Reading
from experiments.runs.run_log import read_log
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


def claim_cpu_devices() -> None:
    """As many as any run has had, so that each can be replayed on its own mesh. Call it before JAX starts."""
    import jax

    with suppress(RuntimeError):
        jax.config.update("jax_num_cpu_devices", MOST_CPU_DEVICES)


def replay(lab: Lab, trial: Trial, stretches: list[Facts]) -> list[tuple[Facts, Agreement]]:
    """From the start, and from the last kept checkpoint that the store has."""
    folders = [lab.runner.path(stretch.step) for stretch in lab.stretches([trial])]
    checkpoints = [
        (stretch, checkpoint)
        for stretch in stretches
        for folder in folders
        if exists(checkpoint := f"{folder}/checkpoints/step-{stretch['from']:08d}")
    ]
    starts = [(stretch, None) for stretch in stretches if stretch["from"] == 0]
    return [(stretch, _agreement(lab, trial, stretch, where)) for stretch, where in (*starts, *checkpoints[-1:])]


def _agreement(lab: Lab, trial: Trial, locked: Facts, checkpoint: str | None) -> Agreement:
    import jax
    from marin_train import Diverged, MeshConfig, train

    training = trial.training.build_config(Reading(lab))
    records: list[dict[str, Any]] = []
    with tempfile.TemporaryDirectory() as folder, trainer_errors():
        base, config = training.load_start()
        mesh = MeshConfig(*locked["mesh"]) if math.prod(locked["mesh"]) <= jax.device_count() else MeshConfig()
        config = replace(config, mesh=mesh, compute_dtype=locked["dtype"], log_every=1)
        options: dict[str, Any] = {
            "progress": False,
            "continue_from": checkpoint,
            "until": locked["to"],
            "accept_edits": True,
        }
        with suppress(Diverged):  # The locked run may have diverged at this very step.
            train(config, training.open_data(), folder, base, records.append, **options)
    end = next((record for record in records if record["step"] == locked["to"] and "train/loss" in record), {})
    if all(end.get(key) == locked[key] for key in _COMPARED):
        return "agree bit for bit"
    is_close = math.isclose(end.get("train/loss", math.inf), locked["train/loss"], rel_tol=_ROUNDING[locked["dtype"]])
    return "agree up to rounding" if is_close else "do not agree"
