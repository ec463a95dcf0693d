"""Optimizers and a schedule as a user writes them."""

from dataclasses import dataclass, field

import jax.numpy as jnp
import numpy as np
import optax


@dataclass(frozen=True)
class InverseSqrt:
    warmup: int = 3

    def __call__(self, step, steps):
        return np.minimum((step + 1) / self.warmup, np.sqrt(self.warmup / (step + 1)))


@dataclass(frozen=True)
class Lion:
    learning_rate: float
    weight_decay: float = 0.1
    schedule: InverseSqrt = field(default=InverseSqrt())

    def transformation(self, roles):
        decayed = {name: role == "matrix" for name, role in roles.items()}
        return optax.lion(self.learning_rate, weight_decay=self.weight_decay, mask=decayed)


@dataclass(frozen=True)
class RowScaled:
    """Its state has no weight's shape, and it would fail on stacked layers."""

    learning_rate: float
    schedule: InverseSqrt = field(default=InverseSqrt())

    def transformation(self, roles):
        def init(weights):
            return {name: jnp.eye(len(weights[name])) for name, role in roles.items() if role == "matrix"}

        def update(grads, grams, weights):
            grams = {name: gram + grads[name] @ grads[name].T for name, gram in grams.items()}
            scaled = {name: grads[name] / jnp.diag(gram)[:, None] for name, gram in grams.items()}
            return {name: -self.learning_rate * g for name, g in (grads | scaled).items()}, grams

        return optax.GradientTransformation(init, update)
