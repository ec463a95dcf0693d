"""AdamH and AdamW, and the pieces that Muon shares with them."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax

from marin_train._errors import require_range
from marin_train._optim.protocol import check_members
from marin_train._optim.schedules import Cosine, Schedule, WarmupStableDecay
from marin_train._optim.weights import Roles, Weights

NO_LIMIT = {"none_means": math.inf}  # So that runs with and without clipping share one compilation.
MATRICES = ("matrix", "router", "head")


class AdamState(NamedTuple):
    """These names are stored in checkpoints. It starts as zeros. A weight that Muon moves has no `square`."""

    count: Any
    mean: Weights
    square: Weights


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
    max_grad_norm: float | None = field(default=0.1, metadata=NO_LIMIT)
    schedule: Schedule = field(default=WarmupStableDecay())
    stacked: ClassVar[bool] = True

    def __post_init__(self) -> None:
        check_adam(self)
        require_range(self, "adam_lr", interval="[0, inf)")

    def transformation(self, roles: Roles) -> optax.GradientTransformation:
        def update(grads: Weights, state: AdamState, weights: Weights) -> tuple[Weights, AdamState]:
            directions, state = adam(self, clip_apart(self, grads, roles), state)
            return sphere_updates(self, directions, weights, roles), state

        return optax.GradientTransformation(zero_state, update)


@dataclass(frozen=True)
class AdamW:
    """Adam with decoupled weight decay on the matrices, the head included, but not on the embedding or the norms."""

    learning_rate: float
    weight_decay: float = 0.1
    beta1: float = 0.9
    beta2: float = 0.95
    epsilon: float = 1e-8
    max_grad_norm: float | None = field(default=1.0, metadata=NO_LIMIT)
    schedule: Schedule = field(default=Cosine())
    stacked: ClassVar[bool] = True

    def __post_init__(self) -> None:
        check_adam(self)
        require_range(self, "weight_decay", interval="[0, inf)")

    def transformation(self, roles: Roles) -> optax.GradientTransformation:
        def update(grads: Weights, state: AdamState, weights: Weights) -> tuple[Weights, AdamState]:
            directions, state = adam(self, clip(self, grads, roles), state)
            directions = with_decay(self, directions, weights, roles)
            return {name: -self.learning_rate * u for name, u in directions.items()}, state

        return optax.GradientTransformation(zero_state, update)


def check_adam(config: Any) -> None:
    check_members(config)
    require_range(config, "beta1", "beta2", interval="[0, 1)")
    require_range(config, "epsilon")
    if config.max_grad_norm is not None:
        require_range(config, "max_grad_norm")


def zero_state(weights: Weights, without_square: Collection[str] = ()) -> AdamState:
    zeros = jax.tree.map(jnp.zeros_like, weights)
    return AdamState(
        jnp.zeros((), jnp.int32), zeros, {name: zeros[name] for name in zeros if name not in without_square}
    )


def global_norm(tree: Any) -> jax.Array:
    return jnp.sqrt(sum(jnp.sum(leaf * leaf) for leaf in jax.tree.leaves(tree)))


def clip(config: Any, grads: Weights, names: Iterable[str]) -> Weights:
    """The named gradients, scaled together to a norm of at most `max_grad_norm`."""
    group = {name: grads[name] for name in names}
    factor = jnp.minimum(1, config.max_grad_norm / global_norm(list(group.values())))
    return {name: g * factor for name, g in group.items()}


def clip_apart(config: Any, grads: Weights, roles: Roles) -> Weights:
    matrices = [name for name, role in roles.items() if role in MATRICES]
    return clip(config, grads, matrices) | clip(config, grads, [name for name in roles if name not in matrices])


def adam(config: Any, grads: Weights, state: AdamState) -> tuple[Weights, AdamState]:
    """The bias-corrected Adam direction, for the weights that have a `square`."""
    beta1, beta2, count = config.beta1, config.beta2, state.count + 1
    mean = {name: beta1 * state.mean[name] + (1 - beta1) * grads[name] for name in state.square}
    square = {name: beta2 * s + (1 - beta2) * (grads[name] * grads[name]) for name, s in state.square.items()}
    unbias1, unbias2 = (-1 / jnp.expm1(count.astype(jnp.float32) * jnp.log(beta)) for beta in (beta1, beta2))
    directions = {name: unbias1 * mean[name] / (jnp.sqrt(unbias2 * square[name]) + config.epsilon) for name in square}
    return directions, AdamState(count, state.mean | mean, square)


def with_decay(config: Any, directions: Weights, weights: Weights, roles: Roles) -> Weights:
    return {
        name: u + config.weight_decay * weights[name] if roles[name] in MATRICES else u
        for name, u in directions.items()
    }


def sphere_updates(config: Any, directions: Weights, weights: Weights, roles: Roles) -> Weights:
    return {
        name: _sphere_step(weights[name], u, config.learning_rate) if roles[name] in MATRICES else -config.adam_lr * u
        for name, u in directions.items()
    }


def _sphere_step(p: jax.Array, u: jax.Array, rate: Any) -> jax.Array:
    """The change that takes `p` to q·|p|/|q|, where q = p − rate·u·|p|/|u|. Three sums give |q| without forming q.

    They run over the last two axes, so that each of the stacked layers and experts has its own norm.
    """
    pp, pu, uu = (jnp.sum(a * b, axis=(-2, -1), keepdims=True) for a, b in ((p, p), (p, u), (u, u)))
    pp = jnp.maximum(pp, 1e-36)
    stride = jnp.where(uu > 0, rate * jnp.sqrt(pp) * jax.lax.rsqrt(uu), 0)
    shrink = jax.lax.rsqrt(1 + stride * (stride * uu - 2 * pu) / pp)
    return (shrink - 1) * p - (shrink * stride) * u
