"""The arrays of a training state, between the devices and zarr."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

import jax
import jax.numpy as jnp
import numpy as np
import tensorstore as ts
from numpy.typing import NDArray

from marin_train._errors import TrainError
from marin_train._storage import kvstore

_MAX_CHUNK_BYTES = 64 * 2**20


@dataclass(frozen=True)
class HostArray:
    """The shards of one array that this host must write, copied off the devices."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    shard_shape: tuple[int, ...]
    shards: list[tuple[Any, NDArray[Any]]]

    def is_finite(self) -> bool:
        return not jnp.issubdtype(self.dtype, jnp.inexact) or all(np.isfinite(data).all() for _, data in self.shards)

    @property
    def chunk_shape(self) -> list[int]:
        """A shape that divides a shard, so that no two hosts write to one chunk."""
        shape = [max(size, 1) for size in self.shard_shape]
        for axis, size in enumerate(shape):
            divisors = (d for d in range(size, 0, -1) if size % d == 0)
            while math.prod(shape) * self.dtype.itemsize > _MAX_CHUNK_BYTES and shape[axis] > 1:
                shape[axis] = next(divisors)
        return shape


def copy_to_host(tree: Any) -> dict[str, HostArray]:
    """A copy that stays valid after the next step has overwritten the devices' buffers."""
    arrays = named_leaves(tree)
    owned = {name: [s for s in array.addressable_shards if s.replica_id == 0] for name, array in arrays.items()}
    for shards in owned.values():
        for shard in shards:
            shard.data.copy_to_host_async()
    return {
        name: HostArray(
            array.shape,
            array.dtype,
            array.sharding.shard_shape(array.shape),
            [(shard.index, np.array(shard.data)) for shard in owned[name]],
        )
        for name, array in arrays.items()
    }


def named_leaves(tree: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree)
    named = {quote(jax.tree_util.keystr(path, simple=True, separator="."), safe=""): leaf for path, leaf in leaves}
    if len(named) != len(leaves):
        raise TrainError("Two arrays of the training state have the same dotted path, so they cannot be saved.")
    return named


def zarr_spec(url: str, like: Any, chunk_shape: Sequence[int] | None) -> dict[str, Any]:
    """For an array with the shape and dtype of `like`. Opening fails if the stored zarr.json says anything else."""
    metadata = {
        "shape": like.shape,
        "data_type": like.dtype.name,
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}],
    }
    if chunk_shape is not None:
        metadata["chunk_grid"] = {"name": "regular", "configuration": {"chunk_shape": chunk_shape}}
    return {
        "driver": "zarr3",
        "kvstore": kvstore(url),
        "metadata": metadata,
        # Without these two, a lost chunk would read back as zeros.
        "store_data_equal_to_fill_value": True,
        "fill_missing_data_reads": False,
    }


def read_shards(store: ts.TensorStore, leaf: Any) -> jax.Array:
    sharding = leaf.sharding or jax.sharding.make_single_device_sharding(jax.local_devices()[0])
    # Keyed by repr, since slices cannot be hashed before Python 3.12.
    distinct = {repr(at): at for at in sharding.addressable_devices_indices_map(leaf.shape).values()}
    reads = {key: store[at].read() for key, at in distinct.items()}
    shards = [
        jax.device_put(reads[repr(at)].result(), device, may_alias=False)
        for device, at in sharding.addressable_devices_indices_map(leaf.shape).items()
    ]
    return jax.make_array_from_single_device_arrays(leaf.shape, sharding, shards)
