"""The row order, one row at a time in Python's integers. It shares nothing with the package, or with NumPy."""

import hashlib
import json
from collections import Counter


def subkey(key, label):
    word = (key + (label + 1) * 0x9E3779B97F4A7C15) % 2**64
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    word = (word ^ word >> 27) * 0x94D049BB133111EB % 2**64
    return word ^ word >> 31


def permute(index, size, key):
    width = 1 << size.bit_length() // 2
    height = -(-size // width)
    while True:
        y, x = divmod(index, width)
        for turn in range(6):
            x = (x + ((subkey(key, y + (2 * turn << 32)) >> 32) * width >> 32)) % width
            y = (y + ((subkey(key, x + (2 * turn + 1 << 32)) >> 32) * height >> 32)) % height
        if (index := y * width + x) < size:
            return index


def block_shuffle(position, size, key, block, window_blocks):
    windows = -(-size // (block * window_blocks))
    rows, odd = divmod(size, windows)
    if position < odd * (rows + 1):
        length, (window, offset) = rows + 1, divmod(position, rows + 1)
    else:
        length, (window, offset) = rows, divmod(position - odd, rows)
    slot = permute(offset, length, subkey(subkey(key, 0), window))
    if slot == rows:
        return size - odd + window
    stratum, within = divmod(slot, block)
    dealt = permute(window, windows, subkey(subkey(key, 1), stratum))
    return stratum * windows * block + dealt * min(block, rows - stratum * block) + within


def drawn(units, rows):
    """How many of a stage's first `rows` rows each source gives."""
    trees = [(units[name], rank, name) for rank, name in enumerate(sorted(units))]
    for rank in range(len(units), 2 * len(units) - 1):
        light, heavy, *trees = sorted(trees)
        trees.append((light[0] + heavy[0], rank, (light, heavy)))

    def split(tree, rows):
        total, _, content = tree
        if isinstance(content, str):
            return Counter({content: rows})
        light = (rows * content[0][0] + total // 2) // total
        return split(content[0], light) + split(content[1], rows - light)

    return split(trees[0], rows)


def row_at(position, units, sizes, shuffle, seed):
    """The source and its row. `shuffle` is False, "full", or the block size and the blocks in a window."""
    (name,) = drawn(units, position + 1) - drawn(units, position)
    epoch, place = divmod(drawn(units, position)[name], sizes[name])
    digest = hashlib.sha256(json.dumps([seed, name], separators=(",", ":")).encode()).hexdigest()
    key = subkey(int(digest[:16], 16) >> 1, epoch)
    if isinstance(shuffle, tuple):
        return name, block_shuffle(place, sizes[name], key, *shuffle)
    return name, permute(place, sizes[name], key) if shuffle else place
