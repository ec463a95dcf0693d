"""Files on any store. A local path is only a path: never a pattern or a chain of URLs."""

import contextlib
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import fsspec

from experiments.errors import LadderError


def is_url(location: str) -> bool:
    return bool(re.match(r"[A-Za-z][\w+]*(::[\w+]+)*://", location))


def filesystem(location: str) -> tuple[Any, str]:
    if not is_url(location):
        return fsspec.filesystem("file", auto_mkdir=True), os.path.abspath(os.path.expanduser(location))
    try:
        fs, path = fsspec.url_to_fs(location, use_listings_cache=False)
    except ImportError as error:
        raise LadderError(f"{location}: {error}. s3:// needs the `s3` extra, and gs:// the `gcs` extra.") from error
    except ValueError as error:
        raise LadderError(f"{location}: {error}.") from error
    return fs, path


def exists(location: str) -> bool:
    fs, path = filesystem(location)
    return bool(fs.exists(path))


def read_bytes(location: str) -> bytes:
    fs, path = filesystem(location)
    return bytes(fs.cat_file(path))


def open_file(location: str, mode: str = "rt") -> Any:
    """Text is UTF-8."""
    fs, path = filesystem(location)
    return fs.open(path, mode) if "b" in mode else fs.open(path, mode, encoding="utf-8", newline="")


@contextlib.contextmanager
def local_copy(location: str) -> Iterator[str]:
    """A local file or folder as it is, and a remote one downloaded for the time of the block."""
    if not is_url(location):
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
    fs, path = filesystem(source)
    for file in fs.find(path):
        with open_file(f"{target}/{Path(file).relative_to(path)}", "wb") as copy:
            copy.write(fs.cat_file(file))


def write_whole(location: str, content: bytes) -> None:
    """A reader finds the old file or the new one, and never a part. A bucket's upload is atomic already."""
    fs, path = filesystem(location)
    if is_url(location):
        fs.pipe_file(path, content)
    else:
        fs.pipe_file(scratch := f"{path}.{os.getpid()}.tmp", content)
        os.replace(scratch, path)
