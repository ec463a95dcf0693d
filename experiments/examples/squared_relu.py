"""A model of your own. In a ladder file: model = "squared_relu.py:SquaredRelu"."""

from dataclasses import dataclass
from typing import Any

import jax
from marin_train import ModelConfig, Ops, Weight


@dataclass(frozen=True)
class SquaredRelu(ModelConfig):
    """Primer's MLP (So et al., arXiv 2109.08668) in place of SwiGLU. The counts follow the weights."""

    def mlp_weights(self) -> dict[str, Weight | None]:
        return {"up": Weight((self.hidden_dim, self.mlp_dim)), "down": Weight((self.mlp_dim, self.hidden_dim))}

    def mlp(self, x: jax.Array, weights: Any, ops: Ops) -> jax.Array:
        return ops.project(jax.nn.relu(ops.project(x, weights.up)) ** 2, weights.down)
