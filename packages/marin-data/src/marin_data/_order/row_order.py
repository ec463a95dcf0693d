"""The whole row order: for each position in the stream, a source and one of its rows."""

from collections.abc import Mapping
from functools import lru_cache

import numpy as np

from marin_data._hashing import hash_to_int
from marin_data._order.interleave import Interleave, Positions
from marin_data._order.shuffle import Shuffle, shuffled_rows

# The arithmetic takes about as long for a few rows as for a few thousand, so it is done for a span at a time.
_SPAN = 8192


class RowOrder:
    def __init__(self, interleave: Interleave, sizes: Mapping[str, int], shuffle: Shuffle, seed: int) -> None:
        self._interleave = interleave
        self._shuffle = shuffle
        self._numbers = {name: number for number, name in enumerate(sizes)}
        self._sizes = np.array(list(sizes.values()), np.uint64)
        self._keys = np.array([hash_to_int([seed, name]) for name in sizes], np.uint64)
        self._span = lru_cache(maxsize=4)(self._compute_span)

    def between(self, start: int, stop: int) -> tuple[Positions, Positions]:
        """For each position, the source as an index into `sizes`, and the row of that source."""
        first = start // _SPAN
        spans = [self._span(span) for span in range(first, max(first, (stop - 1) // _SPAN) + 1)]
        order = spans[0] if len(spans) == 1 else np.concatenate(spans, axis=1)
        sources, rows = order[:, start - first * _SPAN : stop - first * _SPAN]
        return sources, rows

    def _compute_span(self, span: int) -> Positions:
        sources, draws = np.empty(_SPAN, np.int64), np.empty(_SPAN, np.uint64)
        for name, first_draw, positions in self._interleave.deal(span * _SPAN, (span + 1) * _SPAN):
            sources[positions] = self._numbers[name]
            draws[positions] = np.arange(first_draw, first_draw + len(positions))
        rows = shuffled_rows(self._shuffle, draws, self._sizes[sources], self._keys[sources])
        return np.stack([sources, rows.astype(np.int64)])
