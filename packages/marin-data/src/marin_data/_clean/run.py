"""A cleaning's stages in order: scan the shards, drop the copies, and write what stays."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import astuple
from functools import partial
from itertools import islice

import numpy as np
import xxhash
from numpy.typing import NDArray

from marin_data._cache.layout import LINES_PER_FILE, Json
from marin_data._clean.against import Against
from marin_data._clean.config import CleanConfig, Cleaned, Dropped, Excerpt
from marin_data._clean.copies import drop_copies
from marin_data._clean.keep import keep_identity, load_keep
from marin_data._clean.output import VALIDATION, WORK, Chunk, finish, is_own_file, require_free, write_chunk
from marin_data._clean.scan import Scanning, scan_shard
from marin_data._clean.work import AGAINST, CHUNK_DOCUMENTS, FILTER, HELD_OUT, KEPT, REASONS, Work, locate
from marin_data._errors import log
from marin_data._hashing import hash_json
from marin_data._leaks.search import encoded, excerpt
from marin_data._parallel import map_tasks
from marin_data._storage import Folder
from marin_data._text.cutting import Shard, plan_shards
from marin_data._text.documents import PieceReader
from marin_data._text.fields import Fields
from marin_data._text.origins import UNFINISHED
from marin_data._text.source import TextSource, find_inputs, no_documents, parsing_of

_WORK_VERSION = 1
_SAMPLES = 3
_SCANNING_SHARE = 0.8


def clean(
    config: CleanConfig, executor: Executor | None = None, progress: Callable[[float], None] | None = None
) -> Cleaned:
    """Writes the cleaned text, going on from an attempt that was interrupted, and replacing one that finished.

    Shards run on `executor`, or else in this process; the result is the same. `progress` gets the fraction done.
    """
    folder, report = Folder(config.output_path), progress or (lambda _: None)
    require_free(folder)
    shards = _plan(config, folder)
    scanning, summaries = _scanning(config, folder, shards), []
    for summary in map_tasks(partial(scan_shard, scanning), enumerate(shards), executor):
        summaries.append(summary)
        report(_SCANNING_SHARE * len(summaries) / len(shards))
    chunks = list(_chunks(scanning.work, shards, summaries))
    if not chunks:
        raise no_documents(config.source, [piece.file for shard in shards for piece in shard.pieces])

    verdicts = _Verdicts(chunks)
    if config.dedup:
        keys = sum(chunk["keys"] for summary in summaries for chunk in summary["chunks"])
        for copy in drop_copies(scanning.work, [chunk.name for chunk in chunks], keys, verdicts.reasons, executor):
            verdicts.offer_sample(copy.reason, copy.document, copy.original)
    skipped = {kind: sum(summary["skipped"].get(kind, 0) for summary in summaries) for kind in ("bad", "empty")}
    result = verdicts.result(Fields(config.source.text_key, None), skipped)

    folder.write(UNFINISHED, b"")
    written: set[str] = set()
    for done, names in enumerate(map_tasks(partial(write_chunk, folder.location), verdicts.staying(), executor), 1):
        written.update(names)
        report(_SCANNING_SHARE + (1 - _SCANNING_SHARE) * done / (len(chunks) + 1))
    finish(folder, written)
    report(1)
    return result


def _plan(config: CleanConfig, folder: Folder) -> list[Shard]:
    inputs, parsing = find_inputs(config.source, partial(is_own_file, folder)), parsing_of(config.source)
    for warning in inputs.warnings:
        log(warning)
    return plan_shards(inputs, config.shard_bytes, parsing)


def _scanning(config: CleanConfig, folder: Folder, shards: list[Shard]) -> Scanning:
    """The work's folder is named for all that it depends on, so that no attempt takes up that of another."""
    source, keep, parsing = config.source, load_keep(config.keep), parsing_of(config.source)
    share = 0 if source.validation_paths else source.validation_share
    groups = [_texts(name, config.against[name]) for name in sorted(config.against)]
    inputs = [[shard.describe(), [(p.file.location, p.file.changed_at) for p in shard.pieces]] for shard in shards]
    against = [[xxhash.xxh3_64_intdigest(text) for text in group] for group in groups]
    key = hash_json([_WORK_VERSION, inputs, astuple(parsing), share, config.dedup, keep_identity(keep), against])
    work = Work(f"{folder.location}/{WORK}/{hash_json([key, config.shard_bytes])[:32]}")
    return Scanning(
        work, parsing, share, config.dedup, keep, Against(groups) if groups else None, 2 * config.shard_bytes
    )


def _texts(name: str, texts: TextSource | Sequence[str]) -> list[bytes]:
    if not isinstance(texts, TextSource):
        return encoded(name, texts)
    inputs = find_inputs(texts)
    readers = (PieceReader(file.whole(), parsing_of(texts)) for file in inputs.train + inputs.validation)
    return [document.text.encode() for reader in readers for document in reader]


def _chunks(work: Work, shards: list[Shard], summaries: list[Json]) -> Iterator[Chunk]:
    lines, number = Counter[str](), 0
    for shard, summary in zip(shards, summaries, strict=True):
        folder = f"{VALIDATION}/" if shard.role == "validation" else ""
        earlier = {piece.file.name: lines[piece.file.location] for piece in shard.pieces if piece.start}
        for chunk in summary["chunks"]:
            yield Chunk(work, chunk["name"], f"{folder}clean-{number:06d}.jsonl", earlier)
            number += 1
        for piece, count in zip(shard.pieces, summary["lines"], strict=True):
            lines[piece.file.location] += count


class _Verdicts:
    """Why each document goes, if it does. It takes two bytes for each."""

    def __init__(self, chunks: list[Chunk]) -> None:
        self._chunks, self.reasons, self._held_out = chunks, list[bytearray](), []
        self._samples: dict[int, list[tuple[int, int | None]]] = defaultdict(list)
        for number, chunk in enumerate(chunks):
            reasons, held_out = chunk.work.read(f"{chunk.name}.verdicts")
            self.reasons.append(bytearray(reasons))
            self._held_out.append(np.frombuffer(held_out, np.bool_))
            for reason in (FILTER, AGAINST):
                indices = np.flatnonzero((np.frombuffer(reasons, np.uint8) == reason) & ~self._held_out[-1])
                for index in islice(indices, _SAMPLES):
                    self.offer_sample(reason, number * CHUNK_DOCUMENTS + int(index), None)

    def offer_sample(self, reason: int, document: int, original: int | None) -> None:
        if document < HELD_OUT and len(self._samples[reason]) < _SAMPLES:
            self._samples[reason].append((document, original))

    def staying(self) -> Iterator[tuple[Chunk, NDArray[np.bool_]]]:
        """The first chunk is written even if nothing of it stays, so that the folder is never without a file."""
        for chunk, reasons, held_out in zip(self._chunks, self.reasons, self._held_out, strict=True):
            stays = held_out | (np.array(reasons) == KEPT)
            if stays.any() or chunk is self._chunks[0]:
                yield chunk, stays

    def result(self, fields: Fields, skipped: dict[str, int]) -> Cleaned:
        reasons, held_out = np.concatenate(self.reasons), np.concatenate(self._held_out)
        training = reasons[~held_out]
        counts = {name: int(np.count_nonzero(training == reason)) for reason, name in enumerate(REASONS)}
        kept, read = counts.pop("kept"), partial(self._excerpt, fields)
        samples = tuple(
            Dropped(REASONS[reason], read(document), None if original is None else read(original))
            for reason in sorted(self._samples)
            for document, original in self._samples[reason]
        )
        return Cleaned(len(training), kept, counts, skipped, samples, tuple(np.flatnonzero(reasons[held_out]).tolist()))

    def _excerpt(self, fields: Fields, document: int) -> Excerpt:
        number, index = locate(document)
        chunk = self._chunks[number]
        (record,), origins = chunk.work.read_ranges([(f"{chunk.name}.records", index, index + 1)]), chunk.origins()
        file, line = divmod(origins.places[index], LINES_PER_FILE)
        return Excerpt(origins.files[file], line, excerpt(fields.text(json.loads(record))))
