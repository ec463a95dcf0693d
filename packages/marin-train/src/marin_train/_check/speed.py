"""The speed of the real training step, on made-up rows."""

import dataclasses
import time
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from marin_train._errors import Diverged
from marin_train._optim.protocol import rule_of
from marin_train._parallel.hosts import on_any_host
from marin_train._training.config import TrainConfig
from marin_train._training.data import load_batches
from marin_train._training.plan import Plan
from marin_train._training.step import compiled_step, initial_state, step_settings

_STEP_FLOPS = {"cpu": 2e11, "gpu": 3e14, "tpu": 3e14}  # For one device: a few seconds.
_SLOWEST_CPU_STEP = 1e12
_SECONDS, _MOST_CALLS = 3.0, 7


def shortened(plan: Plan) -> Plan | None:
    """The plan with fewer microbatches in a step, if that is needed to time it. None if even one is too slow."""
    rows = plan.microbatch_rows * plan.mesh.size // plan.compute.tensor
    flops = plan.model.flops_per_token(plan.seq_len) * plan.seq_len * rows / plan.mesh.size
    if plan.compute.platform == "cpu" and flops > _SLOWEST_CPU_STEP:
        return None
    affordable = max(1, int(_STEP_FLOPS[plan.compute.platform] / flops))
    batch_size = min(plan.batch_size, rows * affordable)
    steps = max(1, min(plan.steps_per_call, affordable * rows // batch_size))
    return dataclasses.replace(plan, batch_size=batch_size, steps_per_call=steps)


def tokens_per_second(config: TrainConfig, plan: Plan) -> float:
    """The median over the longest calls that there is time for, after the one that compiles."""
    rule, settings = rule_of(config.optimizer, config.model), step_settings(config, plan, 0)
    state = initial_state(plan, rule, config.seed, None, settings)
    rows = _RandomRows(plan.seq_len, plan.model.vocab_size)
    batches = load_batches(rows, 0, plan.steps_per_call * plan.batch_size, plan)

    def call(steps: int) -> tuple[float, float]:
        nonlocal state
        state, report = compiled_step(plan, rule)(state, batches, settings, np.int32(steps))
        return float(np.asarray(report["train/loss"])[0]), float(np.asarray(report["grad/norm/total"])[0])

    loss, gradient = call(1)
    if not np.isfinite(loss + gradient):
        raise Diverged(f"the loss is {loss} and the gradient's norm is {gradient} at step 1")
    calls: list[tuple[int, float]] = []
    while len(calls) < _MOST_CALLS and not on_any_host(sum(seconds for _, seconds in calls) > _SECONDS)[0]:
        steps, started = min(plan.steps_per_call, 3 ** len(calls)), time.perf_counter()
        call(steps)
        calls.append((steps, time.perf_counter() - started))
    longest = [seconds for count, seconds in calls if count == steps]
    return steps * plan.batch_size * plan.seq_len / float(np.median(longest))


class _Rows(NamedTuple):
    tokens: Any
    loss_weight: Any
    segment_ids: Any


@dataclass(frozen=True)
class _RandomRows:
    seq_len: int
    vocab_size: int

    def rows(self, start: int, stop: int) -> _Rows:
        tokens = np.random.default_rng(start).integers(self.vocab_size, size=(stop - start, self.seq_len))
        return _Rows(tokens, np.ones(tokens.shape), np.zeros_like(tokens))
