"""The files of a cache, and the order in which a build writes them. docs/cache-format.md is the specification."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import xxhash

from marin_data._cache.arrays import files_of
from marin_data._errors import DataError
from marin_data._hashing import hash_json, with_hash
from marin_data._storage import TEMPORARY_SUFFIX, Folder
from marin_data._tokenizer.files import TOKENIZER_FILES, Tokenizer

Json = dict[str, Any]

FORMAT = "marin-data-cache"
VERSION = 1
MANIFEST = "manifest.json"
STARTED = "started"
SPLITS = ("train", "validation")
LINES_PER_FILE = 2**40
"""For cleaned text, one number holds the index of the original file and the line there."""

_REPAIR = "Restore it, or delete {} and build again, which keeps the shards that are intact."
_ARRAYS = "tokens|offsets|lines|bytes|loss_weight|segment_ids"
_OWN_FILE = re.compile(
    rf"(shards/\d{{6,}}/(shard\.json|(train|validation)/({_ARRAYS})/(zarr\.json|c/\d+))"
    rf"|tokenizer/({'|'.join(map(re.escape, TOKENIZER_FILES))})|manifest\.json|{STARTED})({TEMPORARY_SUFFIX})?"
)


def is_own_file(folder: Folder, location: str) -> bool:
    """Whether a build in `folder` writes the file at `location`."""
    name = location.removeprefix(f"{folder.location}/")
    return name != location and bool(_OWN_FILE.fullmatch(name))


def damaged(folder: Folder, fault: str) -> DataError:
    return DataError(f"The cache at {folder.location} is damaged: {fault}. " + _REPAIR.format(f"it and {MANIFEST}"))


def shard_record_name(shard: int) -> str:
    return f"shards/{shard:06d}/shard.json"


def array_name(shard: int, split: str, array: str) -> str:
    return f"shards/{shard:06d}/{split}/{array}"


@dataclass(frozen=True, eq=False)
class Part:
    """One split of one shard."""

    shard: int
    split: str
    token_dtype: str
    record: Json

    def array(self, array: str) -> tuple[str, str, int]:
        """An array's name in the cache, its type and its length."""
        tokens, documents = self.record["tokens"], self.record["documents"]
        dtype, length = {
            "tokens": (self.token_dtype, tokens),
            "offsets": ("int64", documents + 1),
            "lines": ("int64", documents),
            "bytes": ("int64", documents),
            "loss_weight": ("float32", tokens),
            "segment_ids": ("int32", tokens),
        }[array]
        return array_name(self.shard, self.split, array), dtype, length


def parts_of(manifest: Json, split: str) -> Iterator[Part]:
    for number, shard in enumerate(manifest["shards"]):
        if split in shard["splits"]:
            yield Part(number, split, manifest["dtype"], shard["splits"][split])


def to_bytes(record: Json) -> bytes:
    return json.dumps(record, indent=1, sort_keys=True).encode() + b"\n"


def read_manifest(folder: Folder) -> Json | None:
    if (content := folder.read(MANIFEST)) is None:
        return None
    try:
        manifest = dict(json.loads(content))
    except (TypeError, ValueError):
        manifest = {}
    is_sound = manifest.pop("hash", None) == hash_json(manifest)
    if manifest.get("format") != FORMAT and folder.read(STARTED) != b"":
        raise DataError(f"{folder.location} is not a token cache: its {MANIFEST} belongs to something else.")
    if not is_sound and not (isinstance(manifest.get("version"), int) and manifest["version"] > VERSION):
        raise DataError(f"{folder.location}/{MANIFEST} is damaged. {_REPAIR.format('it')}")
    if manifest.get("version") != VERSION:
        raise DataError(
            f"The cache at {folder.location} has format version {manifest.get('version')}, and this release of "
            f"marin-data reads version {VERSION}. Upgrade marin-data."
        )
    return manifest


def start_build(folder: Folder, tokenizer: Tokenizer) -> None:
    """Claims the folder and puts the tokenizer in it."""
    if folder.read(STARTED):
        raise DataError(
            f"{folder.location}/{STARTED} should be empty. Delete it if this folder is a token cache, and otherwise "
            "choose another folder."
        )
    names = folder.sizes()
    if STARTED not in names:
        in_the_way = [name for name in names if _OWN_FILE.fullmatch(name) and not name.startswith(STARTED)]
        if in_the_way and shard_record_name(0) not in names and folder.read(STARTED) is None:
            raise DataError(
                f"Building a cache would overwrite {folder.location}/{in_the_way[0]}. Choose another folder."
            )
        folder.write(STARTED, b"")
    for name, content in tokenizer.files.items():
        folder.write(f"tokenizer/{name}", content)


def make_manifest(tokenizer: Tokenizer, records: list[Json], **fields: object) -> Json:
    shards = [{"splits": record["splits"], "record": xxhash.xxh3_128_hexdigest(to_bytes(record))} for record in records]
    skipped = {kind: sum(record["skipped"].get(kind, 0) for record in records) for kind in ("bad", "empty", "held_out")}
    common = {"format": FORMAT, "version": VERSION, "dtype": tokenizer.dtype, "tokenizer": tokenizer.record()}
    return common | {"shards": shards, "skipped": skipped} | fields


def finish_build(folder: Folder, manifest: Json) -> None:
    """Sweeps up what earlier attempts left, then writes the manifest, which is what makes this a cache."""
    wanted = {MANIFEST, STARTED, *(f"tokenizer/{name}" for name in manifest["tokenizer"]["files"])}
    wanted.update(shard_record_name(number) for number in range(len(manifest["shards"])))
    for split in SPLITS:
        for part in parts_of(manifest, split):
            for name, _, length in map(part.array, part.record["hashes"]):
                wanted.update(files_of(name, length))
    names = set(folder.sizes())
    if lost := sorted(wanted - names - {MANIFEST}):
        for shard in {int(name.split("/")[1]) for name in lost if name.startswith("shards/")}:
            folder.remove(shard_record_name(shard))
        raise DataError(
            f"{folder.location}/{lost[0]} was written but is not there. Every worker must see the same cache_path; "
            "if they do, run again to rebuild it."
        )
    for name in filter(_OWN_FILE.fullmatch, names - wanted):
        folder.remove(name)
    folder.write(MANIFEST, to_bytes(with_hash(manifest)))
