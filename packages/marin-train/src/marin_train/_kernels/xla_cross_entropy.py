"""The head and its cross-entropy in plain XLA, a chunk of tokens at a time.

Gradients are taken in the forward pass, while a chunk's logits are at hand: three matrix products in place of four.
Inside, hidden states are [width, tokens] and logits are [vocab, tokens].
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from marin_train._kernels.matmul import left_transposed, product


def xla_cross_entropy(
    hidden: jax.Array,
    head: jax.Array,
    labels: jax.Array,
    weights: jax.Array,
    z_loss: jax.Array,
    platform: str,
    chunk: int | None = None,
    in_c: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """Shapes and meaning as in `reference_cross_entropy`."""
    dtype = hidden.dtype

    def results(losses: jax.Array, log_total: jax.Array, weights: jax.Array, z_loss: jax.Array) -> Any:
        return jnp.sum(weights * (losses + z_loss * log_total**2)), losses

    @jax.custom_vjp
    def fused(hidden: jax.Array, head: jax.Array, labels: jax.Array, weights: jax.Array, z_loss: jax.Array) -> Any:
        return results(*_losses(hidden, head, labels, platform, chunk), weights, z_loss)

    def forward(hidden: jax.Array, head: jax.Array, labels: jax.Array, weights: jax.Array, z_loss: jax.Array) -> Any:
        losses, log_total, *grads = _gradients(hidden, head, labels, weights, z_loss, platform, chunk, in_c)
        return results(losses, log_total, weights, z_loss), grads

    fused.defvjp(forward, lambda grads, d: (*((d[0] * grad).astype(dtype) for grad in grads), None, None, None))
    objective, losses = fused(hidden.T, head, labels, weights, z_loss)
    return objective, lax.stop_gradient(losses)


def _losses(
    hidden: jax.Array, head: jax.Array, labels: jax.Array, platform: str, chunk: int | None = None
) -> tuple[jax.Array, jax.Array]:
    """Each token's loss, and the log of its softmax denominator."""

    def visit(hidden: jax.Array, labels: jax.Array) -> Any:
        return None, _softmax(hidden, head, labels, platform)[:2]

    _, (losses, log_total) = _over_chunks(visit, None, chunk or chunk_tokens(len(head), platform), hidden, labels)
    return losses, log_total


def _gradients(
    hidden: jax.Array,
    head: jax.Array,
    labels: jax.Array,
    weights: jax.Array,
    z_loss: jax.Array,
    platform: str,
    chunk: int | None,
    in_c: bool,
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """What `_losses` gives, and the float32 gradients of the objective for `hidden` and `head`."""
    transposed_head = left_transposed(head, in_c)

    def visit(hidden: jax.Array, labels: jax.Array, weights: jax.Array) -> Any:
        losses, log_total, shares, total = _softmax(hidden, head, labels, platform)
        is_label = lax.broadcasted_iota(labels.dtype, shares.shape, 0) == labels[None]
        scale = weights * (1 + 2 * z_loss * log_total) / total
        d_logits = (shares * scale[None] - jnp.where(is_label, weights[None], 0)).astype(head.dtype)
        d_hidden = product("dv,vt->dt", transposed_head, d_logits, platform)
        if platform == "cpu":  # Or XLA folds the caller's transpose into this product, and has no fast kernel for it.
            d_hidden = lax.optimization_barrier(d_hidden)
        return product("vt,dt->vd", d_logits, hidden, platform), (losses, log_total, d_hidden)

    size = chunk or chunk_tokens(len(head), platform)
    d_head, (losses, log_total, d_hidden) = _over_chunks(visit, jnp.zeros(head.shape), size, hidden, labels, weights)
    return losses, log_total, d_hidden, d_head


def _softmax(hidden: jax.Array, head: jax.Array, labels: jax.Array, platform: str) -> tuple[jax.Array, ...]:
    logits = product("vd,dt->vt", head, hidden, platform)
    peak = logits.max(axis=0)
    shares = jnp.exp(logits - peak[None])
    total = shares.sum(axis=0)
    log_total = peak + jnp.log(total)
    chosen = jnp.take_along_axis(logits, labels[None], axis=0, mode="promise_in_bounds")[0]
    return log_total - chosen, log_total, shares, total


def chunk_tokens(vocab_size: int, platform: str) -> int:
    """Each chunk also reads and writes the head's whole gradient, so chunks cannot be very short."""
    return max(512, (1 << (23 if platform == "cpu" else 29)) // vocab_size // 128 * 128)


def _over_chunks(visit: Callable[..., Any], zero: Any, most: int, *arrays: jax.Array) -> Any:
    """Sum the first of `visit`'s results and join the second, over chunks of the arrays' last axis."""
    tokens = arrays[0].shape[-1]
    if tokens <= most:
        return visit(*arrays)
    count = -(-tokens // most)
    size = min(most, -(-tokens // (128 * count)) * 128)

    def split(x: jax.Array) -> jax.Array:
        padded = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, count * size - tokens)])
        return jnp.moveaxis(padded.reshape(*x.shape[:-1], count, size), -2, 0)

    def step(total: Any, chunks: list[jax.Array]) -> Any:
        part, outputs = visit(*chunks)
        return jax.tree.map(jnp.add, total, part), outputs

    total, outputs = lax.scan(step, zero, [split(x) for x in arrays])
    return total, [jnp.moveaxis(x, 0, -2).reshape(*x.shape[1:-1], -1)[..., :tokens] for x in outputs]
