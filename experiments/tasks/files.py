"""A task's files, and the row of each item in them."""

import logging
import posixpath
import re
from collections.abc import Iterator
from itertools import dropwhile
from typing import Any

from marin_data import DataError, Record, read_records

from experiments.errors import LadderError
from experiments.files import exists, filesystem

logger = logging.getLogger(__name__)

LABELS_KEY = "labels file"
"""The key under which a row gets its line of a separate file of answers."""

_PACKED = r"(\.(gz|zst|zstd|xz|bz2))?$"
_DATA = re.compile(rf"\.(jsonl|ndjson|json|csv|tsv|parquet|pq|arrow|feather){_PACKED}", re.IGNORECASE)
_TABLE = re.compile(rf"\.[ct]sv{_PACKED}", re.IGNORECASE)
_MMLU_FILE = re.compile(rf"(\w+)_(test|val|dev)\.csv{_PACKED}", re.IGNORECASE)
_UNREADABLE_DATA = re.compile(rf"\.(xlsx?|ods|zip|tar|tgz|7z){_PACKED}", re.IGNORECASE)
_METADATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")
_SPLIT = re.compile(r"(?<![a-z])(train|test|dev|val)(?:id|idation)?(?![a-z])")
_MMLU_COLUMNS = ("question", "a", "b", "c", "d", "answer")


def read_rows(location: str) -> Iterator[tuple[Record, dict[str, str]]]:
    """Each record of a file or folder, with the keys that its file's name or a file of answers adds to it."""
    for file in _files(location):
        try:
            records = list(_records(file))
            labels = _labels(file, len(records))
        except DataError as error:
            raise LadderError(str(error)) from error
        if not records:
            raise LadderError(f"{file} holds no items.")
        named = _MMLU_FILE.match(posixpath.basename(file))
        subject = {"subject": named[1]} if named else {}
        yield from ((record, subject | label) for record, label in zip(records, labels, strict=True))


def _files(location: str) -> list[str]:
    fs, path = filesystem(location)
    if not fs.exists(path):
        raise LadderError(f"There is no task file at {location}.")
    if not fs.isdir(path):
        return [location]
    names = [file.removeprefix(path).lstrip("/") for file in sorted(fs.find(path))]
    names = [name for name in names if not any(part.startswith((".", "_")) for part in name.split("/"))]
    names = [name for name in names if posixpath.basename(name) not in _METADATA and not name.endswith("-labels.lst")]
    if unreadable := list(filter(_UNREADABLE_DATA.search, names)):
        raise LadderError(f"{unreadable[0]} in {location} may hold items, and cannot be read. Convert or move it.")
    if not (data := list(filter(_DATA.search, names))):
        raise LadderError(f"The folder {location} holds no JSONL, JSON, CSV, Parquet or Arrow file.")
    splits = {found[-1]: name for name in data if (found := _SPLIT.findall(name.lower()))}
    if len(splits) > 1:
        first, second, *_ = splits.values()
        raise LadderError(f"{location} holds several splits, such as {first} and {second}. Give the one to score.")
    if others := [name for name in names if not _DATA.search(name)]:
        logger.warning("%s: ignoring the files %s.", location, ", ".join(map(repr, others[:20])))
    return [posixpath.join(location, name) for name in data]


def _records(file: str) -> Iterator[Record]:
    if _TABLE.search(file):
        rows = list(dropwhile(lambda row: not any(row.value[1:]), read_records(file, header=False)))
        if rows and _is_mmlu_item(rows[0].value):
            return map(_with_mmlu_columns, rows)
    return read_records(file, None if _DATA.search(file) else "jsonl")


def _is_mmlu_item(cells: list[str]) -> bool:
    """MMLU's own files have no header. Their rows end in an answer, where a header could end in "A, B, C, D"."""
    ending = [cell.strip().lower() for cell in cells[2:6]]
    return len(ending) == 4 and not any(cells[6:]) and ending[-1] in [*"abcd0123"] and ending != [*"abcd"]


def _with_mmlu_columns(row: Record) -> Record:
    cells: list[Any] = row.value
    if len(cells) < len(_MMLU_COLUMNS) or any(cells[len(_MMLU_COLUMNS) :]):
        raise LadderError(f"{row.place}: expected a question, four choices and an answer, not {len(cells)} cells.")
    return row._replace(value=dict(zip(_MMLU_COLUMNS, cells, strict=False)))


def _labels(file: str, count: int) -> list[dict[str, str]]:
    """PIQA's valid.jsonl has its answers in valid-labels.lst."""
    if not exists(beside := _DATA.sub("", file) + "-labels.lst"):
        return [{}] * count
    labels = [record.value for record in read_records(beside, "lines")]
    if len(labels) != count:
        raise LadderError(f"{beside} has {len(labels):,} answers, and {file} has {count:,} items.")
    return [{LABELS_KEY: label} for label in labels]
