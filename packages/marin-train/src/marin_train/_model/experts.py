"""A mixture-of-experts decoder, in the form of Qwen3-MoE."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from marin_train._errors import TrainError, require_counts, require_range
from marin_train._kernels.experts import top_experts
from marin_train._kernels.matmul import product
from marin_train._model.config import ModelConfig
from marin_train._model.ops import Ops
from marin_train._model.weights import Weight, Weights


@dataclass(frozen=True)
class MoeConfig(ModelConfig):
    """In every layer, a router sends each token to `active_experts` of `experts` small MLPs. No token is dropped."""

    experts: int = 8
    active_experts: int = 2
    expert_dim: int | None = None
    """By default `mlp_dim / active_experts`, so that a token's experts cost what the dense MLP does."""
    renormalize: bool | None = None
    """Whether the chosen experts' shares are scaled to sum to 1. By default they are, unless there is only one: its
    share would then be constant, and the router would learn nothing from the text."""
    balance_weight: float = 0.01
    """Of the balancing loss, which is 1 where a row's tokens are spread evenly over the experts."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_counts(self, "experts", "active_experts")
        if self.expert_dim is not None:
            require_counts(self, "expert_dim")
        require_range(self, "balance_weight", interval="[0, inf)")
        if self.active_experts > self.experts:
            raise TrainError(f"active_experts ({self.active_experts}) must not exceed experts ({self.experts}).")
        if not isinstance(self.renormalize, bool | None):
            raise TrainError(f"MoeConfig.renormalize must be true or false, not {self.renormalize!r}.")

    @property
    def expert_width(self) -> int:
        return self.expert_dim or max(1, round(self.mlp_dim / self.active_experts))

    @property
    def renormalizes(self) -> bool:
        return self.active_experts > 1 if self.renormalize is None else self.renormalize

    def mlp_weights(self) -> dict[str, Weight | None]:
        count, hidden, width = self.experts, self.hidden_dim, self.expert_width
        inward = Weight((count, hidden, width), tensor="outputs", active=self.active_experts)
        outward = Weight((count, width, hidden), tensor="inputs", active=self.active_experts)
        return {"router": Weight((hidden, count)), "gate": inward, "up": inward, "down": outward}

    def mlp(self, x: jax.Array, weights: Weights, ops: Ops) -> jax.Array:
        # The scores stay in float32: in bfloat16 many would tie.
        odds = jax.nn.softmax(product("bsd,de->bse", x, weights.router, ops.compute.platform), axis=-1)
        chosen = top_experts(odds, self.active_experts)
        is_chosen = jax.nn.one_hot(chosen, self.experts)
        shares = jnp.sum(is_chosen * odds[:, :, None], axis=-1)
        if self.renormalizes:
            shares /= shares.sum(axis=-1, keepdims=True)
        self._balance(odds, is_chosen.mean(axis=2), ops)
        return ops.experts(x, chosen, shares, weights.gate, weights.up, weights.down)

    def _balance(self, odds: jax.Array, routed: jax.Array, ops: Ops) -> None:
        """Switch Transformer's loss (Fedus, Zoph and Shazeer, 2021), taken within each row.

        A row is never split between microbatches or devices, so how a batch is cut changes nothing.
        """
        load = self.experts * routed  # An even spread gives each expert a mean of 1.
        real = (ops.segment_ids != -1)[..., None]
        row_load = jnp.sum(load * real, axis=1, keepdims=True) / jnp.maximum(real.sum(axis=1, keepdims=True), 1)
        balance = jnp.sum(row_load * odds, axis=-1)
        ops.penalize(self.balance_weight * balance)
        ops.report("moe/balance", balance)
        ops.report("moe/load", load)

    def tensor_parts(self) -> int:
        return math.gcd(self.kv_heads, self.expert_width)
