"""Encodes a long text a window at a time, since a tokenizer takes some hundred bytes of memory for each byte.

Where a cut leaves the ids unchanged depends on the tokenizer, so no cut is trusted. Neighbouring windows overlap, and
are joined only inside a long run of ids on which they agree. Where they do not agree, the window grows.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[Any]

WINDOW = 2**20
_OVERLAP = 2**13
_SHIFTS = 256  # In a run of one character, windows agree only if they start a whole number of tokens apart.
_FEWEST_IDS = 16


def encode_in_windows(encode: Callable[[str], Ids], text: str) -> Iterator[Ids]:
    """Runs of ids that together are `encode(text)`."""
    start, stop, given = 0, WINDOW, 0
    ids = encode(text[:stop])
    while stop < len(text):
        if seam := _seam(encode, text, stop, ids[given:]):
            next_start, shared = seam
            following, joint = encode(text[next_start : stop + WINDOW]), 3 * len(shared) // 4
            if np.array_equal(following[:joint], shared[:joint]):
                yield ids[given : len(ids) - len(shared) + joint]
                start, stop, given, ids = next_start, stop + WINDOW, joint, following
                continue
        stop += stop - start
        ids = encode(text[start:stop])
    yield ids[given:]


def _seam(encode: Callable[[str], Ids], text: str, stop: int, ids: Ids) -> tuple[int, Ids] | None:
    """A place before `stop` from which encoding soon falls in with `ids`, and the ids from there to `stop`."""
    for start in range(stop - _OVERLAP, stop - _OVERLAP + _SHIFTS):
        shared = encode(text[start:stop])
        if len(shared) < _FEWEST_IDS:
            break
        settled = shared[len(shared) // 4 :]
        if np.array_equal(ids[-len(settled) :], settled):
            return start, shared
    return None
