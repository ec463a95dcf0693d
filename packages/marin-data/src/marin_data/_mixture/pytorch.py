"""A mixture as batches for a transformers model. PyTorch is imported only when a dataset is made."""

import math
import os
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from marin_data._errors import DataError, whole_number
from marin_data._mixture.data import MixtureData, facts_behind
from marin_data._mixture.rows import Batch
from marin_data._prefetch import map_ahead

_IGNORED = -100
_STATE_VERSION = 1
_CHANGES_SHOWN = 8


class TorchDataset:
    """This rank's slice of each global batch, from `start_step` up to `steps`, as an `IterableDataset`.

    Iterate over it, or give it to `DataLoader(dataset, batch_size=None)`. Each iteration starts at `start_step`.
    `rank` and `world_size` default to those of `torch.distributed`.
    """

    def __init__(
        self,
        data: MixtureData,
        global_batch_size: int,
        steps: int,
        *,
        start_step: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        torch = _torch()
        rank, world_size = _place_in_group(rank, world_size)
        self._data, self._batch_size = data, whole_number("global_batch_size", global_batch_size, 1)
        if self._batch_size % world_size:
            raise DataError(f"A batch of {self._batch_size} rows cannot be split evenly between {world_size} ranks.")
        self._rows = self._batch_size // world_size
        self._offset = rank * self._rows
        self._steps = whole_number("steps", steps)
        self._step = whole_number("start_step", start_step, 0, self._steps)
        self._first_step = self._step
        """Where the latest iteration began, which decides each worker's turn."""
        self._worker_resumes = False
        # These two are in shared memory, since a DataLoader's workers have copies of the dataset, and may persist.
        self._start_step = torch.tensor(self._step).share_memory_()
        self._is_read_by_workers = torch.tensor(False).share_memory_()
        # A limit on epochs fails now, and not late in the run.
        data.rows(self._steps * self._batch_size, self._steps * self._batch_size)

    @property
    def start_step(self) -> int:
        return int(self._start_step)

    def __len__(self) -> int:
        return self._steps - self.start_step

    def __iter__(self) -> Iterator[dict[str, Any]]:
        worker = _worker()
        self._is_read_by_workers.fill_(worker is not None)
        if not self._worker_resumes:
            self._first_step = self._step = self.start_step
        self._worker_resumes = False
        if worker is None:
            return self._batches(range(self._step, self._steps), ahead=2)
        turns = range(self._first_step + worker.id, self._steps, worker.num_workers)
        return self._batches(turns[bisect_left(turns, self._step) :], ahead=0)

    def feed(self, trainer: Any) -> None:
        """Makes a transformers `Trainer` train on these batches as they are, once each."""
        settings = trainer.args
        updates = math.ceil(self._steps / settings.gradient_accumulation_steps)
        if settings.max_steps > updates or (settings.max_steps <= 0 and settings.num_train_epochs > 1):
            raise DataError(f"Trainer would train on the same rows again. Set max_steps to at most {updates}.")
        if settings.train_batch_size != self._rows:
            raise DataError(f"Each rank gets {self._rows} rows at a time. Set per_device_train_batch_size to that.")
        if self.start_step:
            raise DataError("Trainer skips the steps that its checkpoint has taken, so leave start_step at 0.")
        loader = _torch().utils.data.DataLoader(self, batch_size=None, pin_memory=settings.dataloader_pin_memory)
        trainer.get_train_dataloader = lambda: loader

    def set_epoch(self, epoch: int) -> None:
        """Refuses. A loader that accelerate has prepared calls this first, and would then lose or regroup rows."""
        raise DataError(
            "A TorchDataset gives each rank its own whole batches, which accelerate must not share out again. "
            "With Trainer, call dataset.feed(trainer) before training. With accelerate, leave the dataset and its "
            "DataLoader out of accelerator.prepare, and move each batch to accelerator.device. Do not call set_epoch."
        )

    def state_dict(self, step: int | None = None) -> dict[str, Any]:
        """Plain data, the same on every rank. `step` is how many the run has taken: by default, those given out."""
        if step is None and self._is_read_by_workers and not _worker():
            raise DataError("A DataLoader's workers read ahead, so give state_dict the steps that the run has taken.")
        step = self._step if step is None else whole_number("step", step, 0, self._steps)
        state = {"version": _STATE_VERSION, "step": step, "mixture": self._facts(step)}
        # torchdata's StatefulDataLoader saves and loads a state in each worker.
        return state | {"first_step": self._first_step} if _worker() else state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Moves `start_step` to the saved step, if the batches before it are the same. Later stages may differ."""
        if state.get("version") != _STATE_VERSION or not {"step", "mixture"} <= state.keys():
            raise DataError(f"This is not a TorchDataset's state of version {_STATE_VERSION}.")
        step = whole_number("The saved step", state["step"], 0, self._steps)
        saved, now = state["mixture"], self._facts(step)
        changes = [
            f"{name} was {saved.get(name, 'not set')} and is now {now.get(name, 'not set')}"
            for name in {**saved, **now}
            if saved.get(name) != now.get(name)
        ]
        if changes:
            more = [f"and {len(changes) - _CHANGES_SHOWN:,} more"] if len(changes) > _CHANGES_SHOWN else []
            shown = "; ".join(changes[:_CHANGES_SHOWN] + more)
            raise DataError(f"Cannot resume at step {step:,}, because the batches before it would differ: {shown}.")
        self._step = step
        if _worker():
            self._first_step, self._worker_resumes = state.get("first_step", step), True
        else:
            self._start_step.fill_(step)
            self._is_read_by_workers.fill_(False)

    def _batches(self, steps: range, ahead: int) -> Iterator[dict[str, Any]]:
        from_numpy = _torch().from_numpy
        for step, arrays in zip(steps, map_ahead(self._read, steps, ahead), strict=True):
            self._step = step + 1
            yield {name: from_numpy(array) for name, array in arrays.items()}

    def _facts(self, step: int) -> dict[str, str]:
        return {"global_batch_size": str(self._batch_size)} | facts_behind(self._data, step * self._batch_size)

    def _read(self, step: int) -> dict[str, NDArray[Any]]:
        start = step * self._batch_size + self._offset
        return transformers_inputs(self._data.rows(start, start + self._rows))


def transformers_inputs(batch: Batch) -> dict[str, NDArray[Any]]:
    """Rows as `model(**inputs)` takes them, once they are tensors.

    Positions start anew in each document. From that, transformers keeps attention inside it, but only while it is
    given no attention mask and keeps no cache. `use_cache` is an array like the rest, so all can be moved alike.
    """
    if np.any((batch.loss_weight != 0) & (batch.loss_weight != 1)):
        raise DataError("These rows have loss weights other than 0 and 1, which transformers' labels cannot express.")
    places = np.arange(batch.tokens.shape[1], dtype=np.int64)
    starts = np.diff(batch.segment_ids, axis=1, prepend=-2) != 0
    tokens = batch.tokens.astype(np.int64)
    return {
        "input_ids": tokens,
        "labels": np.where((batch.loss_weight == 1) & ~starts, tokens, _IGNORED),
        "position_ids": places - np.maximum.accumulate(starts * places, axis=1),
        "use_cache": np.array(False),
    }


def _torch() -> Any:
    try:
        import torch
    except ImportError as error:
        raise DataError("TorchDataset needs PyTorch, which marin-data does not install: pip install torch") from error
    torch.utils.data.IterableDataset.register(TorchDataset)  # Inheriting would need PyTorch to import marin-data.
    return torch


def _worker() -> Any:
    """The DataLoader's worker that this process is, or None."""
    return _torch().utils.data.get_worker_info()


def _place_in_group(rank: int | None, world_size: int | None) -> tuple[int, int]:
    if (rank is None) != (world_size is None):
        raise DataError("Give both rank and world_size, or neither.")
    if rank is not None:
        world_size = whole_number("world_size", world_size, 1)
        return whole_number("rank", rank, 0, world_size - 1), world_size
    distributed = _torch().distributed
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    if os.environ.get("WORLD_SIZE", "1") != "1":  # Otherwise every rank would train on the whole batch.
        raise DataError("WORLD_SIZE is set. Call init_process_group first, or give rank and world_size.")
    return 0, 1
