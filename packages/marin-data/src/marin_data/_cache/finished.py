"""A finished token cache."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from marin_data._cache.arrays import damage_to
from marin_data._cache.layout import (
    LINES_PER_FILE,
    SPLITS,
    STARTED,
    Json,
    Part,
    damaged,
    parts_of,
    read_manifest,
    shard_record_name,
)
from marin_data._cache.stream import Stream
from marin_data._errors import DataError, whole_number
from marin_data._storage import Folder, as_location
from marin_data._tokenizer.files import Tokenizer

READ_TOKENS = 2**22


class Cache:
    """What the package itself needs of a cache. `TokenizedCache` is the part that users see."""

    def __init__(self, location: str) -> None:
        self.folder = Folder(location)
        if (manifest := read_manifest(self.folder)) is None:
            if self.folder.read(STARTED) is not None:
                raise DataError(f"The cache at {location} is unfinished. Run its build again to finish it.")
            raise DataError(f"There is no token cache at {location}.")
        self.manifest: Json = manifest
        self.row_length: int | None = manifest.get("row_length")
        self.settings: Json = manifest.get("settings", {})

    def __reduce__(self) -> tuple[Any, ...]:
        return Cache, (self.folder.location,)

    def parts(self, split: str) -> list[Part]:
        if split not in SPLITS:
            raise DataError(f'A split is "train" or "validation", not {split!r}.')
        return list(parts_of(self.manifest, split))

    def stream(self, *splits: str) -> Stream:
        return Stream(self.folder, [part for split in splits for part in self.parts(split)])

    def total(self, split: str, quantity: str) -> int:
        return sum(part.record.get(quantity, 0) for part in self.parts(split))

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(f"{self.folder.location}/tokenizer", self.tokenizer_files())

    def tokenizer_files(self) -> dict[str, bytes]:
        hashes = self.manifest["tokenizer"]["files"]
        return {name: self._checked(f"tokenizer/{name}", expected) for name, expected in hashes.items()}

    def shard_record(self, shard: int) -> Json:
        return dict(json.loads(self._checked(shard_record_name(shard), self.manifest["shards"][shard]["record"])))

    def origin(self, part: Part, document: int) -> tuple[str, int]:
        """The input file of one of a part's documents, and its line or row there."""
        shard, pieces = part.shard, self.shard_record(part.shard)["pieces"]
        index = int(np.cumsum([piece[part.split] for piece in pieces]).searchsorted(document, side="right"))
        line = int(Stream(self.folder, [part]).read_part(part, "lines", document, document + 1)[0])
        if original_files := pieces[index].get("original_files"):
            return original_files[line // LINES_PER_FILE], line % LINES_PER_FILE
        while pieces[index]["start"]:  # The file's earlier lines are in the pieces before this one.
            if index == 0:
                shard -= 1
                pieces = self.shard_record(shard)["pieces"]
                index = len(pieces)
            index -= 1
            line += pieces[index]["lines"]
        return pieces[index]["file"], line

    def document_blocks(self, part: Part) -> Iterator[tuple[NDArray[Any], NDArray[np.int64]]]:
        """A part's documents, some at a time: their tokens, and where each starts in those, and then their length."""
        stream = Stream(self.folder, [part])
        if self.row_length:
            step = max(1, READ_TOKENS // self.row_length) * self.row_length
            for start in range(0, part.record["tokens"], step):
                tokens, segments = (stream.read_part(part, a, start, start + step) for a in ("tokens", "segment_ids"))
                starts, real = segment_starts(segments.reshape(-1, self.row_length)).reshape(-1), segments >= 0
                if real.any():
                    yield tokens[real], np.append(np.flatnonzero(starts[real]), real.sum())
            return
        offsets = stream.offsets(part)
        while len(offsets) > 1:
            count = max(1, int(offsets.searchsorted(offsets[0] + READ_TOKENS)) - 1)
            tokens = stream.read_part(part, "tokens", int(offsets[0]), int(offsets[count]))
            yield tokens, offsets[: count + 1] - offsets[0]
            offsets = offsets[count:]

    def spelt_bytes(self, tokens: NDArray[Any], offsets: NDArray[np.int64]) -> NDArray[np.int64]:
        """The bytes that each token of some whole documents spells: 0 for a separator, and 1 for an unknown token."""
        sizes: NDArray[np.int64] = np.maximum(self.tokenizer.token_bytes[tokens], 1, dtype=np.int64)
        if self.settings["bos_id"] is not None:
            sizes[offsets[:-1]] = 0
        if self.settings["eos_id"] is not None:
            sizes[offsets[1:] - 1] = 0
        return sizes

    def verify(self) -> None:
        _ = Cache(self.folder.location).tokenizer
        for shard in range(len(self.manifest["shards"])):
            self.shard_record(shard)
        for part in self.stream(*SPLITS).parts:
            for array, expected in part.record["hashes"].items():
                if damage := damage_to(self.folder, *part.array(array), expected):
                    raise damaged(self.folder, damage)

    def _checked(self, name: str, expected: str) -> bytes:
        if (content := self.folder.read(name)) is None:
            raise damaged(self.folder, f"{name} is missing")
        if xxhash.xxh3_128_hexdigest(content) != expected:
            raise damaged(self.folder, f"{name} does not match its hash")
        return content


@dataclass(frozen=True)
class TokenizedCache:
    """A finished cache. Opening it reads the manifest only, which holds every size."""

    path: str

    def __post_init__(self) -> None:
        object.__setattr__(self, "path", os.fspath(self.path))
        _ = self._cache

    @cached_property
    def _cache(self) -> Cache:
        return Cache(self.path)

    @property
    def tokenizer(self) -> str:
        """The folder with the cache's own copy of its tokenizer, whose files are checked first."""
        self._cache.tokenizer_files()
        return f"{self._cache.folder.location}/tokenizer"

    @property
    def tokenizer_identity(self) -> str:
        """A hash of whatever in the tokenizer decides the ids."""
        return str(self._cache.manifest["tokenizer"]["identity"])

    @property
    def vocab_size(self) -> int:
        return int(self._cache.manifest["tokenizer"]["vocab_size"])

    @property
    def eos_id(self) -> int | None:
        """The token that ends each document. None if there is none, or in a cache of packed rows."""
        return self._cache.settings.get("eos_id")

    @property
    def bos_id(self) -> int | None:
        """Likewise, the token that starts each document."""
        return self._cache.settings.get("bos_id")

    @property
    def skipped(self) -> dict[str, int]:
        """How many records were left out as "bad", as "empty", or as "held_out": also in `validation_paths`."""
        return dict(self._cache.manifest["skipped"])

    def num_tokens(self, split: str = "train") -> int:
        """Tokens as stored: with separators, and in a cache of rows with padding."""
        return self._cache.total(split, "tokens")

    def num_documents(self, split: str = "train") -> int:
        return self._cache.total(split, "documents")

    def documents(self, split: str = "train") -> Iterator[NDArray[np.int32]]:
        """Each document's tokens in order, separators included. In a cache of rows, each segment's."""
        blocks = (block for part in self._cache.parts(split) for block in self._cache.document_blocks(part))
        return (ids for tokens, offsets in blocks for ids in np.split(tokens.astype(np.int32), offsets[1:-1]))

    def origin(self, document: int, split: str = "train") -> tuple[str, int]:
        """The input file that a document came from, and its line, row or record there, counted from 1."""
        if self._cache.row_length:
            raise DataError(f"The cache at {self.path} holds packed rows, which came from no file.")
        document = whole_number("document", document, 0, self.num_documents(split) - 1)
        for part in self._cache.parts(split):
            if document < part.record["documents"]:
                break
            document -= part.record["documents"]
        return self._cache.origin(part, document)

    def verify(self) -> None:
        """Reads everything, and raises `DataError` at the first file that does not match its hash."""
        self._cache.verify()


def as_cache(cache: TokenizedCache | str | os.PathLike[str]) -> Cache:
    return cache._cache if isinstance(cache, TokenizedCache) else Cache(as_location("A cache", cache))


def segment_starts(segment_ids: NDArray[np.int32]) -> NDArray[np.bool_]:
    starts: NDArray[np.bool_] = segment_ids >= 0
    starts[:, 1:] &= segment_ids[:, 1:] != segment_ids[:, :-1]
    return starts


def document_hashes(tokens: NDArray[Any], starts: NDArray[np.int64], stops: NDArray[np.int64]) -> NDArray[np.uint64]:
    view, bounds = tokens.data, zip(starts.tolist(), stops.tolist(), strict=True)
    return np.fromiter((xxhash.xxh3_64_intdigest(view[start:stop]) for start, stop in bounds), np.uint64, len(starts))
