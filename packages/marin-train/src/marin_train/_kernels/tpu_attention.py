"""Causal attention with segments and grouped queries, on JAX's Splash kernel for TPUs."""

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu import splash_attention as splash

_LANES = 128


def tpu_attention_supports(q: jax.Array, k: jax.Array) -> bool:
    """Splash has no exact float32 products, and short rows would be mostly padding."""
    _, seq, _, head_dim = q.shape
    return q.dtype == k.dtype == jnp.bfloat16 and seq >= _LANES and head_dim <= 256


def tpu_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, segment_ids: jax.Array, *, interpret: bool = False
) -> jax.Array:
    """Shapes and meaning as in `reference_attention`, for any length."""
    _, seq, heads, head_dim = q.shape
    padding = -seq % _LANES  # It comes last, so causality hides it.
    length = seq + padding
    block = next(size for size in (512, 256, _LANES) if length % size == 0)
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([splash.CausalMask((length, length))] * heads),
        # The fused backward kernel is left off: it holds a copy of the queries' gradient for each block of keys.
        block_sizes=splash.BlockSizes(
            block_q=block, block_kv=block, block_q_dkv=block, block_kv_dkv=block, block_q_dq=block, block_kv_dq=block
        ),
        interpret=interpret,
    )
    q = (q.astype(jnp.float32) * head_dim**-0.5).astype(q.dtype)
    q, k, v = (jnp.pad(x.swapaxes(1, 2), ((0, 0), (0, 0), (0, padding), (0, 0))) for x in (q, k, v))
    ids = jnp.pad(segment_ids.astype(jnp.int32), ((0, 0), (0, padding)))
    attended: jax.Array = jax.vmap(kernel)(q, k, v, splash.SegmentIds(ids, ids))
    return attended[:, :, :seq].swapaxes(1, 2)
