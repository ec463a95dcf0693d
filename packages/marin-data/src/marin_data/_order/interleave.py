"""Which source gives each row of the stream.

The sources are the leaves of a Huffman tree, and each node splits the rows that reach it between its children by
rounding. A rounding errs by half a row at most, and shrinks on its way to a leaf as fast as the Fibonacci numbers
grow. So every prefix is within 1.68 rows of each source's share, and any position is found without those before it.
"""

import heapq
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

Positions = NDArray[np.int64]


@dataclass(frozen=True)
class _Split:
    light: "_Split | str"
    heavy: "_Split | str"
    light_units: int
    units: int

    def divide(self, rows: int) -> tuple[int, int]:
        """How many of the first `rows` rows go to the lighter child, and the remainder of that division."""
        return divmod(rows * self.light_units + self.units // 2, self.units)


@dataclass(frozen=True)
class Stage:
    """The weights that hold from row `start` until the next stage."""

    start: int
    units: Mapping[str, int]

    @cached_property
    def _tree(self) -> _Split | str:
        heap: list[tuple[int, int, _Split | str]] = [
            (self.units[name], rank, name) for rank, name in enumerate(sorted(self.units))
        ]
        heapq.heapify(heap)
        for rank in range(len(heap), 2 * len(heap) - 1):
            (light_units, _, light), (heavy_units, _, heavy) = heapq.heappop(heap), heapq.heappop(heap)
            units = light_units + heavy_units
            heapq.heappush(heap, (units, rank, _Split(light, heavy, light_units, units)))
        return heap[0][2]

    def rows_drawn(self, rows: int) -> Counter[str]:
        """How many of this stage's first `rows` rows each source gives."""
        drawn: Counter[str] = Counter()
        pending = [(self._tree, rows)]
        while pending:
            node, rows = pending.pop()
            if isinstance(node, str):
                drawn[node] = rows
            else:
                light, _ = node.divide(rows)
                pending += [(node.light, light), (node.heavy, rows - light)]
        return drawn

    def deal(self, before: int, positions: Positions) -> Iterator[tuple[str, int, Positions]]:
        """Deals out the rows that follow this stage's first `before`, one for each of `positions` (under 2**26).

        Yields each source that gets any, how many it gave before them, and its positions.
        """
        pending = [(self._tree, before, positions)]
        while pending:
            node, before, positions = pending.pop()
            if len(positions) == 0:
                continue
            if isinstance(node, str):
                yield node, before, positions
                continue
            light, remainder = node.divide(before)
            counts = (remainder + np.arange(len(positions) + 1) * node.light_units) // node.units
            is_light = counts[1:] > counts[:-1]
            pending += [(node.light, light, positions[is_light]), (node.heavy, before - light, positions[~is_light])]


class Interleave:
    """A schedule of stages. Each source counts its turns straight on from one stage to the next."""

    def __init__(self, stages: list[Stage]) -> None:
        self.stages = stages
        self._starts = [stage.start for stage in stages]
        self._drawn_before: list[Counter[str]] = [Counter()]
        for stage, end in zip(stages, self._starts[1:], strict=False):
            self._drawn_before.append(self._drawn_before[-1] + stage.rows_drawn(end - stage.start))

    def rows_drawn(self, position: int) -> Counter[str]:
        """How many rows each source has given before `position`."""
        index = bisect_right(self._starts, position) - 1
        return self._drawn_before[index] + self.stages[index].rows_drawn(position - self._starts[index])

    def deal(self, start: int, stop: int) -> Iterator[tuple[str, int, Positions]]:
        """Yields a source, the number of its next turn, and the rows that it takes, counted from `start`."""
        position = start
        while position < stop:
            index = bisect_right(self._starts, position) - 1
            end = min([stop, *self._starts[index + 1 : index + 2]])
            positions = np.arange(position - start, end - start)
            for name, before, taken in self.stages[index].deal(position - self._starts[index], positions):
                yield name, self._drawn_before[index][name] + before, taken
            position = end
