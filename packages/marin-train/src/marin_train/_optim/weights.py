"""A model's weights as an optimizer sees them: a flat dict, in which each layer and expert may stand alone."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from marin_train._model.transformer import Transformer, weight_tree

Weights = dict[str, Any]
Roles = dict[str, str]
"""What each weight is: "embedding", "norm", "vector", "matrix", "router" or "head"."""


def by_name(tree: Any) -> Weights:
    return {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in jax.tree.leaves_with_path(tree)}


@dataclass(frozen=True)
class View:
    """Between a model's tree and the optimizer's dict. Unstacked, "layers.up" becomes "layers.up.0" and so on."""

    structure: Any
    weights: dict[str, tuple[str, tuple[int, ...]]]
    """Each weight's role, and the sizes of the leading axes along which it is taken apart."""

    @staticmethod
    def of(model: Transformer, stacked: bool) -> "View":
        weights = {}
        for name, weight in by_name(weight_tree(model.config)).items():
            role = "router" if (name, weight.role) == ("layers.router", "matrix") else weight.role
            layers = weight.shape[:1] if name.startswith("layers.") else ()
            leading = weight.shape[:-2] if weight.is_drawn else layers
            weights[name] = role, () if stacked else leading
        return View(jax.tree.structure(model), weights)

    @property
    def roles(self) -> Roles:
        return {part: role for name, (role, _) in self.weights.items() for part in self.parts(name)}

    def parts(self, name: str) -> dict[str, tuple[int, ...]]:
        return {".".join([name, *map(str, index)]): index for index in np.ndindex(self.weights[name][1])}

    def split(self, model: Any) -> Weights:
        arrays = by_name(model)
        return {
            part: arrays[name][at] if at else arrays[name] for name in arrays for part, at in self.parts(name).items()
        }

    def unstack(self, model: Any) -> Any:
        """The model's own tree, with a list of the layers' weights in place of each stack."""

        def as_lists(array: Any, depth: int) -> Any:
            return [as_lists(part, depth - 1) for part in array] if depth else array

        stacks = by_name(model)
        lists = [as_lists(stacks[name], len(leading)) for name, (_, leading) in self.weights.items()]
        return jax.tree.unflatten(self.structure, lists)

    def join(self, weights: Weights) -> Any:
        def whole(name: str, leading: tuple[int, ...]) -> Any:
            parts = [weights[part] for part in self.parts(name)]
            return jnp.stack(parts).reshape(*leading, *parts[0].shape) if leading else parts[0]

        return jax.tree.unflatten(self.structure, [whole(name, leading) for name, (_, leading) in self.weights.items()])
