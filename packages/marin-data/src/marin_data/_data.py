"""An opened mixture: an endless stream of rows, any of which can be read directly."""

import itertools
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from marin_data._cache import Cache
from marin_data._encoder import decoder_for
from marin_data._errors import DataError, whole_number
from marin_data._hashing import hash_json
from marin_data._interleave import Interleave, Positions, Stage
from marin_data._layout import SPLITS
from marin_data._order import RowOrder
from marin_data._prefetch import map_ahead
from marin_data._rows import PAGE_TOKENS, Batch, Columns, RowReader, assemble
from marin_data._shuffle import BlockShuffleConfig, shuffle_as_json
from marin_data._tokenizer import SPEC_FILE
from marin_data._validation import ValidationSet
from marin_data._weights import quantise

if TYPE_CHECKING:
    from marin_data._mixture import LmDataConfig

MAX_TOKENS_PER_CALL = 2**31
REMOTE_THREADS = 16


@dataclass(frozen=True)
class SourceUsage:
    """What a run draws from one source."""

    name: str
    share: float
    """Its share of the rows, by the weights, over all stages."""
    tokens: int
    available_tokens: int
    """Tokens in one epoch."""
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


class MixtureData:
    """What `LmDataConfig.open` returns. It can be shared between threads, and pickled."""

    def __init__(
        self,
        config: "LmDataConfig",
        caches: Mapping[str, Cache],
        seq_len: int,
        max_validation_rows: int | None,
        total_rows: int | None,
        memory_bytes: int,
    ) -> None:
        self._arguments = config, caches, seq_len, max_validation_rows, total_rows, memory_bytes
        self._config, self._total_rows = config, total_rows
        stages = [
            Stage(start, quantise(shares)) for start, shares in [(0, config.train_weights), *config.schedule.items()]
        ]
        self.seq_len: int = seq_len
        self.sources: tuple[str, ...] = tuple(dict.fromkeys(name for stage in stages for name in stage.units))
        """The training sources: by the stage in which they join, then by name."""
        self.vocab_size: int = caches[self.sources[0]].manifest["tokenizer"]["vocab_size"]

        self._readers = {name: _training_reader(name, caches[name], seq_len) for name in self.sources}
        self._digests = {name: reader.stream.digest() for name, reader in self._readers.items()}
        self._interleave = Interleave(stages)
        sizes = {name: reader.whole_rows for name, reader in self._readers.items()}
        self._order = RowOrder(self._interleave, sizes, config.shuffle, config.seed or 0)
        self._is_remote = any(cache.folder.scheme != "file" for cache in caches.values())
        self._share_out_memory(memory_bytes)

        trained = set(self._digests.values())
        readers = {
            name: _validation_reader(name, caches[name], seq_len, trained, name in config.held_out)
            for name in config.validation
        }
        self.validation: Mapping[str, ValidationSet] = {
            name: ValidationSet(reader, seq_len, max_validation_rows) for name, reader in readers.items()
        }

    def __reduce__(self) -> tuple[Any, ...]:
        return MixtureData, self._arguments

    def rows(self, start: int, stop: int) -> Batch:
        """Rows `start` to `stop`. Each is a pure function of the config and its number."""
        start = whole_number("start", start)
        stop = whole_number("stop", stop, start)
        if (stop - start) * self.seq_len > MAX_TOKENS_PER_CALL:
            raise DataError(f"One call reads at most {MAX_TOKENS_PER_CALL:,} tokens, not {stop - start:,} rows.")
        sources, rows = self._order.between(start, stop)

        def read(source: int) -> tuple[Positions, Columns]:
            places = np.flatnonzero(sources == source)
            return places, self._readers[self.sources[source]].read(rows[places])

        present = np.flatnonzero(np.bincount(sources)).tolist()
        if not self._is_remote:
            return assemble(sources, self.seq_len, map(read, present))
        with ThreadPoolExecutor(REMOTE_THREADS) as pool:
            return assemble(sources, self.seq_len, pool.map(read, present))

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
        steps = itertools.count(first) if self._total_rows is None else range(first, self._total_rows // batch_size)
        starts = (step * batch_size + offset for step in steps)
        return map_ahead(lambda start: self.rows(start, start + size), starts, whole_number("prefetch", prefetch))

    def usage(self, rows: int) -> tuple[SourceUsage, ...]:
        """What the first `rows` rows draw from each of `sources`. It reads no tokens."""
        rows = whole_number("rows", rows)
        drawn, span = self._interleave.rows_drawn(rows), max(rows, 1)
        shares = dict.fromkeys(self._config.components, 0.0)
        stages = [(0, self._config.train_weights), *self._config.schedule.items()]
        for (start, weights), end in zip(stages, [*self._config.schedule, span], strict=True):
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
        sources = {
            name: [self._digests[name], self._readers[name].row_length] for stage in stages for name in stage.units
        }
        shuffle = [shuffle_as_json(self._config.shuffle), self._config.seed] if rows and self._config.shuffle else None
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
                token = int(source_row) * self.seq_len + start
                ((part, offset, _),) = reader.stream.overlaps(token, token + 1)
                document = int(reader.stream.offsets(part).searchsorted(offset, side="right")) - 1
                file, line = reader.cache.origin(part, document)
            segments.append(RowSegment(name, start, stop, decode(batch.tokens[0, start:stop].tolist()), file, line))
        return tuple(segments)

    def _share_out_memory(self, memory_bytes: int) -> None:
        """Lets each source keep the rows that it will soon need, heaviest first. The rest are read row by row."""
        shuffle, weights = self._config.shuffle, dict.fromkeys(self.sources, 0)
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


def _training_reader(name: str, cache: Cache, seq_len: int) -> RowReader:
    reader = RowReader(name, cache, ("train",), seq_len)
    if reader.whole_rows == 0:
        raise DataError(
            f'Source "{name}" has {reader.stream.num_tokens:,} training tokens, less than one row of {seq_len:,}. '
            "Give it more text, or take it out of training."
        )
    return reader


def _validation_reader(name: str, cache: Cache, seq_len: int, trained: set[str], is_held_out: bool) -> RowReader:
    has_own_split = cache.parts("validation") and cache.manifest.get("settings", {}).get("validation_share") is None
    # Compared by content, so that one cache under two names is not scored on its training text either.
    is_trained_on = bool(cache.parts("train")) and cache.stream("train").digest() in trained
    splits = ("validation",) if is_held_out or has_own_split or is_trained_on else SPLITS
    reader = RowReader(name, cache, splits, seq_len)
    if reader.stream.num_tokens == 0:
        remedy = (
            "give store_rows validation rows" if cache.row_length else "raise validation_share or give validation_paths"
        )
        raise DataError(
            f'Source "{name}" is scored on held-out documents, and none of its {cache.total("train", "documents"):,} '
            f"was held out. Take it out of validation, or {remedy}."
        )
    return reader
