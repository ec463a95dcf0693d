"""Artifacts on any store, for code that reads and writes only local files."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import fsspec

from experiments.errors import LadderError


def filesystem(location: str) -> tuple[Any, str]:
    try:
        fs, path = fsspec.url_to_fs(location, use_listings_cache=False)
    except ImportError as error:
        raise LadderError(f"{location}: {error}. s3:// needs the `s3` extra, and gs:// the `gcs` extra.") from error
    except ValueError as error:
        raise LadderError(f"{location}: {error}.") from error
    return fs, path


@contextlib.contextmanager
def local_copy(location: str) -> Iterator[str]:
    """A local file or folder as it is, and a remote one downloaded for the time of the block."""
    if "://" not in location:
        yield location
        return
    fs, path = filesystem(location)
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch, Path(path).name)
        # One by one, since a recursive `get` would read brackets in a name as a pattern.
        for file in fs.find(path):
            target = copy / Path(file).relative_to(path)
            target.parent.mkdir(parents=True, exist_ok=True)
            fs.get_file(file, str(target))
        yield str(copy)


def copy_folder(source: str, target: str) -> None:
    fsspec.get_mapper(target, use_listings_cache=False).update(fsspec.get_mapper(source, use_listings_cache=False))
