"""A Pallas TPU kernel for the output head and its cross-entropy.

Logits exist only as one [vocab block, token block] tile in VMEM, which is summed over blocks of the width, so
the kernel's memory does not depend on the model. Tokens lie along the lanes: a value for each token is then a dense
row, and reducing over the vocabulary crosses no lanes.

The forward pass folds each tile into a running logsumexp. The backward pass recomputes the tiles for one slab of
the vocabulary at a time, writes their gradient in the compute dtype, and leaves two plain products to XLA.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from marin_train._kernels.matmul import product

Ref = Any  # A block in VMEM.
Pair = tuple[jax.Array, jax.Array]

_LANES = 128
_STRIP = 128  # Rows of a tile that are worked on at once, which bounds the temporaries in VMEM.


@dataclass(frozen=True)
class Tiling:
    """Upper limits, each a multiple of 128. The defaults fit the 16 MiB of VMEM on a v4 core, in bfloat16."""

    tokens: int = 1024
    vocab: int = 1024
    width: int = 512
    slab: int = 8192
    """The backward pass holds [slab, all tokens] in HBM."""


def tpu_cross_entropy(
    hidden: jax.Array,
    head: jax.Array,
    labels: jax.Array,
    weights: jax.Array,
    z_loss: jax.Array,
    *,
    tiling: Tiling | None = None,
    interpret: bool = False,
) -> Pair:
    """Shapes and meaning as in `reference_cross_entropy`, for any sizes."""
    tiling = tiling or (Tiling() if hidden.dtype.itemsize == 2 else Tiling(tokens=512, vocab=512))
    # A block that overhangs the tokens or the vocabulary reads rubbish that can be left out afterwards. One that
    # overhung the width would add it to every logit.
    hidden, head = (jnp.pad(x, ((0, 0), (0, -x.shape[1] % _LANES))) for x in (hidden, head))
    log_total, label_logit = _statistics(hidden, head, labels.astype(jnp.int32), tiling, interpret)
    losses = log_total - label_logit
    return jnp.sum(weights * (losses + z_loss * log_total**2)), lax.stop_gradient(losses)


@partial(jax.custom_vjp, nondiff_argnums=(3, 4))
def _statistics(hidden: jax.Array, head: jax.Array, labels: jax.Array, tiling: Tiling, interpret: bool) -> Pair:
    """For each token, the logsumexp of its logits and the logit of its label."""
    grid = _Grid(hidden, head, tiling, interpret)
    row = jax.ShapeDtypeStruct((1, len(hidden)), jnp.float32)
    peak, total, label_logit = grid.call(
        partial(_forward_kernel, vocab_size=len(head)), "cross_entropy", [labels], [row] * 3, [grid.row] * 3
    )
    return (peak + jnp.log(total))[0], label_logit[0]


def _forward_kernel(
    hidden: Ref, head: Ref, labels: Ref, peak: Ref, total: Ref, label_logit: Ref, tile: Ref, *, vocab_size: int
) -> None:
    @pl.when((pl.program_id(1) == 0) & (pl.program_id(2) == 0))
    def start() -> None:
        peak[...] = jnp.full_like(peak, -jnp.inf)
        total[...] = jnp.zeros_like(total)
        label_logit[...] = jnp.zeros_like(label_logit)

    def fold(rows: Any, ids: jax.Array) -> None:
        logits = jnp.where(ids < vocab_size, tile[rows, :], -jnp.inf)
        new_peak = jnp.maximum(peak[...], logits.max(axis=0, keepdims=True))
        total[...] = total[...] * jnp.exp(peak[...] - new_peak) + jnp.exp(logits - new_peak).sum(axis=0, keepdims=True)
        peak[...] = new_peak
        label_logit[...] += jnp.where(ids == labels[...], logits, 0.0).sum(axis=0, keepdims=True)

    _sum_tile(hidden, head, tile, then=fold)


def _statistics_forward(
    hidden: jax.Array, head: jax.Array, labels: jax.Array, tiling: Tiling, interpret: bool
) -> tuple[Pair, tuple[jax.Array, ...]]:
    log_total, label_logit = _statistics(hidden, head, labels, tiling, interpret)
    return (log_total, label_logit), (hidden, head, labels, log_total)


def _statistics_backward(
    tiling: Tiling, interpret: bool, saved: tuple[jax.Array, ...], grads: Pair
) -> tuple[jax.Array, jax.Array, None]:
    hidden, head, labels, log_total = saved

    def add_slab(start: Any, size: int, sums: Pair) -> Pair:
        slab = lax.dynamic_slice_in_dim(head, start, size)
        grid = _Grid(hidden, slab, tiling, interpret)
        out = jax.ShapeDtypeStruct((size, len(hidden)), hidden.dtype)
        rows = [labels - start, log_total, *grads]
        (logits_grad,) = grid.call(_backward_kernel, "cross_entropy_gradient", rows, [out], [grid.tile])
        slab_grad = product("vt,td->vd", logits_grad, hidden, "tpu").astype(head.dtype)
        return (
            sums[0] + product("vt,vd->td", logits_grad, slab, "tpu"),
            lax.dynamic_update_slice_in_dim(sums[1], slab_grad, start, axis=0),
        )

    slabs, rest = divmod(len(head), tiling.slab)
    sums = jnp.zeros(hidden.shape, jnp.float32), jnp.zeros_like(head)
    if slabs:
        sums = lax.fori_loop(0, slabs, lambda i, sums: add_slab(i * tiling.slab, tiling.slab, sums), sums)
    if rest:
        sums = add_slab(slabs * tiling.slab, rest, sums)
    return sums[0].astype(hidden.dtype), sums[1], None


_statistics.defvjp(_statistics_forward, _statistics_backward)


def _backward_kernel(
    hidden: Ref, head: Ref, labels: Ref, log_total: Ref, total_grad: Ref, label_grad: Ref, out: Ref, tile: Ref
) -> None:
    def write(rows: Any, ids: jax.Array) -> None:
        shares = jnp.exp(tile[rows, :] - log_total[...])
        grad = shares * total_grad[...] + jnp.where(ids == labels[...], label_grad[...], 0.0)
        out[rows, :] = grad.astype(out.dtype)

    _sum_tile(hidden, head, tile, then=write)


def _sum_tile(hidden: Ref, head: Ref, tile: Ref, then: Callable[[Any, jax.Array], None]) -> None:
    """Adds one block of the width to the tile. After the last, calls `then(rows, token ids)` for each strip."""
    first_id, part = pl.program_id(1) * tile.shape[0], pl.program_id(2)

    @pl.when(part == 0)
    def clear() -> None:
        tile[...] = jnp.zeros_like(tile)

    precision = lax.Precision.HIGHEST if head.dtype == jnp.float32 else lax.Precision.DEFAULT
    tile[...] += lax.dot_general(head[...], hidden[...], (((1,), (1,)), ((), ())), precision, jnp.float32)

    def strip(index: jax.Array, _: None) -> None:
        start = pl.multiple_of(index * _STRIP, _STRIP)
        then(pl.ds(start, _STRIP), first_id + start + lax.broadcasted_iota(jnp.int32, (_STRIP, tile.shape[1]), 0))

    pl.when(part == pl.num_programs(2) - 1)(lambda: lax.fori_loop(0, tile.shape[0] // _STRIP, strip, None))


class _Grid:
    """The steps (token block, vocabulary block, width block) that cover one product of `head` and `hidden`."""

    def __init__(self, hidden: jax.Array, head: jax.Array, tiling: Tiling, interpret: bool) -> None:
        self._operands, self._interpret = (hidden, head), interpret
        (tokens, width), vocab = hidden.shape, len(head)
        token_block = min(tiling.tokens, tokens + -tokens % _LANES)
        vocab_block = min(tiling.vocab, vocab + -vocab % _LANES)
        width_block = next(size for size in range(tiling.width, 0, -_LANES) if width % size == 0)
        self._steps = pl.cdiv(tokens, token_block), pl.cdiv(vocab, vocab_block), width // width_block
        self._operand_specs = [
            pl.BlockSpec((token_block, width_block), lambda t, v, w: (t, w)),
            pl.BlockSpec((vocab_block, width_block), lambda t, v, w: (v, w)),
        ]
        self._scratch = pltpu.VMEM((vocab_block, token_block), jnp.float32)
        self.row = pl.BlockSpec((1, token_block), lambda t, v, w: (0, t))
        self.tile = pl.BlockSpec((vocab_block, token_block), lambda t, v, w: (v, t))

    def call(
        self, kernel: Callable[..., None], name: str, rows: list[jax.Array], outputs: list[Any], specs: list[Any]
    ) -> Any:
        """Runs `kernel(hidden, head, *rows, *outputs, tile)`, where each of `rows` has one value for each token."""
        return pl.pallas_call(
            kernel,
            out_shape=outputs,
            grid=self._steps,
            in_specs=self._operand_specs + [self.row] * len(rows),
            out_specs=specs,
            scratch_shapes=[self._scratch],
            # The two cores of a v4 or v5p chip take different tokens, so they never write to one block.
            compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "arbitrary", "arbitrary")),
            interpret=self._interpret,
            name=name,
        )(*self._operands, *(row[None] for row in rows))
