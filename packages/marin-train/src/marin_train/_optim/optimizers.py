"""AdamH and AdamW as Optax transformations whose settings reach the compiled step as data.

So runs that differ only in rates, betas, epsilon, clipping or length share one compilation.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from numpy.typing import NDArray

from marin_train._errors import TrainError, require_range
from marin_train._model.transformer import Transformer, build_model, role
from marin_train._optim.schedules import Cosine, Schedule, WarmupStableDecay


@dataclass(frozen=True)
class AdamH:
    """Adam on a hypersphere: each matrix moves by `learning_rate` times its norm, and keeps that norm.

    The embedding and the norm weights take plain Adam at `adam_lr`. Each of the two groups is clipped on its own.
    """

    learning_rate: float
    adam_lr: float
    beta1: float = 0.9
    beta2: float = 0.95
    epsilon: float = 1e-8
    max_grad_norm: float | None = 0.1
    schedule: Schedule = field(default=WarmupStableDecay())

    def __post_init__(self) -> None:
        _check_adam(self)
        require_range(self, "adam_lr", interval="[0, inf)")


@dataclass(frozen=True)
class AdamW:
    """Adam with decoupled weight decay on the matrices, the head included, but not on the embedding or the norms."""

    learning_rate: float
    weight_decay: float = 0.1
    beta1: float = 0.9
    beta2: float = 0.95
    epsilon: float = 1e-8
    max_grad_norm: float | None = 1.0
    schedule: Schedule = field(default=Cosine())

    def __post_init__(self) -> None:
        _check_adam(self)
        require_range(self, "weight_decay", interval="[0, inf)")


Optimizer: TypeAlias = AdamH | AdamW | optax.GradientTransformation
Rule: TypeAlias = Callable[..., optax.GradientTransformation] | optax.GradientTransformation
"""What of an optimizer is compiled in: a function from its settings to a transformation, or a transformation."""


def _check_adam(config: AdamH | AdamW) -> None:
    require_range(config, "learning_rate", interval="[0, inf)")
    require_range(config, "beta1", "beta2", interval="[0, 1)")
    require_range(config, "epsilon", *["max_grad_norm"] * (config.max_grad_norm is not None))
    if not isinstance(config.schedule, Schedule):
        raise TrainError(f"The schedule must be WarmupStableDecay(...) or Cosine(...), not {config.schedule!r}.")


def rule_of(optimizer: Optimizer) -> Rule:
    return adamh if isinstance(optimizer, AdamH) else adamw if isinstance(optimizer, AdamW) else optimizer


def settings_at(optimizer: Optimizer, step: NDArray[np.integer], steps: int) -> dict[str, NDArray[np.float64]]:
    """The arguments of the optimizer's rule at each step of a run of `steps`."""
    if not isinstance(optimizer, AdamH | AdamW):
        return {}
    numbers: dict[str, Any] = vars(optimizer) | {"max_grad_norm": optimizer.max_grad_norm or math.inf}
    share = numbers.pop("schedule")(step, steps)
    return {
        name: value * (share if name in ("learning_rate", "adam_lr") else np.ones_like(share))
        for name, value in numbers.items()
    }


def transformation(rule: Rule, settings: dict[str, Any]) -> optax.GradientTransformation:
    return rule if isinstance(rule, optax.GradientTransformation) else rule(**settings)


class AdamState(NamedTuple):
    """These names are stored in checkpoints. It starts as zeros."""

    count: Any
    mean: Transformer
    square: Transformer


def adamh(
    learning_rate: Any, adam_lr: Any, beta1: Any, beta2: Any, epsilon: Any, max_grad_norm: Any
) -> optax.GradientTransformation:
    def update(grads: Transformer, state: AdamState, params: Transformer) -> tuple[Transformer, AdamState]:
        on_sphere = _matrices(params)
        clips = {
            group: _clip(
                jax.tree.map(lambda g, m, group=group: g if m == group else None, grads, on_sphere), max_grad_norm
            )
            for group in (True, False)
        }
        grads = jax.tree.map(lambda g, m: g * clips[m], grads, on_sphere)
        directions, state = _adam(grads, state, beta1, beta2, epsilon)
        return jax.tree.map(
            lambda u, p, m: _sphere_step(p, u, learning_rate) if m else -adam_lr * u, directions, params, on_sphere
        ), state

    return optax.GradientTransformation(_zeros, update)


def adamw(
    learning_rate: Any, weight_decay: Any, beta1: Any, beta2: Any, epsilon: Any, max_grad_norm: Any
) -> optax.GradientTransformation:
    def update(grads: Transformer, state: AdamState, params: Transformer) -> tuple[Transformer, AdamState]:
        clip = _clip(grads, max_grad_norm)
        directions, state = _adam(jax.tree.map(lambda g: g * clip, grads), state, beta1, beta2, epsilon)
        return jax.tree.map(
            lambda u, p, m: -learning_rate * (u + weight_decay * p if m else u), directions, params, _matrices(params)
        ), state

    return optax.GradientTransformation(_zeros, update)


def global_norm(tree: Any) -> jax.Array:
    return jnp.sqrt(sum(jnp.sum(leaf * leaf) for leaf in jax.tree.leaves(tree)))


def _matrices(model: Transformer) -> Transformer:
    return build_model(model.config, lambda name, shape: role(name) == "matrix")


def _zeros(params: Transformer) -> AdamState:
    zeros = jax.tree.map(jnp.zeros_like, params)
    return AdamState(jnp.zeros((), jnp.int32), zeros, zeros)


def _clip(grads: Any, max_norm: Any) -> jax.Array:
    return jnp.minimum(1, max_norm / global_norm(grads))


def _adam(grads: Transformer, state: AdamState, beta1: Any, beta2: Any, epsilon: Any) -> tuple[Transformer, AdamState]:
    """The bias-corrected Adam direction."""
    count = state.count + 1
    mean = jax.tree.map(lambda m, g: beta1 * m + (1 - beta1) * g, state.mean, grads)
    square = jax.tree.map(lambda s, g: beta2 * s + (1 - beta2) * (g * g), state.square, grads)
    unbias1, unbias2 = (-1 / jnp.expm1(count.astype(jnp.float32) * jnp.log(beta)) for beta in (beta1, beta2))
    directions = jax.tree.map(lambda m, s: unbias1 * m / (jnp.sqrt(unbias2 * s) + epsilon), mean, square)
    return directions, AdamState(count, mean, square)


def _sphere_step(p: jax.Array, u: jax.Array, rate: Any) -> jax.Array:
    """The change that takes `p` to q·|p|/|q|, where q = p − rate·u·|p|/|u|. Three sums give |q| without forming q.

    They run over the last two axes, so that each of the stacked layers has its own norm.
    """
    pp, pu, uu = (jnp.sum(a * b, axis=(-2, -1), keepdims=True) for a, b in ((p, p), (p, u), (u, u)))
    pp = jnp.maximum(pp, 1e-36)
    stride = jnp.where(uu > 0, rate * jnp.sqrt(pp) * jax.lax.rsqrt(uu), 0)
    shrink = jax.lax.rsqrt(1 + stride * (stride * uu - 2 * pu) / pp)
    return (shrink - 1) * p - (shrink * stride) * u
