"""Pairs the documents that share a key, compares each pair, and decides which copy stays."""

from collections.abc import Iterator
from concurrent.futures import Executor
from functools import partial
from itertools import groupby, pairwise
from operator import itemgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from marin_data._clean.scan import DIGEST_BYTES
from marin_data._clean.similarity import NEAR_COPY, jaccard
from marin_data._clean.work import CHUNK_DOCUMENTS, EXACT, HELD_OUT, KEPT, KEY_RANGES, NEAR, Work, locate
from marin_data._parallel import map_tasks

_KEYS_PER_TASK = 2**22


class Copy(NamedTuple):
    document: int
    reason: int
    original: int


def drop_copies(
    work: Work, chunks: list[str], keys: int, reasons: list[bytearray], executor: Executor | None
) -> Iterator[Copy]:
    """Marks the copies in `reasons`, and yields them. A document goes only for an earlier one that stays."""
    tasks = min(KEY_RANGES, 1 + keys // _KEYS_PER_TASK)
    bounds = [KEY_RANGES * number // tasks for number in range(tasks + 1)]
    pair_files = list(map_tasks(partial(_pair, work, chunks), pairwise(bounds), executor))
    for copy in _training_first(map_tasks(partial(_compare, work, chunks, pair_files), range(len(chunks)), executor)):
        (chunk, index), (original_chunk, original_index) = locate(copy.document), locate(copy.original)
        if reasons[chunk][index] == reasons[original_chunk][original_index] == KEPT:
            reasons[chunk][index] = copy.reason
            yield copy


def _training_first(tables: Iterator[NDArray[np.int64]]) -> Iterator[Copy]:
    held_out = []
    for table in tables:
        held_out.append(table[table[:, 0] >= HELD_OUT])
        yield from map(Copy._make, table[table[:, 0] < HELD_OUT].tolist())
    for table in held_out:
        yield from map(Copy._make, table.tolist())


def _pair(work: Work, chunks: list[str], key_range: tuple[int, int]) -> str:
    """Pairs each document with the first that has its key. Returns the name of the file, which has them by chunk."""
    if work.has(name := f"{key_range[0]}-{key_range[1]}.pairs"):
        return name
    contents = work.read_ranges((f"{chunk}.keys", *key_range) for chunk in chunks)
    tables = [np.frombuffer(content, np.int64).reshape(-1, 2) for content in contents]
    keys = np.concatenate([table[:, 0] for table in tables])
    ids = np.concatenate([table[:, 1] + number * CHUNK_DOCUMENTS for number, table in enumerate(tables)])
    distinct, key_numbers = np.unique(keys, return_inverse=True)
    firsts = np.full(len(distinct), np.iinfo(np.int64).max)
    np.minimum.at(firsts, key_numbers, ids)
    pairs = np.stack([firsts[key_numbers], ids], axis=1)
    by_chunk = np.split(pairs, np.cumsum([len(table) for table in tables])[:-1])
    work.write(name, [each[each[:, 0] != each[:, 1]].tobytes() for each in by_chunk])
    return name


def _compare(work: Work, chunks: list[str], pair_files: list[str], chunk: int) -> NDArray[np.int64]:
    """The pairs of one chunk's documents that are copies indeed, as the sorted rows of a table of `Copy`."""
    content = b"".join(work.read_ranges((name, chunk, chunk + 1) for name in pair_files))
    pairs = np.frombuffer(content, np.int64).reshape(-1, 2)
    pairs = pairs[np.lexsort(pairs.T[::-1])]
    pairs = pairs[np.diff(pairs, axis=0, prepend=-1).any(axis=1)]
    own = work.read(f"{chunks[chunk]}.prints") if len(pairs) else []
    copies = []
    rows = np.column_stack([*locate(pairs[:, 0]), pairs]).tolist()
    for other, group in groupby(rows, itemgetter(0)):
        candidates = list(group)
        prints = own if other == chunk else _read_prints(work, chunks[other], {row[1] for row in candidates})
        for _, index, original, document in candidates:
            if reason := _likeness(own[document % CHUNK_DOCUMENTS], prints[index]):
                copies.append(Copy(document, reason, original))
    return np.array(sorted(copies), np.int64).reshape(-1, 3)


def _read_prints(work: Work, chunk: str, indices: set[int]) -> dict[int, bytes]:
    ranges = ((f"{chunk}.prints", index, index + 1) for index in indices)
    return dict(zip(indices, work.read_ranges(ranges), strict=True))


def _likeness(one: bytes, other: bytes) -> int:
    if one[:DIGEST_BYTES] == other[:DIGEST_BYTES]:
        return EXACT
    if len(one) == DIGEST_BYTES:  # Only exact copies are wanted, and these two share a key by chance.
        return KEPT
    similarity = jaccard(*(np.frombuffer(each, np.uint32, offset=DIGEST_BYTES) for each in (one, other)))
    return NEAR if similarity >= NEAR_COPY else KEPT
