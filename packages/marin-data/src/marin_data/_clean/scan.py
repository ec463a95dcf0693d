"""Reads one shard, judges each document on its own, and stores what the later stages need, in chunks."""

import base64
import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import orjson
import xxhash

from marin_data._cache.layout import LINES_PER_FILE, Json
from marin_data._clean.against import Against
from marin_data._clean.keep import Keep
from marin_data._clean.similarity import shingle
from marin_data._clean.work import AGAINST, CHUNK_DOCUMENTS, FILTER, HELD_OUT, KEPT, KEY_RANGES, Work
from marin_data._errors import DataError
from marin_data._leaks.passages import fold
from marin_data._text.cutting import Shard
from marin_data._text.documents import Document, Parsing, PieceReader
from marin_data._text.origins import origins_of

DIGEST_BYTES = 16
_BATCH_BYTES = 2**18
_BATCH_DOCUMENTS = 2**10


@dataclass(frozen=True)
class Scanning:
    work: Work
    parsing: Parsing
    validation_share: float
    dedup: str | None
    keep: Keep | None
    against: Against | None
    chunk_bytes: int
    """A compressed file is one shard however large it is, so this is what bounds the memory."""


class _Entry(NamedTuple):
    text: bytes
    record: bytes
    file: str
    line: int
    is_held_out: bool
    passes_filter: bool


def scan_shard(scanning: Scanning, task: tuple[int, Shard]) -> Json:
    """Returns the shard's summary, having scanned the shard unless an earlier attempt did."""
    (number, shard), work = task, scanning.work
    if not work.has(summary := f"summaries/{number}"):
        readers = [PieceReader(piece, scanning.parsing, other_fields=True) for piece in shard.pieces]
        chunks, chunk = list[Json](), _Chunk()
        for batch in _batches(scanning, shard, readers):
            if chunk.size >= scanning.chunk_bytes or len(chunk.records) + len(batch) > CHUNK_DOCUMENTS:
                chunks.append(chunk.store(work, f"{number}-{len(chunks)}"))
                chunk = _Chunk()
            chunk.add(scanning, batch)
        if chunk.records:
            chunks.append(chunk.store(work, f"{number}-{len(chunks)}"))
        skipped = sum((reader.skipped for reader in readers), Counter[str]())
        lines = [reader.lines for reader in readers]
        work.write(summary, [orjson.dumps({"chunks": chunks, "lines": lines, "skipped": skipped})])
    return dict(orjson.loads(work.read(summary)[0]))


def _batches(scanning: Scanning, shard: Shard, readers: list[PieceReader]) -> Iterator[list[_Entry]]:
    batch, size = list[_Entry](), 0
    text_key, held_out_below = scanning.parsing.text_key, int(scanning.validation_share * 2**64)
    for reader in readers:
        origins = origins_of(reader.piece)
        for document in reader:
            file, line = reader.piece.file.name, document.line
            if origins:
                index, line = divmod(origins.places[line - 1], LINES_PER_FILE)
                file = origins.files[index]
            record = _json_line(reader.record, text_key, document.text)
            is_held_out = shard.role == "validation" or document.hash < held_out_below
            passes = scanning.keep is None or _passes(scanning.keep, reader, document)
            batch.append(_Entry(document.text.encode(), record, file, line, is_held_out, passes))
            size += len(record)
            if size >= min(_BATCH_BYTES, scanning.chunk_bytes) or len(batch) == _BATCH_DOCUMENTS:
                yield batch
                batch, size = [], 0
    if batch:
        yield batch


def _passes(keep: Keep, reader: PieceReader, document: Document) -> bool:
    try:
        verdict = keep(document.text)
    except Exception as error:
        raise DataError(f"{reader.where(document.line)}: the filter raised {error!r}.") from error
    if not isinstance(verdict, bool | np.bool_):
        raise DataError(f"{reader.where(document.line)}: the filter returned {verdict!r:.40}, not True or False.")
    return bool(verdict)


def _json_line(record: object, text_key: str, text: str) -> bytes:
    """The record, with the document as its text."""
    fields = _with_text(record, text_key, text)
    line = json.dumps(fields, ensure_ascii=False, default=_as_string)
    for line_break in "\x85\u2028\u2029":  # Some readers end a line at these.
        line = line.replace(line_break, f"\\u{ord(line_break):04x}")
    return line.encode(errors="backslashreplace") + b"\n"


def _with_text(value: Any, key: str, text: str) -> Any:
    """Follows the dots of `key`, as reading does."""
    step, _, rest = key.partition(".")
    if isinstance(value, list) and step.isdecimal():
        return [
            *value[: int(step)],
            _with_text(value[int(step)], rest, text) if rest else text,
            *value[int(step) + 1 :],
        ]
    if not isinstance(value, dict):
        return {key: text}
    return value | ({key: text} if key in value or step not in value else {step: _with_text(value[step], rest, text)})


def _as_string(value: object) -> str:
    """For what Parquet can hold and JSON cannot."""
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


class _Chunk:
    def __init__(self) -> None:
        self.size = 0
        self.records: list[bytes] = []
        self._files: dict[str, int] = {}
        self._places: list[int] = []
        self._reasons, self._held_out = bytearray(), bytearray()
        self._prints: list[bytes] = []  # Each document's digest, and then its shingles.
        self._keys = [np.empty((0, 2), np.uint64)]  # Each with its document's id, less the chunk's part of it.

    def add(self, scanning: Scanning, batch: list[_Entry]) -> None:
        needs_folding = scanning.against or scanning.dedup == "near"
        folded = [fold(entry.text) for entry in batch] if needs_folding else []
        reasons = np.array([KEPT if entry.passes_filter else FILTER for entry in batch], np.uint8)
        if scanning.against:
            reasons[(reasons == KEPT) & scanning.against.overlaps(folded)] = AGAINST
        if scanning.dedup:
            prints = [xxhash.xxh3_128_digest(entry.text) for entry in batch]
            keys = np.frombuffer(b"".join(prints), "<u8").reshape(len(batch), 2)[:, :1]
            if scanning.dedup == "near":
                shingles, band_keys = shingle(folded)
                prints = [digest + each.tobytes() for digest, each in zip(prints, shingles, strict=True)]
                keys = np.hstack([keys, band_keys])
            ids = [index + HELD_OUT * entry.is_held_out for index, entry in enumerate(batch, len(self.records))]
            with_ids = np.stack(np.broadcast_arrays(keys, np.array(ids, np.uint64)[:, None]), axis=-1)
            self._keys.append(with_ids[reasons == KEPT].reshape(-1, 2))
            self._prints += prints
        self._reasons += reasons.tobytes()
        for entry in batch:
            self.size += len(entry.record)
            self.records.append(entry.record)
            self._held_out.append(entry.is_held_out)
            self._places.append(self._files.setdefault(entry.file, len(self._files)) * LINES_PER_FILE + entry.line)

    def store(self, work: Work, name: str) -> Json:
        keys = np.concatenate(self._keys)
        ranges = (keys[:, 0] % KEY_RANGES).astype(np.uint16)
        by_range = np.split(
            keys[ranges.argsort(kind="stable")], np.bincount(ranges, minlength=KEY_RANGES).cumsum()[:-1]
        )
        work.write(f"{name}.keys", [each.tobytes() for each in by_range])
        work.write(f"{name}.prints", self._prints)
        work.write(f"{name}.records", self.records)
        work.write(f"{name}.verdicts", [bytes(self._reasons), bytes(self._held_out)])
        work.write(f"{name}.origins", [json.dumps([list(self._files), self._places]).encode()])
        return {"name": name, "keys": len(keys)}
