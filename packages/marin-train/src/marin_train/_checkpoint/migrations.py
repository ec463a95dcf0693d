"""Checkpoints that earlier releases stored in another form."""

import re
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import unquote

import jax
from jax.sharding import NamedSharding, PartitionSpec

from marin_train._checkpoint.arrays import named_leaves

_LAYER_OR_EXPERT = re.compile(r"(?P<stack>.*\.layers\.\w+)(?P<index>(\.\d+)+)")


def stored_layout(manifest: Mapping[str, Any], template: Any) -> tuple[Any, Callable[[Any], Any]]:
    """The template with which to read a checkpoint, and the function that turns what is read into `template`.

    A bare Optax optimizer used to keep one array for all layers where it now keeps one for each.
    """
    is_bare = manifest["settings"].get("optimizer", {}).get("kind", "").startswith("GradientTransformation")
    if not is_bare or "libraries" in manifest.get("code", {}):
        return template, lambda state: state

    wanted = named_leaves({"optimizer": template["optimizer"]})
    stacks, places = {}, []
    for name, leaf in wanted.items():
        index: tuple[int, ...] = ()
        if (part := _LAYER_OR_EXPERT.fullmatch(name)) and part["stack"] in manifest["arrays"]:
            name, index = part["stack"], tuple(map(int, part["index"].split(".")[1:]))
            shape = (*manifest["arrays"][name]["shape"][: len(index)], *leaf.shape)
            spec = leaf.sharding and PartitionSpec(*[None] * len(index), *leaf.sharding.spec)
            sharding = leaf.sharding and NamedSharding(leaf.sharding.mesh, spec)
            leaf = jax.ShapeDtypeStruct(shape, leaf.dtype, sharding=sharding)
        stacks[unquote(name)] = leaf
        places.append((unquote(name), index))

    def unstack(state: Any) -> Any:
        parts = zip(places, wanted.values(), strict=True)
        leaves = [jax.device_put(state[name][index], leaf.sharding) for (name, index), leaf in parts]
        return {"model": state["model"], "optimizer": jax.tree.unflatten(structure, leaves)}

    structure = jax.tree.structure(template["optimizer"])
    return {"model": template["model"], **stacks}, unstack
