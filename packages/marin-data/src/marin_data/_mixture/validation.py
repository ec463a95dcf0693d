"""The finite rows on which a source is scored."""

import os
from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np

from marin_data._cache.finished import Cache, TokenizedCache, as_cache, segment_starts
from marin_data._cache.layout import SPLITS, Part
from marin_data._errors import DataError, whole_count, whole_number
from marin_data._mixture.rows import MAX_SEQ_LEN, PAGE_TOKENS, Batch, RowReader, assemble
from marin_data._mixture.text_bytes import predicted_bytes
from marin_data._order.interleave import Positions


class ValidationSet:
    """One source's validation rows in stored order, the last one padded. `Batch.source` is -1."""

    def __init__(self, reader: RowReader, seq_len: int, max_rows: int | None) -> None:
        self._reader, self._seq_len = reader, seq_len
        self._stored_rows = reader.whole_rows + bool(reader.spare_tokens)
        self.num_rows: int = min(self._stored_rows, max_rows or self._stored_rows)

    def rows(self, start: int, stop: int) -> Batch:
        start = whole_number("start", start, 0, self.num_rows)
        stop = whole_number("stop", stop, start, self.num_rows)
        rows = _spread(range(start, stop), self.num_rows, self._stored_rows)
        reads = [(np.arange(len(rows)), self._reader.read(rows))] if len(rows) else []
        batch = assemble(np.full(len(rows), -1), self._seq_len, reads)
        if len(rows) and rows[-1] == self._reader.whole_rows:
            batch.loss_weight[-1, self._reader.spare_tokens :] = 0
            batch.segment_ids[-1, self._reader.spare_tokens :] = -1
        return batch

    @cached_property
    def num_bytes(self) -> float:
        """The UTF-8 size of the text that is scored. A segment's first token is not, and separators count 0."""
        reader, cache = self._reader, self._reader.cache
        step = max(1, PAGE_TOKENS // self._seq_len)
        pages = [range(start, min(start + step, self.num_rows)) for start in range(0, self.num_rows, step)]
        separators = [cache.settings.get("bos_id"), cache.settings.get("eos_id")]
        if cache.row_length or cache.tokenizer.spells_text_exactly(separators):
            return sum(self._spelt_bytes(page) for page in pages)
        starts, lengths = np.concatenate([self._segments(page) for page in pages], axis=1)
        return predicted_bytes(cache, reader.stream, starts, starts + lengths)

    def _spelt_bytes(self, rows: range) -> float:
        batch, token_bytes = self.rows(rows.start, rows.stop), self._reader.cache.tokenizer.token_bytes
        return float(np.sum(batch.loss_weight * token_bytes[batch.tokens], where=~segment_starts(batch.segment_ids)))

    def _segments(self, rows: range) -> Positions:
        """Where in the cache's stream each segment of these rows starts, and how long it is."""
        segment_ids = self.rows(rows.start, rows.stop).segment_ids
        places = np.flatnonzero(segment_starts(segment_ids))
        row, column = np.divmod(places, self._seq_len)
        tokens = _spread(rows, self.num_rows, self._stored_rows)[row] * self._seq_len + column
        starts = [self._reader.stored_token(token) for token in tokens.tolist()]
        return np.stack([starts, np.diff(places, append=np.sum(segment_ids >= 0))])


def validation_set(
    cache: TokenizedCache | str | os.PathLike[str],
    seq_len: int,
    *,
    held_out: bool,
    max_rows: int | None = None,
    max_bytes: int | None = None,
    leave_out: Iterable[int] = (),
) -> ValidationSet:
    """One cache's validation rows, as a mixture would give them.

    With `held_out` they are its validation split. Without, they are its `validation_paths`, or else all of it.
    `max_rows` keeps evenly spread rows. `max_bytes` keeps evenly spread whole documents, as many as hold that much text
    on average, and these are the same documents under any tokenizer. `leave_out` then drops documents by their
    indices, as `find_leaks` gives them.
    """
    opened, seq_len = as_cache(cache), whole_number("seq_len", seq_len, 1, MAX_SEQ_LEN)
    reader = validation_reader(opened.folder.location, opened, seq_len, held_out)
    if max_bytes is not None and max_rows is not None:
        raise DataError("max_rows would choose other text for each tokenizer. Give it or max_bytes, not both.")
    documents = sum(part.record["documents"] for part in reader.stream.parts)
    left_out = [whole_number("Each of leave_out", index, 0, documents - 1) for index in leave_out]
    if max_bytes is not None or left_out:
        chosen = np.setdiff1d(scored_documents(opened, reader.stream.parts, max_bytes), left_out)
        if not len(chosen):
            raise DataError(f"Every document to be scored in {opened.folder.location} is left out.")
        if len(chosen) < documents:
            _keep_documents(reader, chosen)
    return ValidationSet(reader, seq_len, None if max_rows is None else whole_count("max_rows", max_rows))


def scored_splits(cache: Cache, held_out: bool) -> tuple[str, ...]:
    has_own_split = cache.parts("validation") and cache.settings.get("validation_share") is None
    return ("validation",) if held_out or has_own_split else SPLITS


def validation_reader(name: str, cache: Cache, seq_len: int, held_out: bool) -> RowReader:
    reader = RowReader(name, cache, scored_splits(cache, held_out), seq_len)
    if reader.stream.num_tokens == 0:
        remedy = (
            "give store_rows validation rows"
            if cache.row_length
            else "raise `validation_share` or give `validation_paths`"
        )
        raise DataError(
            f'Source "{name}" is scored on held-out documents, and none of its {cache.total("train", "documents"):,} '
            f"was held out. Take it out of validation, or {remedy}."
        )
    return reader


def scored_documents(cache: Cache, parts: Sequence[Part], max_bytes: int | None) -> Positions:
    """The indices of the documents that `max_bytes` keeps, counted through `parts`."""
    if cache.row_length:
        raise DataError(
            f"The cache at {cache.folder.location} holds packed rows, not documents. Limit it with max_rows."
        )
    documents, size = (sum(part.record[key] for part in parts) for key in ("documents", "bytes"))
    limit = size if max_bytes is None else whole_count("max_bytes", max_bytes)
    if limit >= size:
        return np.arange(documents)
    count = max(1, documents * limit // size)
    return _spread(range(count), count, documents)


def _keep_documents(reader: RowReader, chosen: Positions) -> None:
    stream = reader.stream
    starts, lengths, first_token = [], [], 0
    for part in stream.parts:
        here, chosen = np.split(chosen, [chosen.searchsorted(part.record["documents"])])
        if len(here):
            offsets = stream.offsets(part)
            starts.append(first_token + offsets[here])
            lengths.append(offsets[here + 1] - offsets[here])
        chosen = chosen - part.record["documents"]
        first_token += part.record["tokens"]
    reader.keep_only(np.concatenate(starts), np.concatenate(lengths))


def _spread(numbers: range, count: int, size: int) -> Positions:
    """Cuts `size` items into `count` equal stretches, and gives the middle item of those with these numbers."""
    return np.array([(2 * number + 1) * size // (2 * count) for number in numbers], np.int64)
