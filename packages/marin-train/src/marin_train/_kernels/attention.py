"""Causal attention that stops at segment boundaries."""

import logging

import jax
import jax.numpy as jnp

from marin_train._kernels.xla_attention import xla_attention

logger = logging.getLogger(__name__)


def attention(q: jax.Array, k: jax.Array, v: jax.Array, segment_ids: jax.Array, platform: str) -> jax.Array:
    """Shapes and meaning as in `reference_attention`. It runs on one device's rows and heads."""
    # Imported on demand: Pallas is slow to import, and a CPU never needs it.
    if platform == "tpu":
        from marin_train._kernels.tpu_attention import tpu_attention, tpu_attention_supports

        if tpu_attention_supports(q, k):
            logger.info("Attention over %s: Splash", q.shape)
            return tpu_attention(q, k, v, segment_ids)
    if platform == "gpu":
        from marin_train._kernels.gpu_attention import gpu_attention, gpu_attention_supports

        if gpu_attention_supports(q, k):
            logger.info("Attention over %s: the fused GPU kernel", q.shape)
            return gpu_attention(q, k, v, segment_ids)
    logger.info(
        "Attention over %s: XLA in blocks, as %s has no fused kernel for %s of this shape", q.shape, platform, q.dtype
    )
    return xla_attention(q, k, v, segment_ids, platform)


def reference_attention(q: jax.Array, k: jax.Array, v: jax.Array, segment_ids: jax.Array) -> jax.Array:
    """Each position attends to itself and to the earlier positions with its segment id.

    `q` and the result are [batch, seq, heads, head_dim]; `k` and `v` are [batch, seq, kv_heads, head_dim];
    `segment_ids` is [batch, seq]. Head h reads key head h // (heads / kv_heads).
    """
    _, seq, heads, head_dim = q.shape
    k, v = (jnp.repeat(x.astype(jnp.float32), heads // x.shape[2], axis=2) for x in (k, v))
    scores = jnp.einsum("bqhd,bkhd->bhqk", q.astype(jnp.float32), k, precision="highest") * head_dim**-0.5
    visible = (segment_ids[:, :, None] == segment_ids[:, None, :]) & jnp.tri(seq, dtype=bool)[None]
    shares = jax.nn.softmax(jnp.where(visible[:, None], scores, -jnp.inf), axis=-1)
    return jnp.einsum("bhqk,bkhd->bqhd", shares, v, precision="highest").astype(q.dtype)
