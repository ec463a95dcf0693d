"""A training run as plain numbers, and what it costs."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class ModelShape:
    """A Qwen3-style decoder: SwiGLU, no biases, untied embeddings, as many key and value heads as query heads."""

    hidden_dim: int
    num_layers: int
    num_heads: int
    head_dim: int
    mlp_dim: int
    vocab_size: int

    @property
    def params(self) -> int:
        """Every parameter: the embedding, the head and the norm weights included."""
        norms = 2 * self.hidden_dim + 2 * self.head_dim
        return (2 * self.vocab_size + 1) * self.hidden_dim + self.num_layers * (self._layer_matrices + norms)

    def flops_per_token(self, seq_len: int) -> int:
        """Forward and backward, as Levanter counts them: attention is not halved for causality."""
        attention = seq_len * self.num_heads * (4 * self.head_dim + 3)
        return 3 * (self.num_layers * (2 * self._layer_matrices + attention) + 2 * self.hidden_dim * self.vocab_size)

    @property
    def _layer_matrices(self) -> int:
        return self.hidden_dim * (4 * self.num_heads * self.head_dim + 3 * self.mlp_dim)


@dataclass(frozen=True)
class OptimizerSettings:
    """AdamH's settings. `warmup` and `decay` are fractions of the run's steps."""

    learning_rate: float
    adam_lr: float
    epsilon: float
    beta1: float
    beta2: float
    max_grad_norm: float
    z_loss: float
    warmup: float
    decay: float


@dataclass(frozen=True)
class CandidateConfig:
    """One way to spend a budget. `batch_size` counts sequences."""

    model_config: ModelShape
    optimizer_config: OptimizerSettings
    batch_size: int
    train_steps: int
    seq_len: int

    @property
    def tokens(self) -> int:
        return self.batch_size * self.seq_len * self.train_steps

    @property
    def params(self) -> int:
        return self.model_config.params

    @property
    def flops(self) -> float:
        """What the run really costs, which is its budget rounded to whole steps."""
        return float(self.tokens * self.model_config.flops_per_token(self.seq_len))

    @property
    def memory_bytes(self) -> int:
        """An estimate for one step on the whole batch, summed over devices, with each layer recomputed."""
        shape = self.model_config
        # Weights, gradients and two moments in float32, and the weights again in bfloat16.
        state = (4 * 4 + 2) * shape.params
        # In bfloat16: each layer's input, and one layer's intermediate values with their gradients.
        per_token = 2 * (shape.num_layers * shape.hidden_dim + 2 * (6 * shape.hidden_dim + 3 * shape.mlp_dim))
        return state + self.batch_size * self.seq_len * per_token


class ScalingHeuristic(Protocol):
    """A recipe: whatever can list the runs that spend a budget."""

    def candidates(self, budget: float, seq_len: int) -> Iterable[CandidateConfig]: ...
