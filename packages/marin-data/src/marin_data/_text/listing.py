"""Finds the input files, and tells them from what else lies beside them."""

import glob
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, get_args

from marin_data._errors import DataError, quoted
from marin_data._storage import changed_at, filesystem, reaching, scheme_of
from marin_data._text.compression import COMPRESSIONS
from marin_data._text.records import Format, InputFile

Info = dict[str, Any]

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
_OTHER_SPLIT = re.compile(r"(^|[/_.-])(test|valid|validation|val|dev)([/_.-]|$)", re.IGNORECASE)
_TRAIN_SPLIT = re.compile(r"(^|[/_.-])train([/_.-]|$)", re.IGNORECASE)


@dataclass(frozen=True)
class Listing:
    files: list[InputFile]
    passed_over: list[str]


def find_files(paths: Sequence[str], forced: Format | None, is_output: Callable[[str], bool]) -> Listing:
    """Each file once: the paths in the order given, and what each matches in order of name."""
    files: dict[tuple[str, str], InputFile] = {}
    names: set[str] = set()
    passed_over: list[str] = []
    for number, pattern in enumerate(paths, 1):
        finder = _Finder(pattern)
        with reaching(pattern):
            root, infos = finder.expand()
        infos = [info for info in infos if not is_output(finder.location(info))]
        if not infos:
            others = f" It has only {quoted(finder.passed_over, 3)}, which is not data." if finder.passed_over else ""
            raise DataError(f"No input file matches {pattern}.{others}")
        passed_over += finder.passed_over
        for info in sorted(infos, key=lambda info: str(info["name"])):
            location, name = finder.location(info), info["name"].removeprefix(root).lstrip("/")
            name = f"{name} (path {number})" if name in names else name
            folder, base = posixpath.split(location)
            entry = (os.path.realpath(folder) if finder.is_local else folder, base)  # Links may reach a folder twice.
            if entry not in files:
                names.add(name)
                kind, compression = format_of(location, forced), compression_of(location)
                size, changed = info["size"] or 0, changed_at(info)
                files[entry] = InputFile(finder.fs, info["name"], location, name, size, changed, kind, compression)
    return Listing(list(files.values()), passed_over)


def doubts_about(files: Sequence[InputFile]) -> Iterator[str]:
    """Names the files that will be read, but may not have been meant."""
    texts = [file.location for file in files if file.format == "text"]
    if 0 < len(texts) < len(files):
        yield f"Beside files of records, each of {quoted(texts, 3)} is read as a document."
    if empty := [file.location for file in files if not file.size]:
        yield f"There is nothing in {quoted(empty, 3)}."
    by_stem = defaultdict(list)
    for file in files:
        by_stem[_suffixes(file.location)[0]].append(file.location)
    if twins := next((locations for locations in by_stem.values() if len(locations) > 1), None):
        yield f"All of {quoted(twins)} are read. If they are copies, each document comes more than once."
    others = [file.location for file in files if _OTHER_SPLIT.search(file.name) and not _TRAIN_SPLIT.search(file.name)]
    if others and any(_TRAIN_SPLIT.search(file.name) for file in files):
        yield f"The training text includes {quoted(others, 3)}, which by name belongs to another split."


def is_clutter(name: str) -> bool:
    """Whether a file is passed over in a folder, going by its name below that folder."""
    return any(_LEFTOVERS.fullmatch(part) or _CLUTTER.fullmatch(part) for part in name.split("/"))


def format_by_name(name: str) -> Format | None:
    return _SUFFIXES.get(_suffixes(name)[1])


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
            return posixpath.dirname(path), [fs.info(path) | {"name": path}]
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


def _suffixes(location: str) -> tuple[str, str, str | None]:
    """A name's stem, the suffix of its format, and that of its compression."""
    stem, suffix = posixpath.splitext(location)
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
            'glob, or set format to "jsonl", "parquet", "arrow", "csv", "tsv", "text" or "lines".'
        )
    return "jsonl" if kind == "json" else kind
