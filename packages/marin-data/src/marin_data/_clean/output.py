"""The cleaned folder."""

import json
import re
from dataclasses import dataclass
from itertools import accumulate, compress

import numpy as np
import orjson
from numpy.typing import NDArray

from marin_data._cache.layout import LINES_PER_FILE
from marin_data._clean.work import Work
from marin_data._errors import DataError
from marin_data._storage import TEMPORARY_SUFFIX, Folder
from marin_data._text.listing import is_clutter
from marin_data._text.origins import CLEANED_FILE, ORIGINS_VERSION, UNFINISHED, Origins, origins_path

WORK, VALIDATION = ".cleaning", "validation"
_OWN_FILE = re.compile(
    rf"(({VALIDATION}/)?({CLEANED_FILE.pattern}|\.origins/clean-\d+)|{UNFINISHED}|\{WORK}/.+)({TEMPORARY_SUFFIX})?"
)


@dataclass(frozen=True)
class Chunk:
    """Some of a shard's documents, as scanning stored them. Each becomes one cleaned file."""

    work: Work
    name: str
    output: str
    earlier_lines: dict[str, int]
    """Of the file, if any, that began in an earlier shard."""

    def origins(self) -> Origins:
        files, places = json.loads(self.work.read(f"{self.name}.origins")[0])
        earlier = [self.earlier_lines.get(file, 0) for file in files]
        return Origins(files, [place + earlier[place // LINES_PER_FILE] for place in places])


def write_chunk(location: str, task: tuple[Chunk, NDArray[np.bool_]]) -> list[str]:
    """Writes the documents that stay, and returns the names of the files."""
    (chunk, stays), folder = task, Folder(location)
    records, origins = list(compress(chunk.work.read(f"{chunk.name}.records"), stays)), chunk.origins()
    offsets = list(accumulate(map(len, records), initial=0))
    stored = {"files": origins.files, "places": list(compress(origins.places, stays)), "offsets": offsets}
    folder.write(origins_path(chunk.output), orjson.dumps({"version": ORIGINS_VERSION, **stored}))
    folder.write(chunk.output, b"".join(records))
    return [origins_path(chunk.output), chunk.output]


def is_own_file(folder: Folder, location: str) -> bool:
    name = location.removeprefix(f"{folder.location}/")
    return name != location and bool(_OWN_FILE.fullmatch(name))


def require_free(folder: Folder) -> None:
    """Other files would be taken for cleaned text, and cleaned files with no origins may be a user's own."""
    names = folder.sizes()
    for name in names:
        is_lookalike = name.endswith(".jsonl") and origins_path(name) not in names
        if not is_clutter(name) and (is_lookalike or not _OWN_FILE.fullmatch(name)):
            raise DataError(f"{folder.location} holds {name}, which cleaning did not write. Choose another folder.")


def finish(folder: Folder, written: set[str]) -> None:
    """Removes an earlier cleaning's files, and the work."""
    stale = [name for name in folder.sizes() if _OWN_FILE.fullmatch(name) and name not in written]
    # A kill must not leave a summary without its chunks, nor a cleaned file without its origins.
    for name in sorted(stale, key=lambda name: (name == UNFINISHED, "/summaries/" not in name, ".origins/" in name)):
        folder.remove(name)
