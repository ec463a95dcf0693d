"""Builds one shard of a text cache. This is the part that runs on an executor's workers."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from itertools import chain, groupby
from typing import Any

import numpy as np
import xxhash
from numpy.typing import ArrayLike, NDArray

from marin_data._cache.arrays import ArrayWriter, damage_to
from marin_data._cache.layout import SPLITS, Json, Part, array_name, shard_record_name, to_bytes
from marin_data._errors import DataError
from marin_data._hashing import checked_json, with_hash
from marin_data._prefetch import map_ahead
from marin_data._storage import Folder
from marin_data._text.cutting import Shard
from marin_data._text.documents import Document, Parsing, PieceReader
from marin_data._text.origins import Origins, origins_of
from marin_data._tokenizer.encoder import Encoder, encoder_for
from marin_data._tokenizer.files import SPEC_FILE
from marin_data._tokenizer.windows import encode_in_windows

_BATCH_DOCUMENTS = 4096
_LONG_DOCUMENT_BYTES = 2**22
_CLOCK_SLACK_SECONDS = 2
_ALWAYS_CHECKED_BYTES = 2**20  # Small files can have the same name and size by chance, and are cheap to read.

_Batch = list[tuple[int, Document]]  # Each with the number of its piece.


@dataclass(frozen=True)
class Settings:
    """What decides a cache's content, beside its input and its tokenizer."""

    parsing: Parsing
    bos_id: int | None
    eos_id: int | None
    validation_share: float | None
    """None where `validation_paths` give the split."""

    @property
    def separators(self) -> tuple[int, ...]:
        return tuple(token for token in (self.bos_id, self.eos_id) if token is not None)

    def record(self) -> Json:
        """What a manifest keeps. It has no key for a template or a separator that is not set."""
        parsing = {name: value for name, value in asdict(self.parsing).items() if value is not None}
        return parsing | {"bos_id": self.bos_id, "eos_id": self.eos_id, "validation_share": self.validation_share}

    def readers(self, shard: Shard) -> list[PieceReader]:
        return [PieceReader(piece, self.parsing) for piece in shard.pieces]


@dataclass(frozen=True)
class ShardTask:
    cache: str
    number: int
    shard: Shard
    settings: Settings
    dtype: str
    tokenizer_hash: str
    stores_sizes: bool
    """Whether each document's size is stored, because its tokens do not tell it."""
    held_out: NDArray[np.uint64]
    """Sorted hashes of texts that must stay out of the training split."""
    key: str
    """A hash of all that the result depends on, short of the input's content."""
    started_at: float


def build_shard(task: ShardTask) -> Json:
    """Returns the shard's record, having built the shard unless an earlier attempt finished it."""
    folder, record_name = Folder(task.cache), shard_record_name(task.number)
    if (content := folder.read(record_name)) is not None:
        record = _intact_record(folder, task, content)
        if record and not changed_input(task.shard, record, task.settings, task.started_at):
            return record
        folder.remove(record_name)

    spec_file = folder.read(f"tokenizer/{SPEC_FILE}") or b""
    if xxhash.xxh3_128_hexdigest(spec_file) != task.tokenizer_hash:
        raise DataError(
            f"A worker did not find this build's tokenizer in {task.cache}. Every worker must see that folder, and "
            "no build with another tokenizer may use it."
        )
    readers = task.settings.readers(task.shard)
    encoder = encoder_for(spec_file, task.settings.separators)
    origins = [origins_of(piece) for piece in task.shard.pieces]
    writers = {split: _PartWriter(folder, task, split, origins) for split in SPLITS}
    skipped: Counter[str] = Counter()
    for is_long, batches in groupby(_batches(readers, encoder.batch_bytes), _is_long):
        if is_long:  # Not read ahead, so that few are in memory at once.
            for batch in batches:
                (destination,) = _destinations(task, batch)
                if destination in writers:
                    writers[destination].append_long(batch, _encode_long(encoder, readers, batch))
                skipped["held_out"] += destination not in writers
            continue
        for batch, ids in map_ahead(partial(_encode, encoder, readers), batches, ahead=2):
            destinations, encoded = _destinations(task, batch), list(ids)
            for split, writer in writers.items():
                chosen = np.flatnonzero(destinations == split).tolist()
                writer.append([batch[index] for index in chosen], [encoded[index] for index in chosen])
            skipped["held_out"] += int(np.sum(destinations == "nowhere"))

    pieces = [
        {"file": reader.piece.file.name, "start": reader.piece.start, "lines": reader.lines}
        | {"hash": reader.hash.hexdigest()}
        | {split: writer.documents_by_piece[number] for split, writer in writers.items()}
        | ({"original_files": cleaned.files} if (cleaned := origins[number]) else {})
        for number, reader in enumerate(readers)
    ]
    record = {
        "key": task.key,
        "pieces": pieces,
        "skipped": dict(sum((reader.skipped for reader in readers), +skipped)),
        "splits": {split: writer.close() for split, writer in writers.items() if writer.documents_by_piece},
    }
    record = with_hash(record)
    folder.write(record_name, to_bytes(record))
    return record


def _intact_record(folder: Folder, task: ShardTask, content: bytes) -> Json | None:
    """An earlier attempt's record, if it is undamaged and this task's, and its arrays match it."""
    record = checked_json(content)
    if record is None or record["key"] != task.key:
        return None
    for split, sizes in record["splits"].items():
        part = Part(task.number, split, task.dtype, sizes)
        if any(damage_to(folder, *part.array(array), expected) for array, expected in sizes["hashes"].items()):
            return None
    return with_hash(record)


def may_have_changed(shard: Shard, since: float) -> list[int]:
    """The pieces that must be read to know that they stand: in a large shard, those touched after `since`."""
    if sum(piece.size for piece in shard.pieces) <= _ALWAYS_CHECKED_BYTES:
        return list(range(len(shard.pieces)))
    times = [piece.file.changed_at for piece in shard.pieces]
    return [number for number, time in enumerate(times) if time is not None and time > since - _CLOCK_SLACK_SECONDS]


def changed_input(shard: Shard, record: Json, settings: Settings, since: float) -> str | None:
    """The first file whose documents are no longer those that `record` was built from."""
    readers = settings.readers(shard)
    for number in may_have_changed(shard, since):
        for _ in (reader := readers[number]):
            pass
        if (reader.hash.hexdigest(), reader.lines) != tuple(record["pieces"][number][k] for k in ("hash", "lines")):
            return reader.piece.file.location
    return None


def _batches(readers: Sequence[PieceReader], batch_bytes: int) -> Iterator[_Batch]:
    batch: _Batch = []
    size = 0
    for number, reader in enumerate(readers):
        for document in reader:
            if document.size > _LONG_DOCUMENT_BYTES and batch:
                yield batch
                batch, size = [], 0
            batch.append((number, document))
            size += document.size
            if size >= min(batch_bytes, _LONG_DOCUMENT_BYTES) or len(batch) == _BATCH_DOCUMENTS:
                yield batch
                batch, size = [], 0
    if batch:
        yield batch


def _encode(encoder: Encoder, readers: Sequence[PieceReader], batch: _Batch) -> tuple[_Batch, Iterator[NDArray[Any]]]:
    try:
        return batch, encoder.encode([document.text for _, document in batch])
    except DataError:
        for piece, document in batch:  # One at a time, to learn which it was.
            try:
                encoder.encode([document.text])
            except DataError as error:
                raise DataError(f"{readers[piece].where(document.line)}: {error}.") from error
        raise


def _is_long(batch: _Batch) -> bool:
    return batch[0][1].size > _LONG_DOCUMENT_BYTES


def _encode_long(encoder: Encoder, readers: Sequence[PieceReader], batch: _Batch) -> Iterator[NDArray[Any]]:
    ((piece, document),) = batch
    try:
        yield from encode_in_windows(lambda window: next(encoder.encode([window])), document.text)
    except DataError as error:
        raise DataError(f"{readers[piece].where(document.line)}: {error}.") from error


def _destinations(task: ShardTask, batch: _Batch) -> NDArray[np.str_]:
    """The split that each document goes to. It depends on the text alone, so copies stay together."""
    hashes = np.array([document.hash for _, document in batch], np.uint64)
    if task.settings.validation_share is not None:
        return np.where(hashes < np.uint64(int(task.settings.validation_share * 2**64)), "validation", "train")
    if len(task.held_out) == 0:
        return np.full(len(batch), task.shard.role)
    return np.where(task.held_out.take(task.held_out.searchsorted(hashes), mode="clip") == hashes, "nowhere", "train")


class _PartWriter:
    def __init__(self, folder: Folder, task: ShardTask, split: str, origins: list[Origins | None]) -> None:
        self._eos, self._dtype, self._origins = task.settings.eos_id, task.dtype, origins
        self._before, self._after = (
            [] if token is None else [np.array([token])] for token in (task.settings.bos_id, self._eos)
        )
        dtypes = {"tokens": task.dtype, "offsets": "int64", "lines": "int64"}
        if task.stores_sizes:
            dtypes["bytes"] = "int64"
        self._arrays = {
            name: ArrayWriter(folder, array_name(task.number, split, name), dtypes[name]) for name in dtypes
        }
        self._arrays["offsets"].append([0])
        self._bytes = self._eos_count = 0
        self.documents_by_piece: Counter[int] = Counter()

    def append(self, batch: _Batch, encoded: list[NDArray[Any]]) -> None:
        if not batch:
            return
        runs = [run for ids in encoded for run in (*self._before, ids, *self._after)]
        lengths = [len(ids) + len(self._before) + len(self._after) for ids in encoded]
        self._end_documents(batch, self._arrays["tokens"].length + np.cumsum(lengths))
        self._append_tokens(np.concatenate(runs, dtype=self._dtype, casting="unsafe"))

    def append_long(self, batch: _Batch, runs: Iterator[NDArray[Any]]) -> None:
        """Appends one document, whose ids come in several runs."""
        for run in chain(self._before, runs, self._after):
            self._append_tokens(run)
        self._end_documents(batch, [self._arrays["tokens"].length])

    def _append_tokens(self, tokens: NDArray[Any]) -> None:
        self._arrays["tokens"].append(tokens)
        self._eos_count += int(np.count_nonzero(tokens == self._eos)) if self._after else 0

    def _end_documents(self, batch: _Batch, ends: ArrayLike) -> None:
        self._arrays["offsets"].append(ends)
        self._arrays["lines"].append([self._line(piece, document) for piece, document in batch])
        if "bytes" in self._arrays:
            self._arrays["bytes"].append([document.size for _, document in batch])
        self._bytes += sum(document.size for _, document in batch)
        self.documents_by_piece.update(piece for piece, _ in batch)

    def _line(self, piece: int, document: Document) -> int:
        cleaned = self._origins[piece]
        return cleaned.places[document.line - 1] if cleaned else document.line

    def close(self) -> Json:
        documents = self._arrays["lines"].length
        return {
            "tokens": self._arrays["tokens"].length,
            "documents": documents,
            "bytes": self._bytes,
            "delimited": self._eos_count == documents,
            "hashes": {array: writer.close() for array, writer in self._arrays.items()},
        }
