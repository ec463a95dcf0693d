"""Rows that arrive already packed, to a cache."""

import os
from collections.abc import Iterable
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from marin_data._cache.arrays import ArrayWriter
from marin_data._cache.finished import TokenizedCache, segment_starts
from marin_data._cache.layout import (
    Json,
    array_name,
    finish_build,
    make_manifest,
    read_manifest,
    shard_record_name,
    start_build,
    to_bytes,
)
from marin_data._errors import DataError
from marin_data._storage import Folder, as_location
from marin_data._tokenizer.files import Tokenizer


class PackedRows(Protocol):
    """Three arrays of shape [rows, seq_len]."""

    @property
    def tokens(self) -> ArrayLike: ...
    @property
    def loss_weight(self) -> ArrayLike: ...
    @property
    def segment_ids(self) -> ArrayLike: ...


def store_rows(
    batches: Iterable[PackedRows],
    cache_path: str | os.PathLike[str],
    tokenizer: str | os.PathLike[str],
    validation: Iterable[PackedRows] = (),
) -> TokenizedCache:
    """Stores rows whole, with their loss weights and segment ids. Padding ends a row, with segment -1 and weight 0.

    A finished cache is never overwritten: it is returned if it holds these same rows, and is an error otherwise.
    """
    folder = Folder(as_location("cache_path", cache_path))
    loaded = Tokenizer.load(as_location("tokenizer", tokenizer))
    if (existing := read_manifest(folder)) is None:
        start_build(folder, loaded)
    writer = _RowWriter(None if existing else folder, loaded)
    splits = {"train": writer.write("train", batches), "validation": writer.write("validation", validation)}
    record: Json = {"splits": {split: part for split, part in splits.items() if part}, "skipped": {}}
    if not record["splits"]:
        raise DataError(f"There are no rows to store in {folder.location}.")
    manifest = make_manifest(loaded, [record], kind="rows", row_length=writer.row_length)
    if existing is None:
        folder.write(shard_record_name(0), to_bytes(record))
        finish_build(folder, manifest)
    elif _content(existing) != _content(manifest):
        raise DataError(
            f"The cache at {folder.location} holds other rows, or has another tokenizer. "
            "Delete it, or choose another `cache_path`."
        )
    return TokenizedCache(os.fspath(cache_path))


def _content(manifest: Json) -> object:
    return manifest["shards"], manifest.get("row_length"), manifest["tokenizer"]["identity"]


class _RowWriter:
    def __init__(self, folder: Folder | None, tokenizer: Tokenizer) -> None:
        self._folder, self._tokenizer = folder, tokenizer
        self.row_length = 0

    def write(self, split: str, batches: Iterable[Any]) -> Json | None:
        dtypes = {"tokens": self._tokenizer.dtype, "loss_weight": "float32", "segment_ids": "int32"}
        writers = {name: ArrayWriter(self._folder, array_name(0, split, name), dtypes[name]) for name in dtypes}
        rows = documents = 0
        for batch in [batches] if hasattr(batches, "tokens") else batches:
            arrays = {name: np.asarray(getattr(batch, name)) for name in dtypes}
            self._check(split, rows, **arrays)
            for name, writer in writers.items():
                writer.append(arrays[name])
            rows += len(arrays["tokens"])
            documents += int(segment_starts(arrays["segment_ids"]).sum())
        if rows == 0:
            return None
        hashes = {name: writer.close() for name, writer in writers.items()}
        return {"tokens": rows * self.row_length, "documents": documents, "hashes": hashes}

    def _check(
        self, split: str, first_row: int, tokens: NDArray[Any], loss_weight: NDArray[Any], segment_ids: NDArray[Any]
    ) -> None:
        where = f"The {split} batch that starts at row {first_row}"
        if tokens.ndim != 2 or not tokens.shape[1] or not tokens.shape == loss_weight.shape == segment_ids.shape:
            raise DataError(
                f"{where} has tokens, loss_weight and segment_ids of shapes {tokens.shape}, {loss_weight.shape} and "
                f"{segment_ids.shape}. All three must be [rows, seq_len]."
            )
        if tokens.dtype.kind not in "iu" or segment_ids.dtype.kind not in "iu" or loss_weight.dtype.kind not in "biuf":
            raise DataError(f"{where} must have integer tokens and segment_ids, and numbers for loss_weight.")
        self.row_length = self.row_length or tokens.shape[1]
        if tokens.shape[1] != self.row_length:
            raise DataError(f"{where} has rows of {tokens.shape[1]} tokens, after rows of {self.row_length}.")
        padding, vocab_size = segment_ids == -1, self._tokenizer.vocab_size
        faults = {
            f"a token outside the tokenizer's {vocab_size:,} ids": (tokens < 0) | (tokens >= vocab_size),
            "a loss weight that is negative or not finite": ~(np.isfinite(loss_weight) & (loss_weight >= 0)),
            "a segment id below -1 or above 2**31 - 1": (segment_ids < -1) | (segment_ids >= 2**31),
            "a loss weight on padding": padding & (loss_weight != 0),
            "padding (segment id -1) before its end": padding[:, :-1] & ~padding[:, 1:],
            "segment ids that decrease (padding takes -1)": (segment_ids[:, 1:] < segment_ids[:, :-1])
            & ~padding[:, 1:],
        }
        for fault, places in faults.items():
            if places.any():
                raise DataError(f"Row {first_row + int(places.any(axis=1).argmax())} of the {split} rows has {fault}.")
