"""Texts as short overlapping passages, and the search for those passages in other text."""

import re
import unicodedata
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from marin_data._order.interleave import Positions
from marin_data._order.permutation import Words

PASSAGE = 40
"""In bytes of a compact text: about 9 words of English, or 13 characters of Chinese."""
STRIDE = 8
BOILERPLATE_ITEMS = 3
"""A passage in this many of a task's items is boilerplate. Training text has no say: it may repeat a popular item."""
_SHORTEST_TEXT = 8
_SLICE_BYTES = 2**15  # So that the hashes stay in the processor's cache.
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)

_UNUSUAL_SPACE = re.compile("[\x85\u1680\u200b\u2028\u2029\ufeff]")
# Without its first byte, a Greek or Cyrillic letter counts as one byte, as a Latin letter does.
_DROPPED_BYTES = b" \t\n\r\v\f" + bytes(range(0xC2, 0xE2))


def fold(text: bytes) -> bytes:
    """UTF-8 text in one letter case and one Unicode form, with only ASCII's whitespace."""
    if text.isascii():
        return text.lower()
    folded = unicodedata.normalize("NFKC", text.decode(errors="replace")).casefold()
    return _UNUSUAL_SPACE.sub(" ", folded).encode()


def compact(folded: bytes) -> bytes:
    """A folded text without whitespace. A short one is padded to one passage, so it matches only a whole text."""
    letters = folded.translate(None, _DROPPED_BYTES)
    return letters.ljust(PASSAGE, b"\0") if len(letters) >= _SHORTEST_TEXT else b""


class PassageSet:
    """The hashes of the passages to look for. A passage's number is its place in `hashes`."""

    def __init__(self, hashes: Words) -> None:
        self.hashes = np.unique(hashes)

    def __reduce__(self) -> tuple[Any, ...]:
        return PassageSet, (self.hashes,)

    @cached_property
    def _filter(self) -> tuple[NDArray[np.bool_], int]:
        """Which leading bits some hash has, and the shift that gives those bits. It spares most binary searches."""
        shift = 60 - len(self.hashes).bit_length()
        is_present = np.zeros(2 ** (64 - shift), np.bool_)
        is_present[self.hashes >> shift] = True
        return is_present, shift

    def find(self, texts: Sequence[bytes]) -> tuple[Positions, Positions]:
        """Which compact text holds which passage, wherever it starts. Each pair comes once, in order."""
        joined, ends = b"".join(texts), np.cumsum([len(text) for text in texts], dtype=np.int64)
        (is_present, shift), count = self._filter, len(self.hashes)
        pairs = [np.empty(0, np.int64)]
        for first in range(0, len(joined) - PASSAGE + 1, _SLICE_BYTES):
            stretch = joined[first : first + _SLICE_BYTES + PASSAGE - 1]
            hashes = _hashes(stretch, slice(len(stretch) - PASSAGE + 1))
            likely = np.flatnonzero(is_present[(hashes >> shift).view(np.int64)])
            passages = self.hashes.searchsorted(hashes[likely]).clip(max=count - 1)
            is_match = self.hashes[passages] == hashes[likely]
            starts, passages = first + likely[is_match], passages[is_match]
            holders = ends.searchsorted(starts, side="right")
            is_inside = starts + PASSAGE <= ends[holders]
            pairs.append(holders[is_inside] * count + passages[is_inside])
        ordered = np.sort(np.concatenate(pairs))
        holders, passages = np.divmod(ordered[np.diff(ordered, prepend=-1) > 0], max(1, count))
        return holders, passages


class Passages:
    """Compact texts, cut into a passage at every eighth byte and one at each text's end."""

    def __init__(self, texts: Sequence[bytes]) -> None:
        self.lengths = np.array([len(text) for text in texts], np.int64)
        last_starts = self.lengths - PASSAGE
        counts = np.maximum(0, -(-last_starts // STRIDE) + 1)
        self.owners = np.repeat(np.arange(len(texts)), counts)
        """The text that each passage is from."""
        numbers = np.arange(len(self.owners)) - (np.cumsum(counts) - counts)[self.owners]
        text_starts = np.cumsum(self.lengths) - self.lengths
        self._starts = text_starts[self.owners] + np.minimum(numbers * STRIDE, last_starts[self.owners])
        self.hashes = _hashes(b"".join(texts).ljust(PASSAGE), self._starts)
        distinct = PassageSet(self.hashes)
        _, found = distinct.find(list(set(texts)))
        self.holders = np.bincount(found, minlength=len(distinct.hashes))[distinct.hashes.searchsorted(self.hashes)]
        """How many different ones of the texts hold each passage."""

    def covered(self, is_chosen: NDArray[np.bool_], shortest: int = PASSAGE) -> Positions:
        """How many bytes of each text lie in chosen passages that follow one another for `shortest` bytes or more."""
        starts, owners = self._starts[is_chosen], self.owners[is_chosen]
        gaps = np.diff(starts, prepend=-PASSAGE)
        runs = np.cumsum(gaps > STRIDE) - 1
        is_long = np.bincount(runs, np.where(gaps > STRIDE, PASSAGE, gaps))[runs] >= shortest
        added = np.diff(starts[is_long], prepend=-PASSAGE).clip(max=PASSAGE)
        return np.bincount(owners[is_long], added, len(self.lengths)).astype(np.int64)


def _hashes(text: bytes, starts: slice | Positions) -> Words:
    """The hash of the passage at each start."""
    eight_bytes_at: Words = np.ndarray(len(text) - 7, "<u8", text, strides=1)
    hashes = np.zeros_like(eight_bytes_at[starts])
    for offset in range(0, PASSAGE, 8):
        hashes ^= hashes >> 32
        hashes ^= eight_bytes_at[offset:][starts]
        hashes *= _MULTIPLIER
    return hashes
