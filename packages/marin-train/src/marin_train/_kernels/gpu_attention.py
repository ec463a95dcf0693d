"""Causal attention with segments on cuDNN's fused kernel.

cuDNN takes segments only as a square mask or, from Hopper on, with a fixed bound on their number. So they are written
into the heads instead, and the kernel is the plain causal one. Each key gains the bits of its segment's number and
their complements; each query gains a large negative weight on the entries that its own segment leaves at zero.
Inside a segment every added product is exactly zero. Across segments at least one is the large weight.
"""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

logger = logging.getLogger(__name__)

_APART = -(2.0**20)  # Far below any real score, and small enough that float32 still subtracts it cleanly.


def gpu_attention_supports(q: jax.Array, k: jax.Array) -> bool:
    """Which head sizes cuDNN takes depends on the card and on its version, so a small case is tried, once."""
    _, seq, heads, head_dim = q.shape
    if q.dtype != jnp.bfloat16 or seq % 64:
        return False
    # JAX traces per thread, so on another thread the trial really runs, though the caller is being traced.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_works, head_dim, _bits(seq), heads // k.shape[2], "cudnn").result()


def gpu_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    segment_ids: jax.Array,
    *,
    implementation: Literal["cudnn", "xla"] = "cudnn",
    bits: int | None = None,
) -> jax.Array:
    """Shapes and meaning as in `reference_attention`, where each segment is one unbroken run."""
    _, seq, _, head_dim = q.shape
    numbers = jnp.cumsum(jnp.diff(segment_ids, axis=1, prepend=segment_ids[:, :1]) != 0, axis=1, dtype=jnp.int32)
    digits = (numbers[:, :, None, None] >> np.arange(bits or _bits(seq), dtype=np.int32)[None, None, None]) & 1
    code = jnp.concatenate([digits, 1 - digits], axis=-1).astype(q.dtype)

    def widen(x: jax.Array, extra: jax.Array) -> jax.Array:
        x = jnp.concatenate([x, jnp.broadcast_to(extra, (*x.shape[:3], extra.shape[3]))], axis=-1)
        return jnp.pad(x, ((0, 0), (0, 0), (0, 0), (0, -x.shape[3] % 32)))

    attended = jax.nn.dot_product_attention(
        widen(q, _APART * (1 - code)),
        widen(k, code),
        widen(v, jnp.zeros_like(code)),
        scale=head_dim**-0.5,
        is_causal=True,
        implementation=implementation,
    )
    return attended[..., :head_dim]


def _bits(seq: int) -> int:
    return max(1, (seq - 1).bit_length())


@cache
def _works(head_dim: int, bits: int, group: int, implementation: Literal["cudnn", "xla"]) -> bool:
    from marin_train._kernels.attention import reference_attention  # That module imports this one.

    random = np.random.default_rng(0)
    q, k, v = (random.normal(size=(1, 256, heads, head_dim)).astype(jnp.bfloat16) for heads in (2 * group, 2, 2))
    segments = (np.arange(256, dtype=np.int32) // 150)[None]

    def results(attend: Callable[..., jax.Array]) -> NDArray[np.float32]:
        attended, pull_back = jax.vjp(jax.jit(lambda *qkv: attend(*qkv, segments)), q, k, v)
        return np.concatenate([np.asarray(x, np.float32).ravel() for x in (attended, *pull_back(q))])

    expected = results(reference_attention)
    try:
        fused = results(partial(gpu_attention, implementation=implementation, bits=bits))
    except (RuntimeError, ValueError) as error:
        logger.warning(
            "cuDNN's attention is not available for heads of %d, so a slower form is used: %s", head_dim, error
        )
        return False
    if not np.linalg.norm(fused - expected) < 0.03 * np.linalg.norm(expected):
        logger.warning("cuDNN's attention disagrees with the reference, so a slower form is used.")
        return False
    return True
