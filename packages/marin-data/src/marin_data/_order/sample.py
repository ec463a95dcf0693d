"""Which rows of a source are kept when it is cut down.

Stored runs rest on this arithmetic, so it may never change.
"""

import numpy as np

from marin_data._hashing import hash_to_int
from marin_data._order.interleave import Positions
from marin_data._order.permutation import permute, subkey

_STRATA = 4096


def sample_runs(size: int, count: int) -> tuple[Positions, Positions]:
    """`count` of `size` rows, as the starts and lengths of runs in stored order. A larger sample holds a smaller one.

    The source is cut into equal strata. Each gives an equal number of neighbouring rows from a random place on, going
    round at its end, so the sample covers the whole source and is still read in few requests.
    """
    strata = min(size, _STRATA)
    numbers = np.arange(strata, dtype=np.uint64)
    key = np.full(strata, hash_to_int("sample"), np.uint64)
    ranks = permute(numbers, np.full(strata, strata, np.uint64), subkey(key, 0)).astype(np.int64)
    sizes = size // strata + (ranks < size % strata)
    taken = count // strata + (ranks < count % strata)
    offsets = (subkey(subkey(key, 1), numbers) % sizes.astype(np.uint64)).astype(np.int64)

    firsts = np.cumsum(sizes) - sizes
    wrapped = np.maximum(0, offsets + taken - sizes)
    starts = np.stack([firsts, firsts + offsets], axis=1).reshape(-1)
    lengths = np.stack([wrapped, taken - wrapped], axis=1).reshape(-1)
    return starts[lengths > 0], lengths[lengths > 0]
