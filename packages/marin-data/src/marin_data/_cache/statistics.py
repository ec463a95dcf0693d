"""The lengths of a cache's documents, and how many are copies."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from marin_data._cache.finished import Cache, document_hashes

PERCENTILES = (0, 10, 50, 90, 99, 100)
_MOST_HASHES = 2**24


@dataclass(frozen=True)
class Statistics:
    lengths: dict[int, int]
    """Tokens in a document, separators included, by percentile."""
    duplicate_share: float
    """The share of documents that equal an earlier one."""
    is_exact: bool
    """Otherwise that share is from a sample of the texts, each with all its copies."""


def statistics_of(cache: Cache, split: str) -> Statistics:
    """Reads the split once. It must have documents."""
    documents = cache.total(split, "documents")
    threshold = np.uint64((2**64 - 1) * min(documents, _MOST_HASHES) // documents)
    lengths: Counter[int] = Counter()
    sampled = []
    for part in cache.parts(split):
        for tokens, offsets in cache.document_blocks(part):
            lengths.update(np.diff(offsets).tolist())
            hashes = document_hashes(tokens, offsets[:-1], offsets[1:])
            sampled.append(np.unique(hashes[hashes <= threshold]))
    distinct = len(np.unique(np.concatenate(sampled))) * max(1, documents / _MOST_HASHES)
    values, counts = np.array(sorted(lengths.items())).T
    places = np.cumsum(counts).searchsorted(np.ceil(np.array(PERCENTILES) * documents / 100))
    return Statistics(
        lengths=dict(zip(PERCENTILES, values[places].tolist(), strict=True)),
        duplicate_share=max(0.0, 1 - distinct / documents),
        is_exact=documents <= _MOST_HASHES,
    )
