"""Where each line of a cleaned file came from. It is kept beside the file, and `tokenize` takes it into the cache."""

import posixpath
import re
from bisect import bisect_left
from typing import NamedTuple

import orjson

from marin_data._errors import DataError
from marin_data._storage import reaching
from marin_data._text.records import Piece

CLEANED_FILE = re.compile(r"clean-\d{6,}\.jsonl")
UNFINISHED = "cleaning-is-unfinished"
ORIGINS_VERSION = 1


class Origins(NamedTuple):
    files: list[str]
    places: list[int]
    """For each line, `LINES_PER_FILE` times an index into `files`, plus the line in that file."""


def origins_path(cleaned_file: str) -> str:
    folder, name = posixpath.split(cleaned_file)
    return posixpath.join(folder, ".origins", name.removesuffix(".jsonl"))


def origins_of(piece: Piece) -> Origins | None:
    """Those of a piece's lines, if its file is still as cleaning wrote it."""
    file, (folder, name) = piece.file, posixpath.split(piece.file.path)
    if file.format != "jsonl" or not CLEANED_FILE.fullmatch(name):
        return None
    with reaching(file.location):
        if file.fs.exists(f"{folder}/{UNFINISHED}"):
            raise DataError(f"The cleaning that wrote {file.location} is unfinished. Run it again to finish it.")
        if not file.fs.exists(origins_path(file.path)):
            return None
        stored = orjson.loads(file.fs.cat_file(origins_path(file.path)))
    if (version := stored.get("version")) != ORIGINS_VERSION:
        raise DataError(f"The origins of {file.location} have format version {version}. Upgrade marin-data.")
    if stored["offsets"][-1] != file.size:
        return None
    return Origins(stored["files"], stored["places"][bisect_left(stored["offsets"], piece.start) :])
