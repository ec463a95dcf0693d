"""The parts of a cache, read as one long run of tokens."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from marin_data._cache.arrays import damage_to, is_forked, open_array, read_into, read_plainly
from marin_data._cache.layout import Part, damaged
from marin_data._errors import DataError
from marin_data._hashing import hash_json
from marin_data._storage import Folder


class Stream:
    def __init__(self, folder: Folder, parts: Sequence[Part]) -> None:
        self.folder, self.parts = folder, parts
        self._starts = [0, *accumulate(part.record["tokens"] for part in parts)]
        self.num_tokens: int = self._starts[-1]
        self._kvstore: dict[str, Any] = {}
        self._open = lru_cache(maxsize=2048)(lambda part, array: open_array(folder, self._kvstore, *part.array(array)))
        self.offsets = lru_cache(maxsize=8)(lambda part: self.read_part(part, "offsets"))

    def digest(self) -> str:
        """A hash of the content, in which the input's names, line numbers and sizes play no part."""
        hashes = [{name: value for name, value in p.record["hashes"].items() if name != "bytes"} for p in self.parts]
        return hash_json([each | {"lines": None} for each in hashes])

    def overlaps(self, start: int, stop: int) -> Iterator[tuple[Part, int, int]]:
        """The parts that hold tokens `start` to `stop`, each with that range in its own terms."""
        index = bisect_right(self._starts, start) - 1
        while index < len(self.parts) and (base := self._starts[index]) < stop:
            yield self.parts[index], max(start, base) - base, min(stop, self._starts[index + 1]) - base
            index += 1

    def fill(self, array: str, targets: Iterable[tuple[int, NDArray[Any]]]) -> None:
        """Fills each target from token `start` on. Its cells past the end of the stream are left as they are.

        `array` is one that has a value for each token, or "starts": whether a document starts with the token.
        """
        reads = []
        for start, target in targets:
            for part, low, high in self.overlaps(start, start + len(target)):
                view, target = target[: high - low], target[high - low :]
                if array == "starts":
                    offsets = self.offsets(part)
                    view[:] = False
                    view[offsets[offsets.searchsorted(low) : offsets.searchsorted(high)] - low] = True
                else:
                    reads.append((part, low, view))
        self._read(array, reads)

    def read_part(self, part: Part, array: str, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        _, dtype, length = part.array(array)
        values = np.empty((length if stop is None else min(stop, length)) - start, dtype)
        self._read(array, [(part, start, values)])
        return values

    def _read(self, array: str, reads: list[tuple[Part, int, NDArray[Any]]]) -> None:
        # A bucket's client cannot follow a fork either.
        folder = Folder(self.folder.location) if is_forked() else self.folder
        try:
            if is_forked():
                for part, start, target in reads:
                    read_plainly(folder, part.array(array)[0], start, target)
                return
            if (kvstore := folder.kvstore_spec()) != self._kvstore:  # The credentials were renewed.
                self._kvstore = kvstore
                self._open.cache_clear()
            read_into(folder, [(self._open(part, array), start, target) for part, start, target in reads])
        except DataError:
            for part in {part for part, _, _ in reads}:  # tensorstore does not always say which file it was.
                if damage := damage_to(folder, *part.array(array), part.record["hashes"][array]):
                    raise damaged(folder, damage) from None
            raise


class Excerpt:
    """Chosen stretches of a stream, read as one run of tokens."""

    def __init__(self, stream: Stream, starts: NDArray[np.int64], lengths: NDArray[np.int64]) -> None:
        self._stream, self._starts = stream, starts.tolist()
        self._bounds = [0, *accumulate(lengths.tolist())]
        self.num_tokens: int = self._bounds[-1]

    def stretches(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """Where in the stream tokens `start` to `stop` are, as starts and lengths."""
        index = bisect_right(self._bounds, start) - 1
        while index < len(self._starts) and (base := self._bounds[index]) < stop:
            low, high = max(start, base), min(stop, self._bounds[index + 1])
            yield self._starts[index] + low - base, high - low
            index += 1

    def fill(self, array: str, targets: Iterable[tuple[int, NDArray[Any]]]) -> None:
        """As `Stream.fill`."""
        views = []
        for start, target in targets:
            for stored, length in self.stretches(start, start + len(target)):
                views.append((stored, target[:length]))
                target = target[length:]
        self._stream.fill(array, views)
