"""Finds the input files, and tells them from what else lies beside them."""

import glob
import os
import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, get_args

from marin_data._errors import DataError, quoted, without_secrets
from marin_data._storage import changed_at, filesystem, reaching, scheme_of
from marin_data._text.compression import COMPRESSIONS
from marin_data._text.records import Format, InputFile
from marin_data._text.splits import ends_in_split, split_of, splits_in

Info = dict[str, Any]

FETCH_RECORD = ".dataset.json"
"""In a folder that was fetched from the Hub. It is hidden, so that it is not read as data."""

_SUFFIXES: dict[str, Format] = {
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "jsonl"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    **dict.fromkeys([".arrow", ".feather"], "arrow"),
    ".csv": "csv",
    ".tsv": "tsv",
    **dict.fromkeys([".txt", ".text", ".md", ".rst"], "text"),
}
# What operating systems, editors, Spark, Hadoop and `datasets` leave beside the data. Not even a glob means these.
_LEFTOVERS = re.compile(
    r"__MACOSX|__pycache__|thumbs\.db|desktop\.ini|~\$.*|.*~|.*\.(crc|lock|md5|sha\d+)|(md5|sha\d+|check)sums?(\.txt)?"
    r"|_SUCCESS.*|_(common_|spark_)?metadata|_temporary.*|_logs|_(started|committed)_.*|.*_\$folder\$"
    r"|dataset_(infos?|dict)\.json|cache-[0-9a-f]+(_\d+_of_\d+)?\.arrow",
    re.IGNORECASE,
)
_CLUTTER = re.compile(
    r"\..*|(readme|licen[cs]e)(\.md|\.txt|\.rst)?|(?-i:NOTICE|COPYING)|citation\.(cff|bib)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Listing:
    files: list[InputFile]
    passed_over: list[str]
    """What is not data."""
    other_splits: list[str]
    """The test and validation files that were left out."""


def find_files(
    paths: Sequence[str], forced: Format | None, is_output: Callable[[str], bool], every_split: bool
) -> Listing:
    """Each file once: the paths in the order given, and what each matches in order of name."""
    files: dict[tuple[str, str], InputFile] = {}
    names: set[str] = set()
    passed_over, other_splits = list[str](), list[str]()
    for number, pattern in enumerate(paths, 1):
        finder = _Finder(pattern)
        with reaching(pattern):
            root, found = finder.expand()
            infos = {_name_below(root, info["name"]): info for info in found if not is_output(finder.location(info))}
            left_out = [] if every_split else finder.other_splits(root, list(infos))
        if not infos:
            others = f" It has only {quoted(finder.passed_over, 3)}, which is not data." if finder.passed_over else ""
            raise DataError(f"No input file matches {pattern}.{others}")
        passed_over += finder.passed_over
        other_splits += [finder.location(infos.pop(name)) for name in left_out]
        for name, info in sorted(infos.items()):
            location = finder.location(info)
            name = f"{name} (path {number})" if name in names else name
            folder, base = posixpath.split(location)
            entry = (os.path.realpath(folder) if finder.is_local else folder, base)  # Links may reach a folder twice.
            if entry not in files:
                names.add(name)
                kind, compression = format_of(location, forced), compression_of(location)
                size, changed = info["size"] or 0, changed_at(info)
                files[entry] = InputFile(finder.fs, info["name"], location, name, size, changed, kind, compression)
    return Listing(list(files.values()), passed_over, other_splits)


def _name_below(root: str, path: str) -> str:
    """A cache stores this name, so it holds no credential."""
    return without_secrets(path).removeprefix(without_secrets(root)).lstrip("/")


def is_clutter(name: str) -> bool:
    """Whether a file is passed over in a folder, going by its name below that folder."""
    return any(_LEFTOVERS.fullmatch(part) or _CLUTTER.fullmatch(part) for part in name.split("/"))


def format_by_name(name: str) -> Format | None:
    return _SUFFIXES.get(_suffixes(name)[1])


def stem_of(name: str) -> str:
    return _suffixes(name)[0]


def compression_of(name: str) -> str | None:
    return _suffixes(name)[2]


class _Finder:
    """The files that one path, folder or glob stands for."""

    def __init__(self, pattern: str) -> None:
        self.fs, self._path = filesystem(pattern)
        self.is_local = scheme_of(pattern) == "file"
        self.passed_over: list[str] = []

    def location(self, info: Info) -> str:
        return str(info["name"] if self.is_local else self.fs.unstrip_protocol(info["name"]))

    def expand(self) -> tuple[str, list[Info]]:
        """The folder that names are relative to, and the files."""
        fs, path = self.fs, self._path
        if fs.isfile(path):
            return posixpath.dirname(_without_query(path)), [fs.info(path) | {"name": path}]
        if fs.isdir(path):
            return path, list(self._walk(path.rstrip("/")))
        if (root := self._root_of_glob()) is None:
            return path, []
        pattern = path[len(root) :]
        if self.is_local:  # fsspec's glob passes over linked folders.
            matches = [fs.info(match) for match in glob.glob(glob.escape(root) + pattern, recursive=True)]
        else:
            found = fs.glob(path, detail=True).items()
            matches = [info for match, info in found if "/." in pattern or "/." not in match[len(root) :]]
        files: list[Info] = []
        spelt_out = set(pattern.split("/"))
        for info in matches:
            parts = set(info["name"][len(root) :].split("/")) - spelt_out
            if any(map(_LEFTOVERS.fullmatch, parts)):
                self.passed_over.append(self.location(info))
            else:
                files += self._files_at(info)
        return root, files

    def other_splits(self, root: str, names: list[str]) -> list[str]:
        """The files that by their names are for testing or validation, unless the path itself asks for that split."""
        splits = {name: split_of(name) for name in names}
        wanted = {None, "train", *splits_in(self._path[len(root) :])}
        others = [name for name in names if splits[name] not in wanted]
        if "train" not in splits.values():  # Then a document's title, such as dev-guide.md, names no split.
            others = [name for name in others if format_by_name(name) != "text" or ends_in_split(stem_of(name))]
        if not others or self.fs.isfile(f"{root}/{FETCH_RECORD}"):
            return []
        if len(others) < len(names):
            return others
        if ends_in_split(posixpath.basename(root.rstrip("/"))):
            return []
        raise DataError(
            f"{self._path} holds only {quoted(others, 3)}, which by name is for testing or validation. To use such "
            'files, name them, or their split in a glob such as "**/*test*".'
        )

    def _root_of_glob(self) -> str | None:
        """The folder before the first wildcard. In a local folder that exists, such as exp[1], there is none."""
        parts = self._path.split("/")
        for count, part in enumerate(parts):
            if glob.has_magic(part) and not (self.is_local and os.path.isdir("/".join(parts[: count + 1]))):
                return "/".join(parts[:count])
        return None

    def _walk(self, folder: str) -> Iterator[Info]:
        listed = (info for info in self.fs.ls(folder, detail=True) if info["name"].rstrip("/") != folder)
        entries = {posixpath.basename(info["name"].rstrip("/")): info for info in listed}
        if "_delta_log" in entries:
            raise DataError(
                f"{folder} is a Delta table, whose folder keeps the files of earlier versions too. Export it to "
                "Parquet, or name its current files with a glob."
            )
        is_saved_dataset = "dataset_info.json" in entries
        for name, info in entries.items():
            if is_clutter(name) or (is_saved_dataset and name == "state.json"):
                self.passed_over.append(self.location(info))
            else:
                yield from self._files_at(info)

    def _files_at(self, info: Info) -> Iterator[Info]:
        if info.get("islink"):  # A listing describes the link. Downloads from the Hub are folders of links.
            info = self.fs.info(info["name"])
        if info["type"] == "directory":
            yield from self._walk(info["name"].rstrip("/"))
        else:
            yield info


def _without_query(location: str) -> str:
    return location.partition("?")[0] if location.startswith(("http://", "https://")) else location


def _suffixes(location: str) -> tuple[str, str, str | None]:
    """A name's stem, the suffix of its format, and that of its compression."""
    stem, suffix = posixpath.splitext(_without_query(location))
    if suffix.lower() not in COMPRESSIONS:
        return stem, suffix.lower(), None
    stem, inner = posixpath.splitext(stem)
    return stem, inner.lower(), suffix.lower()


def format_of(location: str, forced: Format | None) -> Format:
    if forced not in (None, *get_args(Format)):
        raise DataError(f"format must be one of {', '.join(get_args(Format))}, not {forced!r}.")
    if (kind := forced or format_by_name(location)) is None:
        raise DataError(
            f"The name of {location} does not say what it holds ({', '.join(_SUFFIXES)}). Leave it out by using a "
            'glob, or set `format` to "jsonl", "parquet", "arrow", "csv", "tsv", "text" or "lines".'
        )
    return "jsonl" if kind == "json" else kind
