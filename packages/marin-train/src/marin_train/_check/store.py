"""A small checkpoint, written by every host and read back."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from marin_train._checkpoint.arrays import copy_to_host
from marin_train._checkpoint.folder import Checkpoint
from marin_train._errors import TrainError
from marin_train._parallel.hosts import on_any_host
from marin_train._storage import Location, reaching


def store_seconds(scratch: Location, mesh: Mesh) -> float:
    """It goes the way of a run's checkpoints: arrays through tensorstore, and the manifest back through fsspec."""
    values = np.random.default_rng(0).random((mesh.size, 2**18 // mesh.size + 1), np.float32)
    sharding = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
    state = {"probe": jax.make_array_from_callback(values.shape, sharding, values.__getitem__)}
    checkpoint, arrays = (
        Checkpoint(0, False, f"{os.fspath(scratch).rstrip('/')}/marin-train-probe"),
        copy_to_host(state),
    )
    leads = jax.process_index() == 0

    together = partial(_together, scratch)

    def read_back() -> None:
        if (manifest := checkpoint.manifest()) is None:
            raise OSError("what tensorstore wrote is not where fsspec looks for it")
        shards = checkpoint.read(manifest, state)["probe"].addressable_shards
        if not all(np.array_equal(shard.data, values[shard.index]) for shard in shards):
            raise OSError("an array came back changed")

    started = time.perf_counter()
    together(lambda: checkpoint.begin(arrays) if leads else None)
    try:
        together(lambda: checkpoint.write(arrays))
        together(lambda: checkpoint.commit(arrays, {}) if leads else None)
        together(read_back)
    except TrainError:
        with suppress(TrainError):
            together(lambda: checkpoint.delete() if leads else None)
        raise
    seconds = time.perf_counter() - started
    together(lambda: checkpoint.delete() if leads else None)  # A run must also delete its older checkpoints.
    return seconds


def _together(scratch: Location, action: Callable[[], None]) -> None:
    """Raises on every host if it fails on one, so that none is left waiting."""
    problem = ""
    try:
        with reaching(scratch):
            action()
    except TrainError as error:
        problem = str(error)
    if on_any_host(bool(problem))[0]:
        raise TrainError(
            problem or f"Another host cannot use {scratch}. Every host must be able to read and write there."
        )
