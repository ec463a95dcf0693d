"""Attention in C, which keeps a row's scores in the processor's cache and skips all those above the diagonal."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from marin_train._kernels.cpu.library import LANES, kernel


def c_attention(q: jax.Array, k: jax.Array, v: jax.Array, segment_ids: jax.Array) -> jax.Array:
    """Shapes and meaning as in `reference_attention`, in float32, for heads of a multiple of `LANES`."""
    batch, seq, heads, _ = q.shape
    k, v = (jnp.broadcast_to(jnp.repeat(x, heads // x.shape[2], axis=2), q.shape) for x in (k, v))
    segment_ids = jnp.broadcast_to(segment_ids, (batch, seq)).astype(jnp.int32)
    # Padding comes last, so causality hides it.
    padded = (jnp.pad(x, [(0, 0), (0, -seq % LANES)] + [(0, 0)] * (x.ndim - 2)) for x in (q, k, v, segment_ids))
    attended: jax.Array = _attend(*padded)
    return attended[:, :seq]


def _forward(q: jax.Array, *others: jax.Array) -> tuple[jax.Array, Any]:
    batch, seq, heads, head_dim = q.shape
    softmax = jax.ShapeDtypeStruct((batch, heads, seq), q.dtype)
    results = kernel("attention.c", "attention", q, softmax, softmax, HEAD_DIM=head_dim)(q, *others)
    results = [checkpoint_name(x, "attention") for x in results]
    return results[0], (q, *others, *results)


def _backward(saved: Any, d_out: jax.Array) -> tuple[jax.Array | None, ...]:
    return *kernel("attention.c", "attention_backward", *saved[:3], HEAD_DIM=d_out.shape[-1])(*saved, d_out), None


_attend = jax.custom_vjp(lambda *inputs: _forward(*inputs)[0])
_attend.defvjp(_forward, _backward)
