"""Bin packing, on lengths alone.

Each bin takes the longest item left, and then items that fill the rest to within a tolerance. The widest tolerance is
first-fit decreasing, which wastes several percent when lengths are alike: it puts 400 + 400 in a bin of 1,024 where
400 + 324 + 300 fit. The narrowest can use up short items that later bins need. So several are tried.
"""

from bisect import bisect_left, bisect_right
from collections import Counter

# A search weighs at most this many lengths, and this many items of each, so its cost does not grow with the data.
_LENGTHS_TRIED = 64
_COPIES_TRIED = 16
_TOLERANCES = (0, 0.005, 0.02, 0.05, 1)
_GOOD_ENOUGH = 1.001


class _Stock:
    """The items that are in no bin yet."""

    def __init__(self, lengths: list[int]) -> None:
        self.counts = Counter(lengths)
        self.lengths = sorted(self.counts)

    def take(self, length: int, count: int = 1) -> int:
        self.counts[length] -= count
        if not self.counts[length]:
            del self.lengths[bisect_left(self.lengths, length)]
        return length


def fill_bins(lengths: list[int], capacity: int) -> list[list[int]]:
    """Groups the lengths, each from 1 to `capacity`, so that no group's sum is above `capacity`."""
    fewest_possible = -(-sum(lengths) // capacity)
    attempts = []
    for tolerance in _TOLERANCES:
        attempts.append(_fill_all(_Stock(lengths), capacity, int(tolerance * capacity)))
        if len(attempts[-1]) <= _GOOD_ENOUGH * fewest_possible:
            break
    return min(attempts, key=len)


def _fill_all(stock: _Stock, capacity: int, slack: int) -> list[list[int]]:
    bins: list[list[int]] = []
    while stock.lengths:
        contents = _fill_one(stock, capacity, slack)
        uses = Counter(contents)
        repeats = min(stock.counts[length] // count for length, count in uses.items())
        if repeats:
            for length, count in uses.items():
                stock.take(length, count * repeats)
        bins += [contents] * (1 + repeats)
    return bins


def _fill_one(stock: _Stock, room: int, slack: int) -> list[int]:
    contents: list[int] = []
    while stock.lengths and stock.lengths[0] <= room:
        longest = stock.lengths[-1]
        chosen = [longest] if not contents or room > _COPIES_TRIED * longest else _subset(stock, room, slack)
        contents += map(stock.take, chosen)
        room -= sum(chosen)
    return contents


def _subset(stock: _Stock, room: int, slack: int) -> list[int]:
    """Lengths whose sum is within `slack` of `room`, or else closest to it. Long ones are preferred."""
    fitting = bisect_right(stock.lengths, room)
    stride = -(-fitting // _LENGTHS_TRIED)
    candidates = (
        length
        for length in stock.lengths[fitting - 1 :: -stride]
        for _ in range(min(stock.counts[length], room // length, _COPIES_TRIED))
    )
    # Bit r is set where some of the candidates so far leave exactly r of the room.
    leftovers = 1 << room
    close_enough = (2 << slack) - 1
    steps = []
    for length in candidates:
        steps.append((length, leftovers))
        leftovers |= leftovers >> length
        if leftovers & close_enough:
            break
    left = (leftovers & -leftovers).bit_length() - 1  # The lowest bit that is set.
    chosen = []
    for length, without_it in reversed(steps):
        if not without_it >> left & 1:
            chosen.append(length)
            left += length
    return chosen
