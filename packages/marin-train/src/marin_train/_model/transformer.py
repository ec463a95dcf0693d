"""The decoder: its weights and its forward pass."""

from collections.abc import Callable
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from numpy.typing import ArrayLike

from marin_train._errors import TrainError
from marin_train._kernels.attention import attention
from marin_train._kernels.matmul import matmul, product
from marin_train._model.compute import Compute
from marin_train._model.config import ModelConfig
from marin_train._model.rope import Rotation, rotate


def rms_norm(x: jax.Array, weight: jax.Array, eps: float) -> jax.Array:
    x = x.astype(jnp.float32)
    scale = lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + eps)
    return x * scale * lax.broadcast_to_rank(weight.astype(jnp.float32), x.ndim)


@final
class Layer(eqx.Module):
    """One block. In a `Transformer` every array has a further leading axis, over the layers."""

    attention_norm: jax.Array  # [hidden]
    query: jax.Array  # [hidden, heads * head_dim]
    key: jax.Array  # [hidden, kv_heads * head_dim]
    value: jax.Array  # [hidden, kv_heads * head_dim]
    query_norm: jax.Array | None  # [head_dim]
    key_norm: jax.Array | None  # [head_dim]
    output: jax.Array  # [heads * head_dim, hidden]
    mlp_norm: jax.Array  # [hidden]
    gate: jax.Array  # [hidden, mlp]
    up: jax.Array  # [hidden, mlp]
    down: jax.Array  # [mlp, hidden]

    def before_attention(
        self, x: jax.Array, rotation: Rotation, config: ModelConfig, compute: Compute
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """From the residual stream [batch, seq, hidden] to queries, keys and values [batch, seq, heads, head_dim]."""
        x = compute.enter_block(rms_norm(x, self.attention_norm, config.norm_eps))
        q, k, v = (
            _project(x, weight, 0, compute).reshape(*x.shape[:2], -1, config.head_dim)
            for weight in (self.query, self.key, self.value)
        )
        if self.query_norm is not None and self.key_norm is not None:
            q, k = rms_norm(q, self.query_norm, config.norm_eps), rms_norm(k, self.key_norm, config.norm_eps)
        q, k = (rotate(part.astype(jnp.float32), rotation).astype(compute.dtype) for part in (q, k))
        return q, k, v

    def after_attention(self, x: jax.Array, attended: jax.Array, config: ModelConfig, compute: Compute) -> jax.Array:
        """Add attention's result [batch, seq, heads, head_dim] to the residual stream, and then the MLP's."""
        x += compute.leave_block(_project(attended.reshape(*attended.shape[:2], -1), self.output, 1, compute))
        normed = compute.enter_block(rms_norm(x, self.mlp_norm, config.norm_eps))
        gate, up = (_project(normed, weight, 0, compute).astype(jnp.float32) for weight in (self.gate, self.up))
        return x + compute.leave_block(_project((jax.nn.silu(gate) * up).astype(compute.dtype), self.down, 1, compute))


def _project(x: jax.Array, weight: jax.Array, hidden_axis: int, compute: Compute) -> jax.Array:
    result: jax.Array = checkpoint_name(matmul(x, compute.weight(weight, hidden_axis), compute.platform), "matmul")
    return result


@final
class Transformer(eqx.Module):
    """A Qwen3 or Llama decoder. Call it on tokens [batch, seq] for float32 logits [batch, seq, vocab]."""

    config: ModelConfig = eqx.field(static=True)
    embedding: jax.Array  # [vocab, hidden]
    layers: Layer
    final_norm: jax.Array  # [hidden]
    head: jax.Array | None  # [vocab, hidden]; None where the embedding serves as the head

    @property
    def output_head(self) -> jax.Array:
        return self.embedding if self.head is None else self.head

    def __call__(self, tokens: ArrayLike, segment_ids: ArrayLike | None = None) -> jax.Array:
        """Products run in the dtype of the weights. Attention stays inside runs of equal `segment_ids`."""
        ids = tokens if isinstance(tokens, jax.core.Tracer) else check_tokens(tokens, self.config.vocab_size)
        segments = np.zeros(np.shape(ids), np.int32) if segment_ids is None else jnp.asarray(segment_ids)
        if segments.shape != np.shape(ids):
            raise TrainError(f"segment_ids have shape {segments.shape}, but the tokens have {np.shape(ids)}.")
        logits: jax.Array = _logits(self, ids, segments)
        return logits

    def hidden_states(self, tokens: jax.Array, segment_ids: jax.Array, compute: Compute) -> jax.Array:
        """What the head reads, in the compute dtype: [batch, this device's positions, hidden]."""
        config = self.config
        rotation = config.rope.rotation(np.arange(tokens.shape[1])[None], config.head_dim)

        def block(x: jax.Array, layer: Layer) -> tuple[jax.Array, None]:
            q, k, v = layer.before_attention(x, rotation, config, compute)
            return layer.after_attention(x, attention(q, k, v, segment_ids, compute.platform), config, compute), None

        if compute.remat != "none":
            kept = jax.checkpoint_policies.save_only_these_names(*["matmul"] * (compute.remat == "matmuls"))
            block = jax.checkpoint(block, policy=kept, prevent_cse=False)
        # The table is gathered in float32, or a frequent token's gradient would be summed in bfloat16.
        table = Compute(fsdp=compute.fsdp).weight(self.embedding, 1)
        x, _ = lax.scan(block, table[compute.own_positions(tokens)], self.layers)
        return rms_norm(x, self.final_norm, config.norm_eps).astype(compute.dtype)


@jax.jit
def _logits(model: Transformer, tokens: jax.Array, segment_ids: jax.Array) -> jax.Array:
    compute = Compute(model.embedding.dtype.name, jax.default_backend())
    hidden = model.hidden_states(tokens, segment_ids, compute)
    return product("bsd,vd->bsv", hidden, model.output_head, compute.platform)


def check_tokens(tokens: ArrayLike, vocab_size: int) -> np.ndarray[Any, np.dtype[np.int32]]:
    """XLA clamps an index that is out of range, so a wrong id would otherwise pass as another token."""
    ids = np.asarray(tokens)
    if ids.ndim != 2 or ids.dtype.kind not in "iu" or not ids.size:
        raise TrainError(f"Tokens must be integers of shape [batch, seq], not {ids.dtype} of shape {ids.shape}.")
    if ids.min() < 0 or ids.max() >= vocab_size:
        bad = ids.min() if ids.min() < 0 else ids.max()
        raise TrainError(f"Token id {bad} is outside the model's vocabulary of {vocab_size}. Check the tokenizer.")
    return ids.astype(np.int32, copy=False)


def build_model(config: ModelConfig, make: Callable[[str, tuple[int, ...]], Any]) -> Transformer:
    """A model-shaped tree whose leaves are `make(field name, shape)`: weights, their shardings or their roles."""
    hidden, mlp = config.hidden_dim, config.mlp_dim
    queries, keys = config.num_heads * config.head_dim, config.kv_heads * config.head_dim

    def stacked(name: str, *shape: int) -> Any:
        return make(name, (config.num_layers, *shape))

    return Transformer(
        config=config,
        embedding=make("embedding", (config.vocab_size, hidden)),
        layers=Layer(
            attention_norm=stacked("attention_norm", hidden),
            query=stacked("query", hidden, queries),
            key=stacked("key", hidden, keys),
            value=stacked("value", hidden, keys),
            query_norm=stacked("query_norm", config.head_dim) if config.qk_norm else None,
            key_norm=stacked("key_norm", config.head_dim) if config.qk_norm else None,
            output=stacked("output", queries, hidden),
            mlp_norm=stacked("mlp_norm", hidden),
            gate=stacked("gate", hidden, mlp),
            up=stacked("up", hidden, mlp),
            down=stacked("down", mlp, hidden),
        ),
        final_norm=make("final_norm", (hidden,)),
        head=None if config.tie_embeddings else make("head", (config.vocab_size, hidden)),
    )


def role(name: str) -> str:
    """What the weight in a field is: "embedding", "norm" or "matrix". Its rank cannot tell, as layers are stacked."""
    return "embedding" if name == "embedding" else "norm" if name.endswith("_norm") else "matrix"
