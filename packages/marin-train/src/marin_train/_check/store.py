"""A small checkpoint, written by every host and read back."""

import os
import time
from collections.abc import Callable
from contextlib import suppress

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from marin_train._checkpoint.format import Checkpoint, copy_to_host, reason_of
from marin_train._errors import TrainError
from marin_train._parallel.hosts import on_any_host
from marin_train._storage import Location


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

    def read_back() -> None:
        if (manifest := checkpoint.manifest()) is None:
            raise TrainError("what tensorstore wrote is not where fsspec looks for it")
        shards = checkpoint.read(manifest, state)["probe"].addressable_shards
        if not all(np.array_equal(shard.data, values[shard.index]) for shard in shards):
            raise TrainError("an array came back changed")

    started = time.perf_counter()
    _together(lambda: checkpoint.begin(arrays) if leads else None)
    try:
        _together(lambda: checkpoint.write(arrays))
        _together(lambda: checkpoint.commit(arrays, {}) if leads else None)
        _together(read_back)
    except TrainError:
        with suppress(TrainError):
            _together(lambda: checkpoint.delete() if leads else None)
        raise
    seconds = time.perf_counter() - started
    _together(lambda: checkpoint.delete() if leads else None)  # A run must also delete its older checkpoints.
    return seconds


def _together(action: Callable[[], None]) -> None:
    """Raises on every host if it fails on one, so that none is left waiting."""
    problem = ""
    try:
        action()
    except Exception as error:  # Each store's client has error classes of its own.
        problem = reason_of(error) or type(error).__name__
    if on_any_host(bool(problem))[0]:
        raise TrainError(problem or "it failed on another host")
