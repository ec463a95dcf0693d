"""When a run saves, which checkpoints it keeps, and which one it may resume from."""

import dataclasses
import itertools
import json
import logging
import os
import signal
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

import jax

from marin_train._checkpoint.format import (
    Checkpoint,
    Damaged,
    HostArray,
    Tree,
    copy_to_host,
    find_checkpoints,
    is_checkpoint,
    reason_of,
)
from marin_train._errors import Diverged, Preempted, TrainError, require_counts, require_range
from marin_train._model.config import ModelConfig
from marin_train._model.rope import Llama3Scaling, Rope
from marin_train._model.transformer import Transformer, build_model
from marin_train._parallel.hosts import on_any_host, wait_for_all_hosts
from marin_train._storage import Location, kvstore

logger = logging.getLogger(__name__)

_save_numbers = itertools.count()  # Each barrier needs a name that no earlier run in this process has used.


@dataclass(frozen=True)
class CheckpointConfig:
    """When to save, and what to keep. A run also saves at its last step and on SIGTERM.

    Attributes:
        every_steps: Save at each multiple of this step.
        every_seconds: Save when this long has passed since the last save.
        keep: How many of the newest checkpoints stay.
        keep_every_steps: Save at each multiple of this step, and never delete those checkpoints.
    """

    every_steps: int | None = None
    every_seconds: float | None = 600.0
    keep: int = 2
    keep_every_steps: int | None = None

    def __post_init__(self) -> None:
        intervals = (name for name in ("every_steps", "keep_every_steps") if getattr(self, name) is not None)
        require_counts(self, "keep", *intervals)
        if self.every_seconds is not None:
            require_range(self, "every_seconds")


@dataclass(frozen=True)
class Run:
    """What a checkpoint records of the run that wrote it, and is checked against."""

    model: ModelConfig
    batch_size: int
    steps: int
    rows_identity: Callable[[int], str]
    settings: Mapping[str, Any] = field(default_factory=dict)

    def describe(self, step: int) -> dict[str, Any]:
        rows = step * self.batch_size
        description = {
            "steps": self.steps,
            "rows": rows,
            "rows_identity": self.rows_identity(rows),
            "model": dataclasses.asdict(self.model),
            "settings": dict(self.settings),
        }
        as_stored: dict[str, Any] = json.loads(json.dumps(description, default=lambda number: number.item()))
        return as_stored


class Checkpointer:
    """Saves one run in the background. Every host makes the same calls, inside a `with` block."""

    def __init__(self, output_path: Location, config: CheckpointConfig, run: Run) -> None:
        self._output_path = os.fspath(output_path)
        kvstore(self._output_path)  # Refuses an unsupported store now, and not at the first save.
        if is_checkpoint(self._output_path):
            raise TrainError(
                f"{self._output_path} is one checkpoint, not a run's folder. To resume, give the folder that holds "
                "checkpoints/. To branch from it, pass it as continue_from and train into another folder."
            )
        self._config = config
        self._run = run
        self._intervals = [steps for steps in (config.every_steps, config.keep_every_steps) if steps]
        self._damaged: set[Checkpoint] = set()
        self._writing: Future[None] | None = None
        self._terminated = False
        self._last_save = time.monotonic()

    def __enter__(self) -> Self:
        self._cleanup = ExitStack()
        if threading.current_thread() is threading.main_thread():
            previous = signal.signal(signal.SIGTERM, self._note_termination)
            self._cleanup.callback(signal.signal, signal.SIGTERM, previous or signal.SIG_DFL)
        self._writer = self._cleanup.enter_context(ThreadPoolExecutor(1, thread_name_prefix="checkpoint"))
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        with self._cleanup:
            self._wait()
        if self._terminated and error_type is None:
            raise Preempted(f"Stopped by SIGTERM. Run again to resume from {self._output_path}.")

    def restore(self, template: Tree, continue_from: Location | None = None) -> tuple[int, Tree] | None:
        """The step and state of this run's newest good checkpoint, else of `continue_from`; None to start afresh."""

        def read(checkpoint: Checkpoint, manifest: dict[str, Any], own: bool = True) -> tuple[int, Tree]:
            self._check_belongs(checkpoint, manifest, own)
            return manifest["step"], checkpoint.read(manifest, template)

        restored, self._damaged = _read_newest(self._output_path, read)
        if restored is None and continue_from is not None:
            restored, _ = _read_newest(os.fspath(continue_from), partial(read, own=False))
            if restored is None:
                raise TrainError(f"There is no checkpoint to continue from at {os.fspath(continue_from)}.")
            if restored[0] == self._run.steps:
                self._save(*restored)  # No step is left to take, so nothing else would.
        return restored

    def next_stop(self, step: int) -> int:
        """The furthest step that training may reach from `step` before it calls `after_step`."""
        return min([self._run.steps, *((step // interval + 1) * interval for interval in self._intervals)])

    def after_step(self, step: int, state: Any, before_save: Callable[[], object] = lambda: None) -> None:
        """Saves `state` if that is due. The caller may donate its buffers as soon as this returns.

        `before_save` stores whatever a run that resumes from here expects to find, such as the log so far.
        """
        if self._writing is not None and self._writing.done():
            self._wait()
        seconds = self._config.every_seconds
        # Clocks and signals differ between hosts, and a checkpoint needs all hosts at one step.
        terminated, time_is_up = on_any_host(
            self._terminated, seconds is not None and time.monotonic() - self._last_save >= seconds
        )
        if terminated or time_is_up or step == self.next_stop(step - 1):
            before_save()
            self._save(step, state)
        if terminated:
            self._wait()
            raise Preempted(
                f"Stopped by SIGTERM after saving step {step}. Run again to resume from {self._output_path}."
            )

    def _note_termination(self, *_: object) -> None:
        self._terminated = True

    def _check_belongs(self, checkpoint: Checkpoint, manifest: Mapping[str, Any], own: bool) -> None:
        step = manifest["step"]
        if step > self._run.steps:
            raise TrainError(f"{checkpoint.url} is at step {step}, beyond this run's {self._run.steps} steps.")
        ours = self._run.describe(step)
        remedy = "Train into another folder." if own else "Pass its model as initial_model to start a new run from it."
        if changes := _changes(manifest["model"], ours["model"]):
            raise TrainError(f"{checkpoint.url} holds another model ({changes}). Train into another folder.")
        if (manifest["rows"], manifest["rows_identity"]) != (ours["rows"], ours["rows_identity"]):
            raise TrainError(
                f"{checkpoint.url} was trained on other rows: its {manifest['rows']} rows are not the {ours['rows']} "
                f"that this run reads in {step} steps. The data or the batch size differs. {remedy}"
            )
        if own and (changes := _changes(manifest["settings"], ours["settings"])):
            raise TrainError(
                f"{checkpoint.url} was trained with other settings ({changes}). "
                "Train into another folder, with continue_from if the new run should start from this checkpoint."
            )
        if own and manifest["steps"] != self._run.steps:
            logger.warning(
                "%s belongs to a run of %d steps. From here on, the schedule is that of a run of %d steps.",
                checkpoint.url,
                manifest["steps"],
                self._run.steps,
            )

    def _save(self, step: int, state: Any) -> None:
        self._wait()  # At most one copy of the state is held in host memory.
        arrays = copy_to_host(state)
        not_finite = on_any_host(*(not array.is_finite() for array in arrays.values()))
        if name := next(itertools.compress(arrays, not_finite), None):
            raise Diverged(f'Training diverged: "{name}" is not finite after step {step}. That state was not saved.')
        checkpoint = Checkpoint.under(self._output_path, step, is_final=step == self._run.steps)
        self._writing = self._writer.submit(self._write, checkpoint, arrays, self._run.describe(step))
        self._last_save = time.monotonic()

    def _write(self, checkpoint: Checkpoint, arrays: Mapping[str, HostArray], metadata: Mapping[str, Any]) -> None:
        number, leads = next(_save_numbers), jax.process_index() == 0
        try:
            if leads:
                checkpoint.begin(arrays)
            wait_for_all_hosts(f"{number}/begun")
            checkpoint.write(arrays)
            wait_for_all_hosts(f"{number}/written")
            if leads:
                checkpoint.commit(arrays, metadata)
                self._delete_superseded(checkpoint)
            wait_for_all_hosts(f"{number}/committed")
        except (OSError, ValueError) as error:
            raise TrainError(f"Could not save {checkpoint.url}: {reason_of(error)}") from error
        logger.info("Saved %s", checkpoint.url)

    def _delete_superseded(self, newest: Checkpoint) -> None:
        self._damaged.discard(newest)
        room = self._config.keep - 1
        milestone = self._config.keep_every_steps
        for checkpoint in find_checkpoints(self._output_path):
            if checkpoint == newest or checkpoint.step > newest.step:
                continue
            # A broken checkpoint must not take the place of a good one.
            if checkpoint in self._damaged or not _is_complete(checkpoint):
                checkpoint.delete()
            elif room > 0:
                room -= 1
            elif not (checkpoint.is_final or (milestone and checkpoint.step % milestone == 0)):
                checkpoint.delete()

    def _wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing is not None:
            writing.result()


def load_model(path: Location) -> Transformer:
    """The model in a run's newest good checkpoint, or in the one checkpoint that `path` names, on one device."""

    def read(checkpoint: Checkpoint, manifest: dict[str, Any]) -> Transformer:
        fields = manifest["model"]
        scaling = fields["rope"]["scaling"]
        rope = Rope(fields["rope"]["theta"], scaling and Llama3Scaling(**scaling))
        if unknown := fields.keys() - {known.name for known in dataclasses.fields(ModelConfig)}:
            raise TrainError(f"{checkpoint.url} uses {', '.join(sorted(unknown))}, which needs a newer marin-train.")
        template = build_model(
            ModelConfig(**{**fields, "rope": rope}), lambda _, shape: jax.ShapeDtypeStruct(shape, "float32")
        )
        return checkpoint.read(manifest, {"model": template})["model"]

    model, _ = _read_newest(os.fspath(path), read, together=False)
    if model is None:
        raise TrainError(f"There is no checkpoint at {os.fspath(path)}. Give the folder that train() wrote to.")
    return model


def _read_newest(
    location: str, read: Callable[[Checkpoint, dict[str, Any]], Tree], together: bool = True
) -> tuple[Tree | None, set[Checkpoint]]:
    """What `read` makes of the newest checkpoint that is whole, and the damaged ones that were passed over.

    With `together`, every host makes this call, and damage that one host finds counts for all.
    """
    damage: dict[Checkpoint, str] = {}
    for checkpoint in find_checkpoints(location):
        result, problem = None, ""
        try:
            if (manifest := checkpoint.manifest()) is not None:
                result = read(checkpoint, manifest)
        except Damaged as error:
            problem = str(error)
        if together and on_any_host(bool(problem))[0]:
            problem = problem or f"{checkpoint.url} is damaged in another host's shards"
        if problem:
            damage[checkpoint] = problem
        elif result is not None:
            for problem in damage.values():
                logger.warning("%s. Using the older %s instead.", problem, checkpoint.url)
            return result, set(damage)
    if damage:
        raise TrainError(
            f"No checkpoint at {location} can be read:\n  " + "\n  ".join(damage.values()) + "\n"
            "Restore one from a backup, or delete them to start again from step 0."
        )
    return None, set()


def _is_complete(checkpoint: Checkpoint) -> bool:
    try:
        return checkpoint.manifest() is not None
    except Damaged:
        return False


def _changes(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> str:
    """The stored fields whose values differ. A field that a later release adds is not a change."""
    changes = []
    for key, old in stored.items():
        new = wanted.get(key)
        if isinstance(old, dict) and isinstance(new, dict):
            changes += [f"{key}: {inner}"] if (inner := _changes(old, new)) else []
        elif old != new:
            changes.append(f"{key}: {old!r} -> {new!r}")
    return ", ".join(changes)
