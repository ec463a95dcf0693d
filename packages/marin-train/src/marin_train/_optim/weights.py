"""A model's weights as an optimizer sees them: a flat dict, in which each layer and expert may stand alone."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from marin_train._model.transformer import role

Weights = dict[str, Any]
Roles = dict[str, str]
"""What each weight is: "embedding", "norm", "matrix", "router" or "head"."""


def by_name(tree: Any) -> Weights:
    return {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in jax.tree.leaves_with_path(tree)}


def layout(model: Any) -> dict[str, tuple[str, int]]:
    return {
        name: ("head" if name == "head" else role(name.rpartition(".")[2]), int(name.startswith("layers.")))
        for name in by_name(model)
    }


@dataclass(frozen=True)
class View:
    """Between a model's tree and the optimizer's dict. Unstacked, "layers.up" becomes "layers.up.0" and so on."""

    structure: Any
    weights: dict[str, tuple[str, tuple[int, ...]]]
    """Each weight's role, and the sizes of the leading axes along which it is taken apart."""

    @staticmethod
    def of(model: Any, stacked: bool) -> "View":
        arrays = by_name(model)
        weights = {
            name: (role, () if stacked else arrays[name].shape[:axes]) for name, (role, axes) in layout(model).items()
        }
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

    def join(self, weights: Weights) -> Any:
        def whole(name: str, leading: tuple[int, ...]) -> Any:
            parts = [weights[part] for part in self.parts(name)]
            return jnp.stack(parts).reshape(*leading, *parts[0].shape) if leading else parts[0]

        return jax.tree.unflatten(self.structure, [whole(name, leading) for name, (_, leading) in self.weights.items()])
