"""Finds the input files, and groups and cuts them into shards by their sizes alone."""

import glob
import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from marin_data._errors import DataError
from marin_data._storage import changed_at, filesystem, reaching, scheme_of
from marin_data._text.documents import COMPRESSIONS, Format, InputFile, Piece, row_group_sizes

_SUFFIXES: dict[str, Format] = {
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "jsonl"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    **dict.fromkeys([".txt", ".text", ".md", ".rst"], "text"),
}
# What operating systems, Spark and the Hub leave beside the data.
_CLUTTER = re.compile(
    r"\..*|__MACOSX|__pycache__|_SUCCESS|_(common_)?metadata|thumbs\.db|desktop\.ini|dataset_infos?\.json"
    r"|(readme|licen[cs]e)(\.md|\.txt|\.rst)?",
    re.IGNORECASE,
)
_FILES_PER_SHARD = 4096

Role = Literal["train", "validation"]


@dataclass(frozen=True)
class Shard:
    role: Role
    """Whether its files came from `train_paths` or `validation_paths`."""
    pieces: tuple[Piece, ...]

    def describe(self) -> object:
        """All that decides what the shard holds, short of the files' content and wherever they are."""
        return [self.role, [[p.file.name, p.file.size, p.file.format, p.start, p.stop] for p in self.pieces]]


def find_files(paths: Sequence[str], forced: Format | None, cache: str | None) -> list[InputFile]:
    """Each file once: the paths in the order given, and what each matches in order of name."""
    files: dict[tuple[str, str], InputFile] = {}
    names: set[str] = set()
    for number, pattern in enumerate(paths, 1):
        (fs, path), is_local = filesystem(pattern), scheme_of(pattern) == "file"
        with reaching(pattern):
            root, infos = _expand(fs, path, is_local)
        found = False
        for info in sorted(infos, key=lambda info: str(info["name"])):
            location = info["name"] if is_local else fs.unstrip_protocol(info["name"])
            if cache and location.startswith(f"{cache}/"):
                continue
            found = True
            name = info["name"].removeprefix(root).lstrip("/")
            name = f"{name} (path {number})" if name in names else name
            folder, base = posixpath.split(location)
            entry = (os.path.realpath(folder) if is_local else folder, base)  # Links may lead to one folder twice.
            if entry not in files:
                names.add(name)
                kind, compression = _format_of(location, forced)
                size, changed = info["size"] or 0, changed_at(info)
                files[entry] = InputFile(fs, info["name"], location, name, size, changed, kind, compression)
        if not found:
            raise DataError(f"No input file matches {pattern}.")
    return list(files.values())


def plan_shards(role: Role, files: Sequence[InputFile], shard_bytes: int) -> list[Shard]:
    groups: list[list[Piece]] = []
    room = -1
    for file in files:
        for piece in _cut(file, shard_bytes):
            if piece.size > room or len(groups[-1]) == _FILES_PER_SHARD:
                groups.append([])
                room = shard_bytes
            groups[-1].append(piece)
            room -= piece.size
    return [Shard(role, tuple(group)) for group in groups]


def _expand(fs: Any, path: str, is_local: bool) -> tuple[str, list[dict[str, Any]]]:
    """The folder that names are relative to, and the files that `path` stands for."""
    if fs.isfile(path):
        return posixpath.dirname(path), [fs.info(path) | {"name": path}]
    if fs.isdir(path):
        return path, list(_walk(fs, path.rstrip("/")))
    if not (wildcard := re.search(r"[*?[]", path)):
        return path, []
    root = posixpath.dirname(path[: wildcard.start()])
    if is_local:  # fsspec's glob passes over linked folders.
        matches = [fs.info(match) for match in glob.glob(path, recursive=True)]
    else:
        wants_hidden = "/." in path[len(root) :]
        found = fs.glob(path, detail=True).items()
        matches = [info for match, info in found if wants_hidden or "/." not in match[len(root) :]]
    return root, [file for info in matches for file in _files_at(fs, info)]


def _walk(fs: Any, folder: str) -> Iterator[dict[str, Any]]:
    for info in fs.ls(folder, detail=True):
        name = info["name"].rstrip("/")
        if name != folder and not _CLUTTER.fullmatch(posixpath.basename(name)):
            yield from _files_at(fs, info)


def _files_at(fs: Any, info: dict[str, Any]) -> Iterator[dict[str, Any]]:
    if info.get("islink"):  # A listing describes the link. Downloads from the Hub are folders of links.
        info = fs.info(info["name"])
    if info["type"] == "directory":
        yield from _walk(fs, info["name"].rstrip("/"))
    else:
        yield info


def _format_of(location: str, forced: Format | None) -> tuple[Format, str | None]:
    stem, suffix = posixpath.splitext(location.lower())
    compression = suffix if suffix in COMPRESSIONS else None
    kind = forced or _SUFFIXES.get(posixpath.splitext(stem)[1] if compression else suffix)
    if kind is None:
        raise DataError(
            f"The name of {location} does not say what it holds ({', '.join(_SUFFIXES)}). Leave it out by using a "
            'glob, or set format to "jsonl", "parquet", "text" or "lines".'
        )
    return kind, compression


def _cut(file: InputFile, shard_bytes: int) -> Iterator[Piece]:
    whole = Piece(file, 0, None, file.size)
    if file.size <= shard_bytes or file.compression or file.format == "text":
        yield whole
    elif file.format == "parquet":
        piece = replace(whole, size=0)
        for group, size in enumerate(row_group_sizes(file)):
            if piece.size and piece.size + size > shard_bytes:
                yield replace(piece, stop=group)
                piece = Piece(file, group, None, 0)
            piece = replace(piece, size=piece.size + size)
        yield piece
    else:
        for start in range(0, file.size, shard_bytes):
            stop = min(start + shard_bytes, file.size)
            yield Piece(file, start, stop, stop - start)
