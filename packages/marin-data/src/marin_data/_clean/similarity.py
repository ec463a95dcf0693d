"""Documents as sets of word 5-grams, and the MinHash keys that bring similar ones together (Broder, 1997)."""

import re
from collections.abc import Sequence
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from marin_data._order.permutation import Words, subkey

Shingles = NDArray[np.uint32]

NEAR_COPY = 0.75
"""The Jaccard similarity from which one document is a near copy of another."""
_SHINGLE_WORDS = 5
# Two documents of similarity J share a key with probability 1 - (1 - J^5)^12: 96% at 0.75, and 99.998% at 0.9.
BANDS, _BAND_HASHES = 12, 5
_MULTIPLIERS = subkey(np.arange(BANDS * _BAND_HASHES, dtype=np.uint64), 1).astype(np.uint32) | np.uint32(1)

# A character of a script without spaces, in UTF-8: Thai, Lao or Tibetan; Burmese or Khmer; Japanese or Chinese.
_UNSPACED = re.compile(rb"(\xe0[\xb8-\xbf].|\xe1[\x80\x81\x9e\x9f].|[\xe3-\xe9]..)")


def shingle(folded: Sequence[bytes]) -> tuple[list[Shingles], Words]:
    """Each document's distinct 5-grams, hashed and sorted, and its `BANDS` keys. A shorter document is one 5-gram."""
    words, counts = list[int](), []
    for text in folded:
        spaced = text if text.isascii() else b" ".join(_UNSPACED.split(text))
        words += map(crc32, own := spaced.split())
        counts.append(max(len(own), _SHINGLE_WORDS))
        words += [0] * (counts[-1] - len(own))
    owners, word_hashes = np.repeat(np.arange(len(folded), dtype=np.uint64), counts), np.array(words, np.uint64)
    hashes = _combine(np.lib.stride_tricks.sliding_window_view(word_hashes, _SHINGLE_WORDS).T)
    first_owners, last_owners = owners[: len(hashes)], owners[_SHINGLE_WORDS - 1 :]
    ordered = np.sort((first_owners << 32 | hashes >> 32)[first_owners == last_owners])
    distinct = ordered[np.append(True, ordered[1:] != ordered[:-1])]
    shingles, starts = distinct.astype(np.uint32), distinct.searchsorted(np.arange(len(folded), dtype=np.uint64) << 32)

    minima = np.array([np.minimum.reduceat(shingles * multiplier, starts) for multiplier in _MULTIPLIERS], np.uint64)
    keys = _combine(minima.reshape(_BAND_HASHES, BANDS, len(folded)))
    return np.split(shingles, starts[1:]), keys.T


def jaccard(one: Shingles, other: Shingles) -> float:
    shared = np.count_nonzero(other.take(other.searchsorted(one), mode="clip") == one)
    return float(shared / (len(one) + len(other) - shared))


def _combine(parts: Words) -> Words:
    """Hashes along the first axis."""
    hashes = np.zeros(parts.shape[1:], np.uint64)
    for part in parts:
        hashes ^= hashes >> 32
        hashes += part
        hashes *= np.uint64(0x9E3779B97F4A7C15)
    return hashes
