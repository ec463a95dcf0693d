"""The output head and its cross-entropy as one operation, so that the full logits never exist."""

import logging

import jax
import jax.numpy as jnp

from marin_train._kernels.xla_cross_entropy import xla_cross_entropy

logger = logging.getLogger(__name__)


def cross_entropy(
    hidden: jax.Array, head: jax.Array, labels: jax.Array, weights: jax.Array, z_loss: jax.Array, platform: str
) -> tuple[jax.Array, jax.Array]:
    """Shapes and meaning as in `reference_cross_entropy`. It runs on one device's tokens, with the whole head."""
    if platform == "tpu":
        from marin_train._kernels.tpu_cross_entropy import tpu_cross_entropy  # Pallas is slow to import.

        logger.info("Cross-entropy over %s: the Pallas TPU kernel", head.shape)
        return tpu_cross_entropy(hidden, head, labels, weights, z_loss)
    logger.info("Cross-entropy over %s: XLA in chunks", head.shape)
    return xla_cross_entropy(hidden, head, labels, weights, z_loss, platform)


def reference_cross_entropy(
    hidden: jax.Array, head: jax.Array, labels: jax.Array, weights: jax.Array, z_loss: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The objective `sum(weights * (losses + z_loss * logsumexp**2))`, and the unweighted losses, both float32.

    `hidden` is [tokens, width] and `head` is [vocab, width], in one dtype; `labels` and `weights` are [tokens].
    Only the objective has gradients, and only for `hidden` and `head`.
    """
    logits = jnp.einsum("td,vd->tv", hidden.astype(jnp.float32), head.astype(jnp.float32), precision="highest")
    log_total = jax.nn.logsumexp(logits, axis=-1)
    losses = log_total - jnp.take_along_axis(logits, labels[:, None], axis=-1)[:, 0]
    return jnp.sum(weights * (losses + z_loss * log_total**2)), jax.lax.stop_gradient(losses)
