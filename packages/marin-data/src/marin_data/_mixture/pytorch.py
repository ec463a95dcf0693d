"""A mixture as batches for a transformers model. PyTorch is imported only to iterate over them."""

import sys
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


class TorchDataset:
    """This rank's slice of each global batch, from `start_step` up to `steps`.

    Iterate over it for tensors that a thread reads ahead, or give it to `DataLoader(dataset, batch_size=None)`.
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
        if (rank is None) != (world_size is None):
            raise DataError("Give both rank and world_size, or neither.")
        rank, world_size = _place_in_group() if rank is None else (rank, world_size)
        world_size = whole_number("world_size", world_size, 1)
        self._data, self._batch_size = data, whole_number("global_batch_size", global_batch_size, 1)
        if self._batch_size % world_size:
            raise DataError(f"A batch of {self._batch_size} rows cannot be split evenly between {world_size} ranks.")
        self._rows = self._batch_size // world_size
        self._offset = whole_number("rank", rank, 0, world_size - 1) * self._rows
        self._steps = whole_number("steps", steps)
        self.step: int = whole_number("start_step", start_step, 0, self._steps)
        """The step of the first item. Iterating over the dataset itself moves it on."""
        self._is_counted = True
        self._is_iterated = False
        if self._steps:  # A limit on epochs fails now, and not late in the run.
            data.rows(self._steps * self._batch_size, self._steps * self._batch_size)

    def __len__(self) -> int:
        self._is_counted = self._is_iterated  # A DataLoader asks this, and then reads ahead where nothing counts.
        return self._steps - self.step

    def __getitem__(self, index: int) -> dict[str, NDArray[np.int64]]:
        if not 0 <= index < len(self):
            raise IndexError(f"There are {len(self):,} batches left, so none has the index {index:,}.")
        return self._read(self.step + index)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        import torch

        self._is_counted = self._is_iterated = True
        for arrays in map_ahead(self._read, range(self.step, self._steps), ahead=2):
            self.step += 1
            yield {name: torch.from_numpy(array) for name, array in arrays.items()}

    def state_dict(self, step: int | None = None) -> dict[str, Any]:
        """Plain data, the same on every rank. Under a DataLoader, give `step`: how many the run has taken in all."""
        if step is None and not self._is_counted:
            raise DataError("A DataLoader reads ahead, so give state_dict the number of steps that the run has taken.")
        step = self.step if step is None else whole_number("step", step, 0, self._steps)
        return {"version": _STATE_VERSION, "step": step, "mixture": self._facts(step)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes on from the saved step, if the batches before it are still the same. Later stages may differ."""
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
            shown = "; ".join(changes[:8]) + (f"; and {len(changes) - 8:,} more" if len(changes) > 8 else "")
            raise DataError(f"Cannot resume at step {step:,}, because the batches before it would differ: {shown}.")
        self.step = step

    def _facts(self, step: int) -> dict[str, str]:
        return {"global_batch_size": str(self._batch_size)} | facts_behind(self._data, step * self._batch_size)

    def _read(self, step: int) -> dict[str, NDArray[np.int64]]:
        start = step * self._batch_size + self._offset
        return transformers_inputs(self._data.rows(start, start + self._rows))


def transformers_inputs(batch: Batch) -> dict[str, NDArray[np.int64]]:
    """Rows as `model(**inputs, use_cache=False)` takes them.

    Positions start anew in each document. From that, transformers keeps attention inside it, but only while it is
    given no attention mask and keeps no cache.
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
    }


def _place_in_group() -> tuple[int, int]:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return 0, 1
