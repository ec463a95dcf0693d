"""Lays whole conversations into rows of one length."""

from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from marin_sft._errors import ChatError
from marin_sft._packing.bins import fill_bins


class Encoded(Protocol):
    @property
    def tokens(self) -> NDArray[np.integer]: ...
    @property
    def loss_weight(self) -> NDArray[np.floating]: ...


@dataclass(frozen=True, eq=False)
class PackedRows:
    """Arrays of `[rows, seq_len]`. Segments count from 0 in each row; padding has segment -1 and weight 0."""

    tokens: NDArray[np.int32]
    loss_weight: NDArray[np.float32]
    segment_ids: NDArray[np.int32]
    too_long: int
    unsupervised: int

    @property
    def dropped(self) -> int:
        """How many conversations were left out, for either reason."""
        return self.too_long + self.unsupervised

    @property
    def padding(self) -> float:
        """The share of positions that hold padding."""
        return float(np.mean(self.segment_ids < 0))


def pack(
    examples: Iterable[Encoded], seq_len: int, *, one_per_row: bool = False, pad_id: int = 0, seed: int = 0
) -> PackedRows:
    """Packs conversations into few rows, which come in an order shuffled by `seed`.

    A conversation is never cut. One that is longer than a row, or has nothing supervised, is dropped and counted.
    With `one_per_row`, each has a row of its own, in the order given.
    """
    kept, too_long, unsupervised = _select(examples, seq_len)
    lengths = [len(example.tokens) for example in kept]
    rows = [[index] for index in range(len(kept))] if one_per_row else assign_rows(lengths, seq_len, seed)
    tokens = np.full((len(rows), seq_len), pad_id, np.int32)
    loss_weight = np.zeros(tokens.shape, np.float32)
    segment_ids = np.full(tokens.shape, -1, np.int32)
    for row, indices in enumerate(rows):
        start = 0
        for segment, index in enumerate(indices):
            stop = start + lengths[index]
            tokens[row, start:stop] = kept[index].tokens
            loss_weight[row, start:stop] = kept[index].loss_weight
            segment_ids[row, start:stop] = segment
            start = stop
    return PackedRows(tokens, loss_weight, segment_ids, too_long, unsupervised)


def assign_rows(lengths: list[int], seq_len: int, seed: int) -> list[list[int]]:
    """Which conversations each row holds."""
    # Unlike Generator's, the stream of RandomState is the same in every release of NumPy.
    random = np.random.RandomState(seed % 2**32)
    by_length: dict[int, list[int]] = {}
    for index in random.permutation(len(lengths)).tolist():
        by_length.setdefault(lengths[index], []).append(index)
    bins = fill_bins(lengths, seq_len)
    return [[by_length[length].pop() for length in bins[index]] for index in random.permutation(len(bins))]


def _select(examples: Iterable[Encoded], seq_len: int) -> tuple[list[Encoded], int, int]:
    if not isinstance(seq_len, Integral) or seq_len < 1:
        raise ChatError(f"seq_len must be a positive whole number, not {seq_len!r}.")
    kept, long_lengths, unsupervised = [], [], 0
    for number, example in enumerate(examples, 1):
        shapes = np.shape(example.tokens), np.shape(example.loss_weight)
        if len(shapes[0]) != 1 or shapes[0] != shapes[1]:
            raise ChatError(f"Example {number} needs one weight for each token, but their shapes are {shapes}.")
        if not np.count_nonzero(example.loss_weight):
            unsupervised += 1
        elif len(example.tokens) > seq_len:
            long_lengths.append(len(example.tokens))
        else:
            kept.append(example)
    if kept:
        return kept, len(long_lengths), unsupervised
    remedy = f" The shortest needs a seq_len of {min(long_lengths):,}." if long_lengths else ""
    raise ChatError(
        f"No conversation is left to pack: {len(long_lengths):,} are longer than a row of {seq_len:,} tokens, "
        f"and {unsupervised:,} have no supervised token.{remedy}"
    )
