"""Reads a source's rows by number, and puts rows together into a batch."""

import threading
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from marin_data._cache.finished import Cache
from marin_data._cache.stream import Excerpt
from marin_data._errors import DataError
from marin_data._order.interleave import Positions

Columns = dict[str, NDArray[Any]]

MAX_SEQ_LEN = 2**24
PAGE_TOKENS = 2**20
_FETCH_TOKENS = 2**25


class Batch(NamedTuple):
    """Rows of a mixture. The arrays are not shifted, and are the caller's to keep or change."""

    tokens: NDArray[np.int32]
    """[rows, seq_len]"""
    loss_weight: NDArray[np.float32]
    """[rows, seq_len]: the weight of predicting the token at the same place. In text, 0 where a segment starts."""
    segment_ids: NDArray[np.int32]
    """[rows, seq_len]: equal inside a document, and -1 on padding."""
    source: NDArray[np.int32]
    """[rows]: an index into the mixture's `sources`."""


class RowReader:
    """Rows of one source. Text is cut every `seq_len` tokens; packed rows stay whole."""

    def __init__(self, name: str, cache: Cache, splits: tuple[str, ...], seq_len: int) -> None:
        if cache.row_length and cache.row_length > seq_len:
            raise DataError(
                f'Source "{name}" holds packed rows of {cache.row_length:,} tokens, which are never cut. '
                f"Open it with a seq_len of at least that, not {seq_len:,}."
            )
        self.cache, self.stream = cache, cache.stream(*splits)
        self.row_length = cache.row_length or seq_len
        self.excerpt: Excerpt | None = None
        self.whole_rows, self.spare_tokens = divmod(self.stream.num_tokens, self.row_length)
        self._dtypes = {"tokens": cache.manifest["dtype"]}
        if cache.row_length:
            self._dtypes |= {"loss_weight": "float32", "segment_ids": "int32"}
        elif not all(part.record["delimited"] for part in self.stream.parts):
            self._dtypes["starts"] = "bool"
        self.row_bytes = self.row_length * sum(np.dtype(dtype).itemsize for dtype in self._dtypes.values())
        self._pages: _Pages | None = None

    def keep_only(self, starts: Positions, lengths: Positions) -> None:
        """From now on, the rows are cut from these stretches of tokens alone."""
        self.excerpt = Excerpt(self.stream, starts, lengths)
        self.whole_rows, self.spare_tokens = divmod(self.excerpt.num_tokens, self.row_length)

    def stored_token(self, token: int) -> int:
        """Where in `stream` a token of the rows is."""
        return next(self.excerpt.stretches(token, token + 1))[0] if self.excerpt else token

    def keep_pages(self, page_rows: int, count: int) -> None:
        """From now on, reads whole pages of rows and keeps the newest `count` in memory."""
        self._pages = _Pages(self, page_rows, count)

    def read(self, rows: Positions) -> Columns:
        columns = self._pages.read(rows) if self._pages else self._fetch(rows)
        if len(columns) == 1:  # EOS stands at the documents' ends and nowhere else, so their offsets are not needed.
            tokens = columns["tokens"]
            starts = columns["starts"] = np.empty(tokens.shape, np.bool_)
            np.equal(tokens[:, :-1], self.cache.manifest["settings"]["eos_id"], out=starts[:, 1:])
        return columns

    def allocate(self, rows: int) -> Columns:
        return {name: np.zeros((rows, self.row_length), dtype) for name, dtype in self._dtypes.items()}

    def fill(self, columns: Columns, runs: list[tuple[int, int, int]]) -> None:
        """Reads from storage. A run is a first row, how many rows, and their place in `columns`."""
        for name, values in columns.items():
            targets = ((row * self.row_length, values[place : place + count].reshape(-1)) for row, count, place in runs)
            (self.excerpt or self.stream).fill(name, targets)

    def _fetch(self, rows: Positions) -> Columns:
        places = np.r_[0, np.flatnonzero(np.diff(rows) != 1) + 1]
        columns = self.allocate(len(rows))
        self.fill(columns, np.stack([rows[places], np.diff(places, append=len(rows)), places], axis=1).tolist())
        return columns


class _Pages:
    """Decoded rows in one array, so that gathering a batch is one NumPy call. The oldest page makes way."""

    def __init__(self, reader: RowReader, page_rows: int, count: int) -> None:
        self._reader, self._page_rows, self._count = reader, page_rows, count
        self._memory: Columns = {}
        self._slots: dict[int, int] = {}  # By page, oldest first.
        self._lock = threading.Lock()

    def read(self, rows: Positions) -> Columns:
        pages, offsets = np.divmod(rows, self._page_rows)
        with self._lock:
            self._memory = self._memory or self._reader.allocate(self._count * self._page_rows)
            slots = np.array([self._slots.get(page, -1) for page in pages.tolist()])
            places = np.maximum(slots, 0) * self._page_rows + offsets
            columns = {name: values.take(places, axis=0) for name, values in self._memory.items()}
            if slots.min() >= 0:
                return columns
            absent = np.unique(pages[slots < 0])
            step = max(1, min(self._count, _FETCH_TOKENS // (self._page_rows * self._reader.row_length)))
            for first in range(0, len(absent), step):
                self._load(absent[first : first + step].tolist())
                waiting = np.flatnonzero(np.isin(pages, absent[first : first + step]))
                slots = np.array([self._slots[page] for page in pages[waiting].tolist()])
                for name, values in self._memory.items():
                    columns[name][waiting] = values[slots * self._page_rows + offsets[waiting]]
            return columns

    def _load(self, pages: list[int]) -> None:
        size = self._page_rows
        for page in pages:
            is_full = len(self._slots) == self._count
            self._slots[page] = self._slots.pop(next(iter(self._slots))) if is_full else len(self._slots)
        try:
            self._reader.fill(self._memory, [(page * size, size, self._slots[page] * size) for page in pages])
        except BaseException:
            self._memory, self._slots = {}, {}  # Reads that are still under way may yet write to it.
            raise


def assemble(sources: NDArray[Any], seq_len: int, reads: Iterable[tuple[Positions, Columns]]) -> Batch:
    """A batch from what each source's reader gave, and the places of those rows."""
    # malloc gives three separate arrays back to the system after each batch, and touching new pages is slow.
    tokens, loss_weight, segment_ids = np.empty((3, len(sources), seq_len), np.int32)
    starts = np.zeros(tokens.shape, np.bool_)
    packed = []
    for places, columns in reads:
        if "starts" in columns:
            tokens[places], starts[places] = columns["tokens"], columns["starts"]
        else:
            packed.append((places, columns))
    starts[:, 0] = True
    batch = Batch(tokens, loss_weight.view(np.float32), segment_ids, sources.astype(np.int32))
    batch.segment_ids[:], batch.loss_weight[:] = _number_segments(starts), ~starts
    for places, columns in packed:
        for name, padding in [("tokens", 0), ("loss_weight", 0), ("segment_ids", -1)]:
            array, length = getattr(batch, name), columns[name].shape[1]
            array[places, :length], array[places, length:] = columns[name], padding
    return batch


def _number_segments(starts: NDArray[np.bool_]) -> NDArray[np.int32]:
    """`starts.cumsum(axis=1) - 1`, in a fraction of the time, as there are far fewer segments than tokens."""
    places = np.flatnonzero(starts)
    rows, columns = np.divmod(places, starts.shape[1])
    numbers = np.arange(len(places)) - np.flatnonzero(columns == 0)[rows]
    return np.repeat(numbers.astype(np.int32), np.diff(places, append=starts.size)).reshape(starts.shape)
