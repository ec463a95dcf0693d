"""Each token through the few SwiGLU experts that were chosen for it, at a cost that follows only their number.

The (token, expert) pairs are laid out by expert, and each expert's run is padded to whole tiles. A tile then needs
one expert's matrices, so the work is an ordinary batched product, of a size that is known when compiling.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from marin_train._kernels.matmul import product


def top_experts(odds: jax.Array, count: int) -> jax.Array:
    """The indices of the `count` highest entries along the last axis. `lax.top_k` sorts, which costs far more."""
    chosen, odds = [], lax.stop_gradient(odds)
    for _ in range(count):
        chosen.append(jnp.argmax(odds, axis=-1))
        odds = jnp.where(jax.nn.one_hot(chosen[-1], odds.shape[-1], dtype=bool), -jnp.inf, odds)
    return jnp.stack(chosen, axis=-1)


def experts(
    x: jax.Array, chosen: jax.Array, shares: jax.Array, gate: jax.Array, up: jax.Array, down: jax.Array, platform: str
) -> jax.Array:
    """Shapes and meaning as in `reference_experts`."""
    (tokens, active), count = chosen.shape, len(gate)
    tile = _tile_rows(tokens * active, count)
    slots, owners = _lay_out(chosen.ravel(), count, tile)
    pairs = jnp.full(len(owners) * tile, tokens * active).at[slots].set(jnp.arange(tokens * active))

    def project(rows: jax.Array, matrices: jax.Array) -> jax.Array:
        result: jax.Array = checkpoint_name(product("nti,nio->nto", rows, matrices[owners], platform), "matmul")
        return result

    rows = _move(jnp.repeat(x, active, axis=0), pairs, slots).reshape(len(owners), tile, -1)
    inner = (jax.nn.silu(project(rows, gate)) * project(rows, up)).astype(x.dtype)
    results = _move(project(inner, down).reshape(len(pairs), -1), slots, pairs)
    return jnp.sum(results.reshape(tokens, active, -1) * shares[..., None], axis=1)


def reference_experts(
    x: jax.Array, chosen: jax.Array, shares: jax.Array, gate: jax.Array, up: jax.Array, down: jax.Array
) -> jax.Array:
    """For each token of `x` [tokens, width], the float32 sum of its `chosen` experts' results, times its `shares`.

    `chosen` and `shares` are [tokens, active]; `gate` and `up` are [experts, width, inner]; `down` is the reverse.
    """
    x, gate, up, down = (array.astype(jnp.float32) for array in (x, gate, up, down))
    einsum = partial(jnp.einsum, precision="highest")
    inner = jax.nn.silu(einsum("td,edi->tei", x, gate)) * einsum("td,edi->tei", x, up)
    mixture = jnp.sum(jax.nn.one_hot(chosen, len(gate)) * shares[..., None], axis=1)
    return einsum("tei,eid->td", inner * mixture[..., None], down)


def _tile_rows(pairs: int, count: int) -> int:
    return min(512, max(8, 1 << (max(1, pairs // count // 2).bit_length() - 1)))


def _lay_out(chosen: jax.Array, count: int, tile: int) -> tuple[jax.Array, jax.Array]:
    """Each pair's row in the tiles, and each tile's expert."""
    is_chosen = jax.nn.one_hot(chosen, count, dtype=jnp.int32)
    so_far = jnp.cumsum(is_chosen, axis=0)
    tiles = -(-so_far[-1] // tile)
    ends = jnp.cumsum(tiles)
    slots = jnp.sum(is_chosen * (so_far - 1 + ((ends - tiles) * tile)[None]), axis=1)
    most_tiles = min(len(chosen), (len(chosen) + count * (tile - 1)) // tile)
    return slots, jnp.minimum(jnp.sum(jnp.arange(most_tiles)[:, None] >= ends[None], axis=1), count - 1)


@jax.custom_vjp
def _move(rows: jax.Array, sources: jax.Array, destinations: jax.Array) -> jax.Array:
    """`rows[sources]`, or zeros past their end. With the inverse at hand, the gradient needs no scatter."""
    return rows.at[sources].get(mode="fill", fill_value=0)


_move.defvjp(
    lambda rows, sources, destinations: (_move(rows, sources, destinations), (sources, destinations)),
    lambda saved, grad: (_move(grad, saved[1], saved[0]), None, None),
)
