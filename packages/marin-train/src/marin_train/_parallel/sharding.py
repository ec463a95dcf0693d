"""Where each array lives on the mesh of ("data", "fsdp", "tensor")."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from marin_train._model.protocol import Model, width_of
from marin_train._model.transformer import Transformer, map_weights
from marin_train._model.weights import Weight
from marin_train._parallel.hardware import Device, all_devices

AXES = ("data", "fsdp", "tensor")
ROW_AXES = ("data", "fsdp")
BATCHES = PartitionSpec(None, ROW_AXES)
"""Of arrays [steps, rows, seq]."""


def make_mesh(devices: Sequence[Device], shape: tuple[int, int, int]) -> Mesh:
    """A mesh that is smaller than `devices` takes as many from each host."""
    if devices[0].platform == "tpu" and math.prod(shape) == len(devices):
        grid = mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    else:  # The last axes talk the most, so they get the devices of one host.
        hosts = len({device.process_index for device in devices})
        by_host = np.array(sorted(devices, key=lambda device: (device.process_index, device.id))).reshape(hosts, -1)
        grid = by_host[:, : math.prod(shape) // hosts].reshape(shape)
    return Mesh(grid, AXES, axis_types=(AxisType.Auto,) * len(AXES))


def weight_specs(config: Model) -> Transformer:
    return map_weights(config, lambda name, weight: _spec(weight, width_of(config)))


def abstract_model(config: Model, mesh: Mesh) -> Transformer:
    def describe(name: str, weight: Weight) -> jax.ShapeDtypeStruct:
        sharding = NamedSharding(mesh, _spec(weight, width_of(config)))
        return jax.ShapeDtypeStruct(weight.shape, "float32", sharding=sharding)

    return map_weights(config, describe)


def spread_model(config: Model) -> Transformer:
    """Split over as many of all the devices as its width allows."""
    devices = all_devices()
    fsdp = math.gcd(len(devices), width_of(config))
    return abstract_model(config, make_mesh(devices, (len(devices) // fsdp, fsdp, 1)))


def _spec(weight: Weight, width: int) -> PartitionSpec:
    splits = {weight.fsdp_axis(width): "fsdp", weight.tensor_axis: "tensor"}
    return PartitionSpec(*(splits.get(axis) for axis in range(-len(weight.shape), 0)))


def shardings_of(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.sharding, tree)


def copy_to_mesh(tree: Any, template: Any) -> Any:
    """A copy with the template's dtypes and shardings, which the caller is free to donate."""

    def copy(leaf: Any, like: jax.ShapeDtypeStruct) -> Any:
        if isinstance(leaf, jax.Array) and not leaf.is_fully_addressable:
            return jax.device_put(leaf.astype(like.dtype), like.sharding, may_alias=False)
        whole = np.asarray(leaf)
        return jax.make_array_from_callback(like.shape, like.sharding, lambda index: np.array(whole[index], like.dtype))

    return jax.tree.map(copy, tree, template)
