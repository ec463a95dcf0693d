"""An opened mixture: an endless stream of rows, any of which can be read directly."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from marin_data._cache.finished import Cache
from marin_data._errors import DataError, whole_number
from marin_data._hashing import hash_json
from marin_data._mixture.rows import PAGE_TOKENS, Batch, Columns, RowReader, assemble
from marin_data._mixture.validation import ValidationSet, validation_reader
from marin_data._order.interleave import Interleave, Positions, Stage
from marin_data._order.row_order import RowOrder
from marin_data._order.sample import sample_runs
from marin_data._order.shuffle import BlockShuffleConfig, Shuffle, shuffle_as_json
from marin_data._order.weights import UNITS, quantise
from marin_data._prefetch import map_ahead
from marin_data._storage import REMOTE_THREADS
from marin_data._tokenizer.encoder import decoder_for
from marin_data._tokenizer.files import SPEC_FILE

MAX_TOKENS_PER_CALL = 2**31


@dataclass(frozen=True)
class SourceUsage:
    """What a run draws from one source."""

    name: str
    share: float
    """Its share of the rows, by the weights, over all stages."""
    tokens: int
    available_tokens: int
    """Tokens in one epoch: those of its sample, if the source is cut down."""
    epochs: float


@dataclass(frozen=True)
class RowSegment:
    """One document's stretch of a row. Packed rows came from no file, and have None for `file` and `line`."""

    source: str
    start: int
    stop: int
    text: str
    file: str | None
    line: int | None


@dataclass(frozen=True)
class Reading:
    """How a mixture's caches are read: the checked settings of `LmDataConfig` and of its `open`."""

    shares: Mapping[int, Mapping[str, float]]
    """The weights of each stage, by the row at which it starts."""
    shuffle: Shuffle
    seed: int
    unique_tokens: Mapping[str, int]
    unique_share: Mapping[str, float]
    max_epochs: Mapping[str, float]
    validation: Sequence[str]
    held_out: frozenset[str]
    seq_len: int
    max_validation_rows: int | None
    total_rows: int | None
    memory_bytes: int


class MixtureData:
    """What `LmDataConfig.open` returns. It can be shared between threads, and pickled."""

    def __init__(self, reading: Reading, caches: Mapping[str, Cache]) -> None:
        self._reading, self._caches = reading, caches
        seq_len, stages = reading.seq_len, [Stage(start, quantise(shares)) for start, shares in reading.shares.items()]
        self.seq_len: int = seq_len
        self.sources: tuple[str, ...] = tuple(dict.fromkeys(name for stage in stages for name in stage.units))
        """The training sources: by the stage in which they join, then by name."""
        self.vocab_size: int = caches[self.sources[0]].manifest["tokenizer"]["vocab_size"]

        self._readers = {name: _training_reader(name, caches[name], reading) for name in self.sources}
        self._digests = {name: reader.stream.digest() for name, reader in self._readers.items()}
        self._interleave = Interleave(stages)
        sizes = {name: reader.whole_rows for name, reader in self._readers.items()}
        self._order = RowOrder(self._interleave, sizes, reading.shuffle, reading.seed)
        self._is_remote = any(cache.folder.scheme != "file" for cache in caches.values())
        self._share_out_memory(reading.memory_bytes)

        trained = set(self._digests.values())

        def scored(name: str) -> ValidationSet:
            # Compared by content, so that one cache under two names is not scored on its training text either.
            is_trained_on = bool(caches[name].parts("train")) and caches[name].stream("train").digest() in trained
            reader = validation_reader(name, caches[name], seq_len, is_trained_on or name in reading.held_out)
            return ValidationSet(reader, seq_len, reading.max_validation_rows)

        self.validation: Mapping[str, ValidationSet] = {name: scored(name) for name in reading.validation}
        self._check_epochs(reading.total_rows or 0)

    def __reduce__(self) -> tuple[Any, ...]:
        return MixtureData, (self._reading, self._caches)

    def rows(self, start: int, stop: int) -> Batch:
        """Rows `start` to `stop`. Each is a pure function of the config and its number."""
        start = whole_number("start", start)
        stop = whole_number("stop", stop, start)
        if (stop - start) * self.seq_len > MAX_TOKENS_PER_CALL:
            raise DataError(f"One call reads at most {MAX_TOKENS_PER_CALL:,} tokens, not {stop - start:,} rows.")
        if self._reading.max_epochs and stop > (self._reading.total_rows or 0):
            self._check_epochs(stop)
        sources, rows = self._order.between(start, stop)

        def read(source: int) -> tuple[Positions, Columns]:
            places = np.flatnonzero(sources == source)
            return places, self._readers[self.sources[source]].read(rows[places])

        present = np.flatnonzero(np.bincount(sources)).tolist()
        if not self._is_remote:
            return assemble(sources, self.seq_len, map(read, present))
        with ThreadPoolExecutor(REMOTE_THREADS) as pool:
            return assemble(sources, self.seq_len, pool.map(read, present))

    def row_sources(self, start: int, stop: int) -> list[str]:
        """The name of the source of each of those rows. It reads no tokens."""
        start = whole_number("start", start)
        sources, _ = self._order.between(start, whole_number("stop", stop, start))
        return [self.sources[source] for source in sources.tolist()]

    def batches(
        self, batch_size: int, *, start_step: int = 0, host: int = 0, hosts: int = 1, prefetch: int = 2
    ) -> Iterator[Batch]:
        """This host's slice of each batch from `start_step`, read ahead on a thread.

        It ends with the last whole batch inside `total_rows`, or never if that was not given.
        """
        batch_size, hosts = whole_number("batch_size", batch_size, 1), whole_number("hosts", hosts, 1)
        if batch_size % hosts:
            raise DataError(f"A batch of {batch_size} rows cannot be split evenly between {hosts} hosts.")
        size = batch_size // hosts
        offset = whole_number("host", host, 0, hosts - 1) * size
        first = whole_number("start_step", start_step)
        total_rows = self._reading.total_rows
        steps = itertools.count(first) if total_rows is None else range(first, total_rows // batch_size)
        starts = (step * batch_size + offset for step in steps)
        return map_ahead(lambda start: self.rows(start, start + size), starts, whole_number("prefetch", prefetch))

    def usage(self, rows: int) -> tuple[SourceUsage, ...]:
        """What the first `rows` rows draw from each of `sources`. It reads no tokens."""
        rows = whole_number("rows", rows)
        drawn, span = self._interleave.rows_drawn(rows), max(rows, 1)
        shares, stages = defaultdict[str, float](float), self._reading.shares
        for (start, weights), end in zip(stages.items(), [*list(stages)[1:], span], strict=True):
            for name, weight in weights.items():
                shares[name] += weight * (max(0, min(end, span) - start) / span)
        return tuple(
            SourceUsage(
                name=name,
                share=shares[name],
                tokens=drawn[name] * self.seq_len,
                available_tokens=reader.whole_rows * self.seq_len,
                epochs=drawn[name] / reader.whole_rows,
            )
            for name, reader in self._readers.items()
        )

    def identity(self, rows: int) -> str:
        """A hash of all that decides the first `rows` rows, and of nothing that comes after them."""
        rows = whole_number("rows", rows)
        stages = [stage for stage in self._interleave.stages if stage.start < rows]
        sources = {name: self._source_identity(name) for stage in stages for name in stage.units}
        reading = self._reading
        shuffle = [shuffle_as_json(reading.shuffle), reading.seed] if rows and reading.shuffle else None
        return hash_json([rows, self.seq_len, [[stage.start, stage.units] for stage in stages], sources, shuffle])

    def trace(self, row: int) -> tuple[RowSegment, ...]:
        """A row's segments, each with its text and the file and line that it came from."""
        row = whole_number("row", row, 0, 2**62 - 1)
        (source,), (source_row,) = self._order.between(row, row + 1)
        name, batch = self.sources[source], self.rows(row, row + 1)
        reader, segment_ids = self._readers[name], batch.segment_ids[0]
        decode = decoder_for(reader.cache.tokenizer.files[SPEC_FILE])
        segments = []
        for segment in np.unique(segment_ids[segment_ids >= 0]):
            places = np.flatnonzero(segment_ids == segment)
            start, stop, file, line = int(places[0]), int(places[-1]) + 1, None, None
            if not reader.cache.row_length:
                token = reader.stored_token(int(source_row) * self.seq_len + start)
                ((part, offset, _),) = reader.stream.overlaps(token, token + 1)
                document = int(reader.stream.offsets(part).searchsorted(offset, side="right")) - 1
                file, line = reader.cache.origin(part, document)
            segments.append(RowSegment(name, start, stop, decode(batch.tokens[0, start:stop].tolist()), file, line))
        return tuple(segments)

    def _source_identity(self, name: str) -> list[object]:
        reader = self._readers[name]
        return [self._digests[name], reader.row_length, *([reader.whole_rows] if reader.excerpt else [])]

    def _check_epochs(self, rows: int) -> None:
        limits = self._reading.max_epochs
        excess = [
            f'"{usage.name}" would be read {usage.epochs:,.4g} times (limit {limits[usage.name]:g})'
            for usage in (self.usage(rows) if limits else ())
            if usage.epochs > limits.get(usage.name, math.inf)
        ]
        if excess:
            raise DataError(
                f"In {rows:,} rows of {self.seq_len:,} tokens, {'; '.join(excess)}. "
                "Lower the weight, add data, shorten the run, or raise `max_epochs`."
            )

    def _share_out_memory(self, memory_bytes: int) -> None:
        """Lets each source keep the rows that it will soon need, heaviest first. The rest are read row by row."""
        shuffle, weights = self._reading.shuffle, dict.fromkeys(self.sources, 0)
        for stage in self._interleave.stages:
            weights |= {name: max(units, weights[name]) for name, units in stage.units.items()}
        for name in sorted(weights, key=lambda name: -weights[name]):
            reader = self._readers[name]
            page_rows = min(reader.whole_rows, max(1, PAGE_TOKENS // reader.row_length))
            pages = -(-reader.whole_rows // page_rows)
            if shuffle is False:
                pages = min(pages, 2)
            elif isinstance(shuffle, BlockShuffleConfig):
                window_pages = shuffle.window_blocks + 3  # Its short block may straddle two, and its odd row is apart.
                if window_pages * shuffle.io_block_size < reader.whole_rows:
                    page_rows, pages = shuffle.io_block_size, window_pages
            if (needed := pages * page_rows * reader.row_bytes) <= memory_bytes:
                reader.keep_pages(page_rows, pages)
                memory_bytes -= needed


def facts_behind(data: MixtureData, rows: int) -> dict[str, str]:
    """What `data.identity(rows)` hashes, in words that can tell a user what has changed."""
    facts, reading = {"seq_len": str(data.seq_len)}, data._reading
    for stage in (stage for stage in data._interleave.stages if stage.start < rows):
        when = f" from row {stage.start:,}" if stage.start else ""
        for name, units in stage.units.items():
            facts[f'the share of "{name}"{when}'] = f"{units / UNITS:.12g}"
            facts[f'the hash of the tokens of "{name}"'] = data._digests[name][:16]
            facts[f'the count of rows in "{name}"'] = f"{data._readers[name].whole_rows:,}"
    if rows:
        facts["shuffle"] = repr(shuffle_as_json(reading.shuffle))
    return facts | ({"the seed": str(reading.seed)} if rows and reading.shuffle else {})


def _training_reader(name: str, cache: Cache, reading: Reading) -> RowReader:
    reader = RowReader(name, cache, ("train",), reading.seq_len)
    if reader.whole_rows == 0:
        raise DataError(
            f'Source "{name}" has {reader.stream.num_tokens:,} training tokens, less than one row of '
            f"{reading.seq_len:,}. Give it more text, or take it out of training."
        )
    kept = reader.whole_rows
    if name in reading.unique_tokens:
        if not (kept := reading.unique_tokens[name] // reading.seq_len):
            raise DataError(
                f'unique_tokens for "{name}" is {reading.unique_tokens[name]:,}, less than one row of '
                f"{reading.seq_len:,}. Raise it."
            )
    elif name in reading.unique_share:
        kept = max(1, round(reading.unique_share[name] * reader.whole_rows))
    if kept < reader.whole_rows:
        starts, lengths = sample_runs(reader.whole_rows, kept)
        reader.keep_only(starts * reader.row_length, lengths * reader.row_length)
    return reader
