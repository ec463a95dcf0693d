"""How a model describes its weights, and how they are handed to it."""

import dataclasses
import math
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Literal, get_args

import jax

from marin_train._errors import TrainError, require_choice

Role = Literal["matrix", "head", "embedding", "norm", "vector"]


@dataclass(frozen=True)
class Weight:
    """One array. A matrix is [inputs, outputs], and any axes before those two stack independent matrices."""

    shape: tuple[int, ...]
    role: Role = "matrix"
    """Optimizers choose their rule by it. A "vector" is whatever has no other role, such as a bias."""
    scale: float | None = None
    """The standard deviation of the initial entries: by default 1/sqrt(inputs), or 1/width for an embedding.
    A norm starts at this value, by default 1, and so does a vector, by default 0."""
    tensor: Literal["inputs", "outputs"] | None = None
    """The side of a matrix that tensor parallelism splits."""
    active: int | None = None
    """How many of a stack's matrices one token uses, if not all."""

    def __post_init__(self) -> None:
        require_choice(self, "role", get_args(Role))
        if not isinstance(self.shape, tuple) or not all(hasattr(n, "__index__") and n > 0 for n in self.shape):
            raise TrainError(f"Weight.shape must be a tuple of positive whole numbers, not {self.shape!r}.")
        if self.is_drawn and len(self.shape) < 2:
            raise TrainError(f'A {self.role} needs two axes, not {self.shape}. Give it role="norm" or role="vector".')
        if self.tensor not in (None, "inputs", "outputs") or (self.tensor and self.role != "matrix"):
            raise TrainError(f'Weight.tensor is "inputs" or "outputs", and only for a matrix, not {self.tensor!r}.')

    @property
    def is_drawn(self) -> bool:
        return self.role not in ("norm", "vector")

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def active_size(self) -> int:
        return self.size if self.active is None else self.active * math.prod(self.shape[-2:])

    @property
    def tensor_axis(self) -> int | None:
        return {"inputs": -2, "outputs": -1, None: None}[self.tensor]

    def fsdp_axis(self, width: int) -> int | None:
        """FSDP splits an axis as long as the model is wide: others, such as a vocabulary, may have any length."""
        sides = (-2, -1) if self.role == "matrix" else (-1,) if self.is_drawn else ()
        return next((side for side in sides if side != self.tensor_axis and self.shape[side] % width == 0), None)


@jax.tree_util.register_pytree_with_keys_class
class Weights(SimpleNamespace):
    """Arrays under the names that the model gave them."""

    @property
    def __dataclass_fields__(self) -> Any:
        """So that `dataclasses.replace` and `dataclasses.fields` work here as on the `Transformer` around it."""
        return dataclasses.make_dataclass("Weights", list(vars(self))).__dataclass_fields__  # type: ignore[attr-defined]

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[str, ...]]:
        return [(jax.tree_util.GetAttrKey(name), array) for name, array in vars(self).items()], tuple(vars(self))

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], arrays: Any) -> "Weights":
        return cls(**dict(zip(names, arrays, strict=True)))
