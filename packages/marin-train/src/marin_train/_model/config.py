"""The shape of a decoder, and what follows from it."""

from dataclasses import dataclass, field

from marin_train._errors import TrainError, require_counts, require_range
from marin_train._model.rope import Rope


@dataclass(frozen=True)
class ModelConfig:
    """A pre-norm decoder with SwiGLU and no biases. The defaults give Delphi's Qwen3; `qk_norm=False` gives Llama."""

    vocab_size: int
    hidden_dim: int
    num_layers: int
    num_heads: int
    head_dim: int
    mlp_dim: int
    num_kv_heads: int | None = None
    """Fewer than `num_heads` for grouped queries."""
    qk_norm: bool = True
    tie_embeddings: bool = False
    norm_eps: float = 1e-5
    rope: Rope = field(default=Rope())
    max_positions: int | None = None
    """The context length that an export declares. It changes no result here."""

    def __post_init__(self) -> None:
        require_counts(self, "vocab_size", "hidden_dim", "num_layers", "num_heads", "head_dim", "mlp_dim")
        require_counts(self, *(name for name in ("num_kv_heads", "max_positions") if getattr(self, name) is not None))
        require_range(self, "norm_eps")
        if self.num_kv_heads == self.num_heads:  # One model has one config, so that equal models compare equal.
            object.__setattr__(self, "num_kv_heads", None)
        if self.num_heads % self.kv_heads:
            raise TrainError(f"num_heads ({self.num_heads}) must be a multiple of num_kv_heads ({self.kv_heads}).")
        if self.head_dim % 2:
            raise TrainError(f"head_dim ({self.head_dim}) must be even, because RoPE turns pairs of elements.")

    @property
    def kv_heads(self) -> int:
        return self.num_kv_heads or self.num_heads

    @property
    def layer_matrix_size(self) -> int:
        """The entries of one layer's matrices."""
        return self.hidden_dim * (2 * (self.num_heads + self.kv_heads) * self.head_dim + 3 * self.mlp_dim)

    @property
    def parameter_count(self) -> int:
        norms = 2 * self.hidden_dim + 2 * self.head_dim * self.qk_norm
        tables = (1 if self.tie_embeddings else 2) * self.vocab_size * self.hidden_dim
        return tables + self.num_layers * (self.layer_matrix_size + norms) + self.hidden_dim

    def flops_per_token(self, seq_len: int) -> int:
        """Training FLOPs as Delphi counts them: three forward passes, with attention not halved for causality."""
        attention = seq_len * self.num_heads * (4 * self.head_dim + 3)
        return 3 * (self.num_layers * (2 * self.layer_matrix_size + attention) + 2 * self.hidden_dim * self.vocab_size)
