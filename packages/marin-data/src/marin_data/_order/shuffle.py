"""The order in which one source gives its rows."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from marin_data._errors import DataError, whole_number
from marin_data._order.permutation import Words, permute, subkey


@dataclass(frozen=True)
class BlockShuffleConfig:
    """Shuffles inside windows, each made of blocks of neighbouring rows taken evenly from all over the source.

    Storage is read a block at a time, and a batch is still as mixed as a random draw.
    """

    io_block_size: int = 256
    """Rows in a block."""
    window_blocks: int = 512
    """The most blocks in a window."""

    def __post_init__(self) -> None:
        for name in ("io_block_size", "window_blocks"):
            object.__setattr__(self, name, whole_number(name, getattr(self, name), 1, 2**31))


DEFAULT_LM_DATA_SHUFFLE = BlockShuffleConfig()

Shuffle = BlockShuffleConfig | Literal["full"] | bool


def checked_shuffle(shuffle: Shuffle) -> Shuffle:
    if shuffle is True:
        return DEFAULT_LM_DATA_SHUFFLE
    if shuffle is False or shuffle == "full" or isinstance(shuffle, BlockShuffleConfig):
        return shuffle
    raise DataError(f'shuffle must be True, False, "full" or a BlockShuffleConfig, not {shuffle!r}.')


def shuffle_as_json(shuffle: Shuffle) -> object:
    return [shuffle.io_block_size, shuffle.window_blocks] if isinstance(shuffle, BlockShuffleConfig) else shuffle


def shuffled_rows(shuffle: Shuffle, draw: Words, size: Words, key: Words) -> Words:
    """The row that a source of `size` rows gives on its `draw`-th turn, element by element."""
    epoch, position = np.divmod(draw, size)
    if isinstance(shuffle, BlockShuffleConfig):
        return _block_shuffle(shuffle, position, size, subkey(key, epoch))
    return permute(position, size, subkey(key, epoch)) if shuffle else position


def _block_shuffle(config: BlockShuffleConfig, position: Words, size: Words, key: Words) -> Words:
    # The source is cut into strata of one block for each window, and each stratum deals its blocks out at random.
    # So every window samples the whole source evenly, and window sizes differ by one row at most.
    block, one = np.uint64(config.io_block_size), np.uint64(1)
    windows = (size - one) // np.uint64(config.io_block_size * config.window_blocks) + one
    window_rows, odd_rows = np.divmod(size, windows)

    is_long = position < odd_rows * (window_rows + one)
    length = window_rows + is_long
    window, offset = np.divmod(position - odd_rows * ~is_long, length)
    stratum, row_in_block = np.divmod(slot := permute(offset, length, subkey(subkey(key, 0), window)), block)

    block_rows = np.minimum(block, window_rows - stratum * block)  # The last stratum has shorter blocks.
    dealt = permute(window, windows, subkey(subkey(key, 1), stratum))
    row = stratum * windows * block + dealt * block_rows + row_in_block
    return np.where(slot < window_rows, row, size - odd_rows + window)
