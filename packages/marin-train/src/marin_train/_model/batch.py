"""Rows as the compiled programs see them."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
from jax import lax

Total = TypeVar("Total")


class Batch(NamedTuple):
    """Shifted: position t reads `tokens[t]` and predicts `labels[t]`, with `weights[t]`."""

    tokens: Any
    labels: Any
    weights: Any
    segment_ids: Any


def item(index: Any, stacked: jax.Array) -> jax.Array:
    """One step's part of an array that holds a whole call's."""
    part: jax.Array = lax.dynamic_index_in_dim(stacked, index, keepdims=False, allow_negative_indices=False)
    return part


def fold_microbatches(add: Callable[[Total, Batch], Total], total: Total, batch: Batch, rows: int) -> Total:
    """Add a batch of [rows, seq] to `total`, `rows` rows at a time."""
    if len(batch.tokens) == rows:
        return add(total, batch)
    microbatches = jax.tree.map(lambda x: x.reshape(-1, rows, x.shape[1]), batch)
    return lax.scan(lambda total, microbatch: (add(total, microbatch), None), total, microbatches)[0]
