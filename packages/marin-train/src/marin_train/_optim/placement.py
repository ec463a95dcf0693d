"""Where an optimizer's state lives on the mesh, whatever its shape."""

from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from marin_train._optim.weights import by_name


def place_state(state: Any, model: Any, mesh: Mesh) -> Any:
    """Gives shardings to an abstract state.

    An array that has a weight's name in its own, and that weight's shape or one layer's of it, is split as the weight
    is. Any other matrix, such as a preconditioner, is split along the longest axis that "fsdp" divides.
    """
    weights = by_name(model)

    def spec(name: str, shape: tuple[int, ...]) -> PartitionSpec:
        for weight_name, weight in weights.items():
            dropped = weight.ndim - len(shape)
            if f".{weight_name}." in f".{name}." and dropped >= 0 and weight.shape[dropped:] == shape:
                return PartitionSpec(*weight.sharding.spec[dropped:])
        divisible = [size for size in shape if size % mesh.shape["fsdp"] == 0]
        if len(shape) < 2 or not divisible:
            return PartitionSpec()
        return PartitionSpec(*[None] * shape.index(max(divisible)), "fsdp")

    def place(path: Any, leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=NamedSharding(mesh, spec(name, leaf.shape)))

    return jax.tree.map_with_path(place, state)
