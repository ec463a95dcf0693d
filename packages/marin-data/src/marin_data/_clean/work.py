"""The files through which the stages of a cleaning pass their work."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from marin_data._errors import DataError
from marin_data._storage import Folder, reaching

# Why a document goes. A chunk has one such byte for each document.
REASONS = ("kept", "exact", "near", "filter", "against")
KEPT, EXACT, NEAR, FILTER, AGAINST = range(len(REASONS))

# A document's id is its chunk's number times `CHUNK_DOCUMENTS`, plus its index there. Of two copies the lower id stays,
# and held-out documents have `HELD_OUT` added, so that they never take the place of a training document.
CHUNK_DOCUMENTS = 2**17
HELD_OUT = 2**62

KEY_RANGES = 4096
"""A chunk's keys are stored in this many ranges of their values."""


def locate(document: Any) -> Any:
    """The chunk and the index of an id, or of an array of them."""
    return divmod(document % HELD_OUT, CHUNK_DOCUMENTS)


@dataclass(frozen=True)
class Work:
    """A folder of files. Each is a list of byte strings, after their offsets, so that any can be read alone."""

    location: str

    def has(self, name: str) -> bool:
        folder = Folder(self.location)
        with reaching(self.location):
            return bool(folder.fs.exists(f"{folder.path}/{name}"))

    def write(self, name: str, items: Sequence[bytes]) -> None:
        offsets = np.fromiter(accumulate(map(len, items), initial=8 * (len(items) + 1)), "<i8")
        Folder(self.location).write(name, b"".join([offsets.tobytes(), *items]))

    def read(self, name: str) -> list[bytes]:
        if (content := Folder(self.location).read(name)) is None:
            raise DataError(f"{self.location}/{name} was written but is not there. Every worker must see that folder.")
        offsets = np.frombuffer(content, "<i8", int.from_bytes(content[:8], "little") // 8)
        return [content[start:stop] for start, stop in pairwise(offsets.tolist())]

    def read_ranges(self, ranges: Iterable[tuple[str, int, int]]) -> list[bytes]:
        """For each name, start and stop, those items joined. On a bucket the requests run side by side."""
        folder, wanted = Folder(self.location), list(ranges)

        def read(spans: dict[int, tuple[int, int]]) -> dict[int, bytes]:
            paths = [f"{folder.path}/{wanted[number][0]}" for number in spans]
            starts, stops = ([span[side] for span in spans.values()] for side in (0, 1))
            with reaching(self.location):
                contents = folder.fs.cat_ranges(paths, starts, stops) if spans else []
                for content in contents:
                    if isinstance(content, Exception):
                        raise content
            return dict(zip(spans, contents, strict=True))

        headers = read({number: (8 * start, 8 * stop + 8) for number, (_, start, stop) in enumerate(wanted)})
        offsets = {number: np.frombuffer(header, "<i8") for number, header in headers.items()}
        # S3 answers an empty range with the whole file.
        found = read({number: (int(each[0]), int(each[-1])) for number, each in offsets.items() if each[-1] > each[0]})
        return [found.get(number, b"") for number in range(len(wanted))]
