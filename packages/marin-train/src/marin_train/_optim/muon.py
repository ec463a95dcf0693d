"""Muon and MuonH: each layer's and each expert's matrix moves along its orthogonalised momentum."""

import math
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import optax

from marin_train._errors import require_range
from marin_train._optim.adam import (
    NO_LIMIT,
    AdamState,
    adam,
    check_adam,
    clip,
    clip_apart,
    sphere_updates,
    with_decay,
    zero_state,
)
from marin_train._optim.schedules import Cosine, Schedule, WarmupStableDecay
from marin_train._optim.weights import Roles, Weights

# Keller Jordan's quintic (2024). Five rounds bring every singular value that is not tiny to between 0.7 and 1.2.
_QUINTIC, _ROUNDS = (3.4445, -4.7750, 2.0315), 5


@dataclass(frozen=True)
class Muon:
    """Muon for the layers' matrices, and Adam at `adam_lr` for the embedding, the norms, the router and the head.

    A matrix moves by `learning_rate` × sqrt(max(1, outputs / inputs)) times a matrix of singular values near 1. So a
    step changes a layer's output by the same share at every width, and `learning_rate` carries across widths.
    Weight decay is decoupled, and spares the embedding and the norms.
    """

    learning_rate: float
    adam_lr: float
    momentum: float = 0.95
    weight_decay: float = 0.01
    beta1: float = 0.9
    beta2: float = 0.95
    epsilon: float = 1e-8
    max_grad_norm: float | None = field(default=1.0, metadata=NO_LIMIT)
    schedule: Schedule = field(default=Cosine())
    stacked: ClassVar[bool] = True

    def __post_init__(self) -> None:
        _check_muon(self)
        require_range(self, "weight_decay", interval="[0, inf)")

    def transformation(self, roles: Roles) -> optax.GradientTransformation:
        def update(grads: Weights, state: AdamState, weights: Weights) -> tuple[Weights, AdamState]:
            directions, state = _directions(self, clip(self, grads, roles), state)
            return {
                name: -(self.learning_rate if roles[name] == "matrix" else self.adam_lr) * u
                for name, u in with_decay(self, directions, weights, roles).items()
            }, state

        return _with_muon_state(update, roles)


@dataclass(frozen=True)
class MuonH:
    """AdamH, except that the layers' matrices step along Muon's direction. The head and the router keep Adam's."""

    learning_rate: float
    adam_lr: float
    beta1: float = 0.9
    beta2: float = 0.95
    epsilon: float = 1e-8
    max_grad_norm: float | None = field(default=0.1, metadata=NO_LIMIT)
    schedule: Schedule = field(default=WarmupStableDecay())
    momentum: float = 0.95
    stacked: ClassVar[bool] = True

    def __post_init__(self) -> None:
        _check_muon(self)

    def transformation(self, roles: Roles) -> optax.GradientTransformation:
        def update(grads: Weights, state: AdamState, weights: Weights) -> tuple[Weights, AdamState]:
            directions, state = _directions(self, clip_apart(self, grads, roles), state)
            return sphere_updates(self, directions, weights, roles), state

        return _with_muon_state(update, roles)


def _check_muon(config: Muon | MuonH) -> None:
    check_adam(config)
    require_range(config, "adam_lr", interval="[0, inf)")
    require_range(config, "momentum", interval="[0, 1)")


def _with_muon_state(update: Any, roles: Roles) -> optax.GradientTransformation:
    matrices = [name for name, role in roles.items() if role == "matrix"]
    return optax.GradientTransformation(partial(zero_state, without_square=matrices), update)


def _directions(config: Muon | MuonH, grads: Weights, state: AdamState) -> tuple[Weights, AdamState]:
    directions, state = adam(config, grads, state)
    beta, mean = config.momentum, dict(state.mean)
    for name in [name for name in grads if name not in directions]:
        mean[name] = beta * mean[name] + (1 - beta) * grads[name]
        ahead = beta * mean[name] + (1 - beta) * grads[name]  # Nesterov's look ahead.
        inputs, outputs = ahead.shape[-2:]
        directions[name] = math.sqrt(max(1, outputs / inputs)) * _orthogonalized(ahead)
    return directions, state._replace(mean=mean)


def _orthogonalized(x: jax.Array) -> jax.Array:
    """Newton-Schulz on the last two axes. It is written for whole matrices, and XLA adds what shards need."""
    if x.shape[-2] > x.shape[-1]:  # The Gram matrix of the shorter side is the cheaper one.
        return _orthogonalized(x.mT).mT
    a, b, c = _QUINTIC

    def iterate(_: Any, x: jax.Array) -> jax.Array:
        gram = x @ x.mT
        return a * x + (b * gram + c * gram @ gram) @ x

    norm = jnp.sqrt(jnp.sum(x * x, axis=(-2, -1), keepdims=True))
    result: jax.Array = jax.lax.fori_loop(0, _ROUNDS, iterate, x / jnp.maximum(norm, 1e-18))
    return result
