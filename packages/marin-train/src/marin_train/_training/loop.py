"""The training loop."""

import dataclasses
import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TextColumn

from marin_train._checkpoint.checkpointer import Checkpointer, Run
from marin_train._errors import Diverged, TrainError
from marin_train._model.transformer import Transformer
from marin_train._optim.optimizers import AdamH, AdamW, rule_of
from marin_train._parallel.hardware import all_devices, peak_flops
from marin_train._storage import Location
from marin_train._training.config import TrainConfig
from marin_train._training.data import TrainingData, load_batches
from marin_train._training.evaluation import Evaluation, check_sources, evaluate_sharded
from marin_train._training.metrics import Metrics, MetricsLog, evaluation_metrics
from marin_train._training.plan import Plan, make_plan
from marin_train._training.step import abstract_state, compiled_step, initial_state, step_settings

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainResult:
    model: Transformer
    evaluation: Evaluation | None
    """Of the final model; None if the data has no validation source."""
    execution: dict[str, str | int]
    """How it ran: the platform, the compute dtype, the mesh, the microbatch size and the rematerialisation."""


def train(
    config: TrainConfig,
    data: TrainingData,
    output_path: Location,
    initial_model: Transformer | None = None,
    callback: Callable[[Metrics], object] | None = None,
    progress: bool = True,
    continue_from: Location | None = None,
) -> TrainResult:
    """Train to `config.steps`, resuming from the newest good checkpoint under `output_path` if there is one.

    Args:
        initial_model: Weights to start from, with a fresh optimizer and the data's first row.
        callback: Called on the first host with each record of `output_path/metrics.jsonl`.
        progress: Whether to draw a bar on standard error.
        continue_from: Another run or checkpoint to go on from, optimizer and step included.

    Raises:
        Diverged: The loss or the gradient stopped being finite.
        Preempted: SIGTERM arrived, and a checkpoint was saved.
    """
    _check(config, data, initial_model, continue_from)
    plan, rule = make_plan(config, data.seq_len, all_devices()), rule_of(config.optimizer)
    logger.info("Training with %s", plan.summary())
    run = Run(config.model, config.batch_size, config.steps, data.identity, _recorded_settings(config))

    with Checkpointer(output_path, config.checkpoints, run) as checkpoints:
        restored = checkpoints.restore(abstract_state(plan, rule), continue_from)
        step, state = restored or (0, initial_state(plan, rule, config.seed, initial_model))
        every = config.eval_every or config.steps

        def load(start: int) -> tuple[int, Any]:
            stop = min(start + plan.steps_per_call, checkpoints.next_stop(start), (start // every + 1) * every)
            return stop, load_batches(data, start * config.batch_size, stop * config.batch_size, plan)

        with MetricsLog(output_path, step, callback) as log, _progress_bar(progress) as bar:
            task = bar.add_task("Training", total=config.steps, completed=step, loss="")
            log.write([_totals(plan, step) | {f"run/{name}": value for name, value in plan.summary().items()}])
            evaluation, loaded = None, None
            while True:
                if data.validation and step and (step % every == 0 or step == config.steps):
                    evaluation = evaluate_sharded(state["model"], data.validation, plan)
                    log.write([_totals(plan, step) | evaluation_metrics(evaluation)])
                    if not math.isfinite(evaluation.loss):
                        raise Diverged(f"Training diverged: the validation loss is {evaluation.loss} at step {step}.")
                if step == config.steps:
                    return TrainResult(state["model"], evaluation, plan.summary())

                started = time.perf_counter()
                stop, batches = loaded or load(step)
                settings = step_settings(config, plan, step)
                state, report = compiled_step(plan, rule)(state, batches, settings, np.int32(stop - step))
                loaded = load(stop) if stop < config.steps else None  # While the devices work.
                report = np.asarray(report)[: stop - step]

                log.write(_step_metrics(config, plan, step, report, settings, time.perf_counter() - started))
                _stop_if_diverged(step, report)
                step = stop
                bar.update(task, completed=step, loss=f"loss {report[:, 0].mean():.3f}")
                checkpoints.after_step(step, state, before_save=log.flush)


def _check(config: TrainConfig, data: TrainingData, model: Transformer | None, continue_from: Location | None) -> None:
    if data.vocab_size > config.model.vocab_size:
        raise TrainError(
            f"The data has a vocabulary of {data.vocab_size}, but the model has only {config.model.vocab_size}. "
            "Raise ModelConfig.vocab_size, or use grow_vocabulary on a trained model."
        )
    check_sources(data.validation)
    if model is not None and continue_from is not None:
        raise TrainError("Give initial_model to start a new run, or continue_from to go on with one, but not both.")
    if model is not None and model.config != config.model:
        changes = [
            f"{name} is {value!r}, not {getattr(config.model, name)!r}"
            for name, value in vars(model.config).items()
            if value != getattr(config.model, name)
        ]
        raise TrainError(f"initial_model does not match: its {', '.join(changes)}. Use model=initial_model.config.")


def _recorded_settings(config: TrainConfig) -> dict[str, Any]:
    """What must not change when a run resumes. An Optax transformation is code, and cannot be compared."""
    optimizer = config.optimizer
    recorded = {"kind": type(optimizer).__name__}
    if isinstance(optimizer, AdamH | AdamW):
        recorded |= dataclasses.asdict(optimizer) | {"schedule_kind": type(optimizer.schedule).__name__}
    return {"optimizer": recorded, "seed": config.seed, "z_loss": config.z_loss}


def _totals(plan: Plan, step: int) -> Metrics:
    tokens = step * plan.batch_size * plan.seq_len
    return {
        "step": step,
        "parameter_count": plan.model.parameter_count,
        "throughput/total_tokens": tokens,
        "throughput/total_gflops": tokens * plan.model.flops_per_token(plan.seq_len) / 1e9,
    }


def _step_metrics(
    config: TrainConfig, plan: Plan, first: int, report: Any, settings: dict[str, Any], seconds: float
) -> list[Metrics]:
    """A record's "step" counts the updates made, and its loss is the one from which the last of them was made."""
    speed = {"throughput/tokens_per_second": len(report) * plan.batch_size * plan.seq_len / seconds}
    flops = speed["throughput/tokens_per_second"] * plan.model.flops_per_token(plan.seq_len)
    speed["throughput/gflops_per_second"] = flops / 1e9
    if peak := config.peak_flops or peak_flops(plan.mesh.devices.flat[0]):
        speed["throughput/mfu"] = 100 * flops / (peak * plan.mesh.size)
    rates = {f"optim/{name}": settings[name].tolist() for name in ("learning_rate", "adam_lr") if name in settings}

    records = []
    for index, (loss, norm) in enumerate(report.tolist()):
        step, diverged = first + index + 1, not math.isfinite(loss + norm)
        if step % config.log_every == 0 or step == config.steps or diverged:
            now = {name: values[index] for name, values in rates.items()}
            records.append(_totals(plan, step) | {"train/loss": loss, "grad/norm/total": norm} | now | speed)
        if diverged:
            break
    return records


def _stop_if_diverged(first: int, report: Any) -> None:
    for index in np.flatnonzero(~np.isfinite(report).all(axis=1))[:1]:
        loss, norm = report[index]
        raise Diverged(
            f"Training diverged at step {first + index + 1}: the loss is {loss:.4g} and the gradient's norm is "
            f"{norm:.4g}. Earlier checkpoints are kept. Try a lower learning rate or a longer warm-up."
        )


def _progress_bar(wanted: bool) -> Progress:
    columns = *Progress.get_default_columns(), MofNCompleteColumn(), TextColumn("{task.fields[loss]}")
    shown = wanted and jax.process_index() == 0
    # Results belong on standard output, so what a callback prints must stay there.
    return Progress(*columns, console=Console(stderr=True, quiet=not shown), disable=not shown, redirect_stdout=False)
