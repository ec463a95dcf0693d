"""Keyed permutations that are evaluated one index at a time.

Stored row orders rest on this arithmetic, so it may never change, and it uses no library's random numbers.
"""

import numpy as np
from numpy.typing import NDArray

Words = NDArray[np.uint64]

_ROUNDS = 6


def subkey(key: Words, label: Words | int) -> Words:
    """Output number `label` of the SplitMix64 generator seeded with `key`."""
    word = key + (np.array(label, np.uint64, ndmin=1) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    word = (word ^ (word >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    word = (word ^ (word >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return word ^ (word >> np.uint64(31))


def permute(index: Words, size: Words, key: Words) -> Words:
    """Where the permutation of `range(size)` chosen by `key` sends `index`, element by element.

    This is a Feistel network on a near-square grid that covers `size` (Black and Rogaway, "Ciphers with Arbitrary
    Finite Domains", 2002). A result in one of the grid's few spare cells goes through the network again.
    """
    _, bit_length = np.frexp(size.astype(np.float64))
    width = np.uint64(1) << (bit_length // 2).astype(np.uint64)
    height = (size + width - np.uint64(1)) // width
    result = _feistel(index, width, height, key)
    while len(spare := np.flatnonzero(result >= size)):
        result[spare] = _feistel(result[spare], width[spare], height[spare], key[spare])
    return result


def _feistel(index: Words, width: Words, height: Words, key: Words) -> Words:
    y, x = np.divmod(index, width)
    for turn in range(_ROUNDS):
        x = _rotate(x, width, subkey(key, y + np.uint64((2 * turn) << 32)))
        y = _rotate(y, height, subkey(key, x + np.uint64((2 * turn + 1) << 32)))
    return y * width + x


def _rotate(value: Words, modulus: Words, noise: Words) -> Words:
    moved = value + (((noise >> np.uint64(32)) * modulus) >> np.uint64(32))
    # Unsigned subtraction wraps to a huge number where nothing should be subtracted, which spares a division.
    return np.minimum(moved, moved - modulus)
