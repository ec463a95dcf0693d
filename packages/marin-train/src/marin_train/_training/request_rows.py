"""Lays requests for log-likelihoods into rows, so that a context is read once for all its continuations."""

from bisect import bisect_left, insort
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int32]
Request = tuple[Ids, Ids]
"""A context and a continuation."""

SHORTEST_ROW = 256
_ROW_MULTIPLE = 128


@dataclass
class Tree:
    """A context, and by each request's index a continuation, whose last token is predicted but never read."""

    context: Ids
    branches: dict[int, Ids] = field(default_factory=dict)
    length: int = 0

    def add(self, request: int, continuation: Ids) -> None:
        self.length = (self.length or len(self.context)) + len(continuation) - 1
        self.branches[request] = continuation


class Row:
    """Trees, one after another. A token sees the earlier ones of its tree that are on branch 0 or on its own."""

    def __init__(self, length: int, trees: Sequence[Tree]) -> None:
        self.inputs = np.zeros((4, length), np.int32)
        tokens, positions, segments, branches = self.inputs
        segments[:] = -1
        self.predictors: dict[int, Ids] = {}
        """For each request, the place from which each token of its continuation is predicted."""
        start = 0
        for segment, tree in enumerate(trees):
            size = len(tree.context)
            stop = trunk_end = start + size
            tokens[start:stop], positions[start:stop] = tree.context, np.arange(size)
            for branch, (request, continuation) in enumerate(tree.branches.items(), 1):
                places = np.arange(stop, stop + len(continuation) - 1)
                tokens[places], positions[places], branches[places] = continuation[:-1], places - stop + size, branch
                self.predictors[request] = np.append(trunk_end - 1, places).astype(np.int32)
                stop += len(places)
            segments[start:stop] = segment
            start = stop


def packed(requests: Sequence[Request]) -> list[tuple[int, list[Tree]]]:
    """Each row's length and trees. The longest tree left opens a row, unless one has room for it."""
    trees = sorted(_trees(requests), key=lambda tree: -tree.length)
    rows: list[tuple[int, list[Tree]]] = []
    rooms: list[tuple[int, int]] = []
    for tree in trees:
        tightest = bisect_left(rooms, (tree.length, 0))
        if tightest < len(rooms):
            room, index = rooms.pop(tightest)
        else:
            room, index = _row_length(tree.length, trees[0].length), len(rows)
            rows.append((room, []))
        rows[index][1].append(tree)
        insort(rooms, (room - tree.length, index))
    return rows


def apart(requests: Sequence[Request]) -> list[tuple[int, list[Tree]]]:
    """A row for each request."""
    trees = [alone(index, request) for index, request in enumerate(requests)]
    longest = max(tree.length for tree in trees)
    return [(_row_length(tree.length, longest), [tree]) for tree in trees]


def alone(index: int, request: Request) -> Tree:
    tree = Tree(request[0])
    tree.add(index, request[1])
    return tree


def _trees(requests: Sequence[Request]) -> Iterator[Tree]:
    growing: dict[bytes, Tree] = {}
    for index, (context, continuation) in enumerate(requests):
        tree = growing.setdefault(key := context.tobytes(), Tree(context))
        # Attention costs the square of a row's length, which soon outweighs reading a short context again.
        if tree.branches and tree.length + len(continuation) - 1 > max(SHORTEST_ROW, 2 * len(context)):
            yield tree
            tree = growing[key] = Tree(context)
        tree.add(index, continuation)
    yield from growing.values()


def _row_length(needed: int, longest: int) -> int:
    """Powers of two, so that few shapes are compiled, but for the longest, which is only as long as it must be."""
    top = -(-longest // _ROW_MULTIPLE) * _ROW_MULTIPLE
    return max(SHORTEST_ROW, min(1 << (needed - 1).bit_length(), top))
