"""Tells the documents that overlap given texts, such as a task's items."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from marin_data._leaks.passages import BOILERPLATE_ITEMS, STRIDE, Passages, PassageSet, compact, fold


class Against:
    def __init__(self, groups: Iterable[Sequence[bytes]]) -> None:
        """Each group is one task or source. What several of its texts share is boilerplate, and is not looked for."""
        hashes, owners, texts = [np.empty(0, np.uint64)], [np.empty(0, np.int64)], 0
        for group in groups:
            passages = Passages([compact(fold(text)) for text in group])
            is_own = passages.holders < BOILERPLATE_ITEMS
            hashes.append(passages.hashes[is_own])
            owners.append(texts + passages.owners[is_own])
            texts += len(group)
        distinct, firsts = np.unique(np.concatenate(hashes), return_index=True)
        self.passages, self.owners = PassageSet(distinct), np.concatenate(owners)[firsts]
        owned = np.bincount(self.owners, minlength=1)
        # Passages overlap, so two fewer than half of them cover half of a text. One alone may be mostly boilerplate.
        self._needed = np.maximum(owned / 2 - 2, owned.clip(max=3))

    def overlaps(self, folded: Sequence[bytes]) -> NDArray[np.bool_]:
        """Whether each document holds half of one of the texts, or is half made of them."""
        documents, texts = [compact(text) for text in folded], len(self._needed)
        holders, passages = self.passages.find(documents)
        found_bytes = STRIDE * np.bincount(holders, minlength=len(documents))
        overlaps: NDArray[np.bool_] = 2 * found_bytes > np.array([len(document) for document in documents])
        pairs, counts = np.unique(holders * texts + self.owners[passages], return_counts=True)
        overlaps[pairs[counts >= self._needed[pairs % texts]] // texts] = True
        return overlaps
