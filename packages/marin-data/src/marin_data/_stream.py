"""The parts of a cache, read as one long run of tokens."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from marin_data._arrays import open_array, read_ranges
from marin_data._hashing import hash_json
from marin_data._layout import Part
from marin_data._storage import Folder


class Stream:
    def __init__(self, folder: Folder, parts: Sequence[Part]) -> None:
        self.folder, self.parts = folder, parts
        self._starts = [0, *accumulate(part.record["tokens"] for part in parts)]
        self.num_tokens: int = self._starts[-1]
        self._open = lru_cache(maxsize=2048)(lambda part, array: open_array(folder, *part.array(array)))
        self.offsets = lru_cache(maxsize=8)(lambda part: self.read_part(part, "offsets"))

    def digest(self) -> str:
        """A hash of the content, in which the input's names and line numbers play no part."""
        return hash_json([part.record["hashes"] | {"lines": None} for part in self.parts])

    def overlaps(self, start: int, stop: int) -> Iterator[tuple[Part, int, int]]:
        """The parts that hold tokens `start` to `stop`, each with that range in its own terms."""
        index = bisect_right(self._starts, start) - 1
        while index < len(self.parts) and (base := self._starts[index]) < stop:
            yield self.parts[index], max(start, base) - base, min(stop, self._starts[index + 1]) - base
            index += 1

    def read(self, array: str, ranges: Iterable[tuple[int, int]]) -> NDArray[Any]:
        """These ranges of an array that has one value for each token, joined."""
        overlaps = (overlap for start, stop in ranges for overlap in self.overlaps(start, stop))
        return np.concatenate(read_ranges(self.folder, ((self._open(p, array), a, b) for p, a, b in overlaps)))

    def read_part(self, part: Part, array: str, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        stop = part.array(array)[2] if stop is None else stop
        return read_ranges(self.folder, [(self._open(part, array), start, stop)])[0]

    def document_starts(self, ranges: Iterable[tuple[int, int]]) -> NDArray[np.bool_]:
        """For each token in these ranges, whether a document starts with it."""
        flags = []
        for start, stop in ranges:
            for part, low, high in self.overlaps(start, stop):
                offsets = self.offsets(part)
                flags.append(np.zeros(high - low, np.bool_))
                flags[-1][offsets[offsets.searchsorted(low) : offsets.searchsorted(high)] - low] = True
        return np.concatenate(flags)
