"""The output head and its cross-entropy as one operation, so that the full logits never exist."""

from functools import partial

import jax

from marin_train._kernels.choice import Kernel
from marin_train._kernels.xla_cross_entropy import chunk_tokens, xla_cross_entropy


def cross_entropy(
    hidden: jax.Array, head: jax.Array, labels: jax.Array, weights: jax.Array, z_loss: jax.Array, platform: str
) -> tuple[jax.Array, jax.Array]:
    """Shapes and meaning as in `reference_cross_entropy`. It runs on one device's tokens, with the whole head."""
    objective, losses = choose_cross_entropy(platform).run(hidden, head, labels, weights, z_loss)
    return objective, losses


def choose_cross_entropy(platform: str) -> Kernel:
    if platform == "tpu":
        from marin_train._kernels.tpu_cross_entropy import tpu_cross_entropy  # Pallas is slow to import.

        return Kernel("Pallas", tpu_cross_entropy)
    return Kernel("XLA in chunks", partial(xla_cross_entropy, platform=platform))


def cross_entropy_bytes(tokens: int, vocab_size: int, itemsize: int, platform: str) -> int:
    """The scratch memory for the part of the logits, and of their gradient, that exists at one time."""
    if platform == "tpu":
        from marin_train._kernels.tpu_cross_entropy import Tiling

        return tokens * min(vocab_size, Tiling().slab) * itemsize
    return min(tokens, chunk_tokens(vocab_size, platform)) * vocab_size * (4 + itemsize)
