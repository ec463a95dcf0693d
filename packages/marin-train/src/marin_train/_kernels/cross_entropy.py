"""The output head and its cross-entropy as one operation, so that the full logits never exist."""

from functools import partial

from marin_train._kernels.choice import Kernel
from marin_train._kernels.xla_cross_entropy import chunk_tokens, xla_cross_entropy


def choose_cross_entropy(platform: str, in_c: bool = False) -> Kernel:
    """Shapes and meaning as in `reference_cross_entropy`. It runs on one device's tokens, with the whole head."""
    if platform == "tpu":
        from marin_train._kernels.tpu_cross_entropy import tpu_cross_entropy  # Pallas is slow to import.

        return Kernel("Pallas", tpu_cross_entropy)
    return Kernel("XLA in chunks", partial(xla_cross_entropy, platform=platform, in_c=in_c))


def cross_entropy_bytes(tokens: int, vocab_size: int, itemsize: int, platform: str) -> int:
    """The scratch memory for the part of the logits, and of their gradient, that exists at one time."""
    if platform == "tpu":
        from marin_train._kernels.tpu_cross_entropy import Tiling

        return tokens * min(vocab_size, Tiling().slab) * itemsize
    return min(tokens, chunk_tokens(vocab_size, platform)) * vocab_size * (4 + itemsize)
