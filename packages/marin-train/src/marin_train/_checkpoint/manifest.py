"""A checkpoint's manifest, which is its commit record.

It first says that the folder is incomplete, and is replaced atomically once every host has written. So an interrupted
write can be told from a checkpoint that was damaged later. No array can be used without it, so it has a spare.
"""

import json
import logging
import zlib
from collections.abc import Mapping
from typing import Any

from marin_train._errors import TrainError, redact
from marin_train._storage import filesystem, open_store

logger = logging.getLogger(__name__)

FORMAT = "marin-train-checkpoint"
VERSION = 1
MANIFEST, SPARE = "checkpoint.json", "checkpoint.spare.json"

Manifest = dict[str, Any]


class Damaged(TrainError):
    """A checkpoint was once complete, and no longer reads back."""


def write_manifest(url: str, content: Mapping[str, Any]) -> None:
    manifest = {"format": FORMAT, "version": VERSION, **content}
    text = json.dumps({**manifest, "crc32": _checksum(manifest)}, indent=1) + "\n"
    store = open_store(url)  # tensorstore replaces a local file atomically and syncs it, which fsspec does not.
    for name in (SPARE, MANIFEST):
        store.write(name, text).result()


def read_manifest(url: str) -> Manifest | None:
    """None if the writing or deleting of this checkpoint never ended."""
    (manifest, problem), (spare, spare_problem) = _read(url, MANIFEST), _read(url, SPARE)
    if manifest is None and spare is None:
        fs, path = filesystem(url)
        if fs.exists(f"{path}/{MANIFEST}") or fs.exists(f"{path}/arrays"):
            raise Damaged(f"{url} is damaged: {problem}")
    whole = manifest or spare
    if whole is None or not whole["complete"]:
        return None
    if manifest is None:
        logger.warning("%s is damaged: %s. Using %s, which is its copy.", redact(url), problem, SPARE)
    elif spare is None and "chunks" in manifest:  # Spares came with that key.
        logger.warning("%s is damaged: %s. It is only a copy of %s.", redact(url), spare_problem, MANIFEST)
    return whole


def _read(url: str, name: str) -> tuple[Manifest | None, str]:
    """The file's content, or else what is wrong with it."""
    fs, path = filesystem(url)
    try:
        manifest: Manifest = json.loads(fs.cat_file(f"{path}/{name}"))
        is_newer = manifest["format"] == FORMAT and manifest["version"] > VERSION
    except FileNotFoundError:
        return None, f"{name} is missing"
    except (ValueError, KeyError, TypeError, RecursionError):
        return None, f"{name} cannot be parsed"
    is_intact = manifest.pop("crc32", None) == _checksum(manifest)
    if is_newer and name == MANIFEST:
        raise TrainError(
            f"{url} has checkpoint format version {manifest['version']}, and this release of marin-train "
            f"reads up to version {VERSION}. Upgrade marin-train."
            + ("" if is_intact else f" If this release wrote it, {name} is damaged: copy {SPARE} over it.")
        )
    return (manifest, "") if is_intact and not is_newer else (None, f"{name} does not match its checksum")


def _checksum(manifest: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True, separators=(",", ":")).encode())
