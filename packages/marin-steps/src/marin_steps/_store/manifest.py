"""Hashing a folder once, and later telling whether it changed without reading it again."""

import fnmatch
import hashlib
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TypeAlias, TypedDict

from marin_steps._files import Files, Listed

_CLUTTER = (".DS_Store", "*/.DS_Store", "__pycache__", "*/__pycache__")
_CLOCK_TICK = 0.02
_SMALL = 1 << 20


class FileHash(TypedDict):
    size: int
    sha256: str
    stamp: str


Manifest: TypeAlias = dict[str, FileHash]


@dataclass
class Difference:
    """How files differ from their manifest. `restamped` holds those that were touched but are the same."""

    absent: bool = False
    damaged: list[str] = field(default_factory=list)
    added: list[str] = field(default_factory=list)
    restamped: Manifest = field(default_factory=dict)


def listed(files: Files, root: str, volatile: Sequence[str]) -> dict[str, Listed]:
    """The files that count, in order."""
    listing = files.tree(root) or {}
    return {name: listing[name] for name in sorted(listing) if not _matches(name, volatile)}


def take_manifest(files: Files, root: str, volatile: Sequence[str]) -> Manifest:
    return _hash_all(files, root, listed(files, root, volatile))


def compare(files: Files, root: str, manifest: Manifest, volatile: Sequence[str], reread: bool = False) -> Difference:
    listing = files.tree(root)
    difference = Difference(absent=listing is None)
    listing = listing or {}
    suspects = {}
    for name, known in manifest.items():
        now = listing.get(name)
        if now is not None and now.stamp and (now.size, now.stamp) == (known["size"], known["stamp"]) and not reread:
            continue
        if _matches(name, volatile):
            continue
        if now is None:
            difference.damaged.append(f"{_join(root, name)} is missing")
        elif now.size not in (known["size"], -1):
            difference.damaged.append(f"{_join(root, name)} had {known['size']} bytes and has {now.size}")
        else:
            suspects[name] = now
    for name, hashed in _hash_all(files, root, suspects).items():
        if hashed["sha256"] != manifest[name]["sha256"]:
            difference.damaged.append(f"{_join(root, name)} has other content")
        elif hashed["stamp"] and (manifest[name]["stamp"] or hashed["size"] > _SMALL):
            difference.restamped[name] = hashed
    new = sorted(name for name in listing.keys() - manifest.keys() if not _matches(name, volatile))
    difference.added = [f"{_join(root, name)} is new" for name in new]
    return difference


def _join(root: str, name: str) -> str:
    return root if name == "." else f"{root}/{name}"


def _matches(name: str, patterns: Sequence[str]) -> bool:
    """A pattern that matches a folder covers all that is in it."""
    return any(
        fnmatch.fnmatchcase(name, pattern) or fnmatch.fnmatchcase(name, pattern.rstrip("/") + "/*")
        for given in (*patterns, *_CLUTTER)
        for pattern in {given, given.removeprefix("**/").removeprefix("./")}
    )


def _hash_all(files: Files, root: str, listing: Mapping[str, Listed]) -> Manifest:
    def hash_one(name: str) -> FileHash:
        return _hash(files, _join(root, name), listing[name])

    if len(listing) < 2 or all(entry.changed and entry.size <= _SMALL for entry in listing.values()):
        return {name: hash_one(name) for name in listing}
    pool = ThreadPoolExecutor(16)
    try:
        return dict(zip(listing, pool.map(hash_one, listing), strict=True))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _hash(files: Files, path: str, entry: Listed) -> FileHash:
    if entry.sha256:
        return {"size": entry.size, "sha256": entry.sha256, "stamp": entry.stamp}
    stamp = entry.stamp
    # A second write within one tick of the file system's clock leaves the stamp as it was. So a young file is
    # either waited for or, if it is small, left without a stamp and read at every check.
    if abs(time.time() - entry.changed) < _CLOCK_TICK:
        if entry.size > _SMALL:
            time.sleep(_CLOCK_TICK)
        else:
            stamp = ""
    digest, size = hashlib.sha256(), 0
    with files.open(path) as file:
        while block := file.read(_SMALL):
            digest.update(block)
            size += len(block)
    return {"size": size, "sha256": digest.hexdigest(), "stamp": stamp}
