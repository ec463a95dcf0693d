"""The rows of a task's files, whatever they are saved as."""

import csv
import gzip
import io
import json
import posixpath
import re
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from experiments.errors import LadderError
from experiments.files import filesystem

MAX_BYTES = 2**29
_PARQUET, _ARROW_FILE, _ARROW_STREAM = b"PAR1", b"ARROW1", b"\xff\xff\xff\xff"
_DATA = re.compile(r".*\.(jsonl|ndjson|json|csv|tsv|parquet|arrow)(\.gz)?", re.IGNORECASE)
_METADATA = ("dataset_info.json", "dataset_infos.json", "state.json")
_SPLIT = re.compile(r"(?<![a-z])(train|test|dev|val)(?:id|idation)?(?![a-z])")
_MMLU_COLUMNS = ["question", "a", "b", "c", "d", "answer"]
_ANSWER_COLUMNS = {"answer", "answerkey", "label", "target", "gold", "continuation", "completion"}
_SPACE = re.compile(r"[\s\ufeff]*")


class Record(NamedTuple):
    place: str
    value: Any


def data_files(location: str) -> tuple[list[str], list[str]]:
    """A file itself or a folder's files of items, and the folder's other files."""
    fs, path = filesystem(location)
    if not fs.exists(path):
        raise LadderError(f"There is no task file at {location}.")
    if not fs.isdir(path):
        return [location], []
    names = [file.removeprefix(path).lstrip("/") for file in sorted(fs.find(path))]
    names = [name for name in names if not any(part.startswith((".", "_")) for part in name.split("/"))]
    data = [name for name in names if _DATA.fullmatch(name) and posixpath.basename(name) not in _METADATA]
    if not data:
        raise LadderError(f"The folder {location} holds no JSONL, JSON, CSV, Parquet or Arrow file.")
    splits = {found[-1]: name for name in data if (found := _SPLIT.findall(name.lower()))}
    if len(splits) > 1:
        first, second, *_ = splits.values()
        raise LadderError(f"{location} holds several splits, such as {first} and {second}. Give the one to score.")
    others = [name for name in names if name not in data and not name.endswith(("-labels.lst", *_METADATA))]
    return [posixpath.join(location, name) for name in data], others


def labels_beside(location: str) -> str | None:
    """PIQA's valid.jsonl has its answers in valid-labels.lst."""
    labels = re.sub(r"\.\w+(\.gz)?$", "", location) + "-labels.lst"
    fs, path = filesystem(labels)
    return labels if fs.exists(path) else None


def read_labels(location: str) -> list[str]:
    return _text(_content(location), location).split()


def read_records(location: str) -> list[Record]:
    content = _content(location)
    if content.startswith((_PARQUET, _ARROW_FILE, _ARROW_STREAM)):
        return list(_columnar_rows(content, location))
    text = _text(content, location)
    is_table = re.search(r"\.[ct]sv(\.gz)?$", location, re.IGNORECASE)
    return list(_table_rows(text, location) if is_table else _json_rows(text, location))


def _content(location: str) -> bytes:
    fs, path = filesystem(location)
    try:
        with fs.open(path, "rb") as file:
            is_packed = file.read(2) == b"\x1f\x8b"
            file.seek(0)
            content = bytes((gzip.GzipFile(fileobj=file) if is_packed else file).read(MAX_BYTES + 1))
    except (OSError, EOFError, zlib.error) as error:
        raise LadderError(f"{location} cannot be read: {error}.") from error
    if len(content) > MAX_BYTES:
        raise LadderError(f"{location} is past the limit of {MAX_BYTES:,} bytes for a task's file. Give a part of it.")
    return content


def _text(content: bytes, location: str) -> str:
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise LadderError(
            f"{location}, line {line}: this is not UTF-8. A task is JSONL, JSON or CSV in UTF-8, Parquet or Arrow."
        ) from None


def _json_rows(text: str, location: str) -> Iterator[Record]:
    """Values one after another, each a row or an array of rows: that covers JSONL and JSON alike."""
    decoder, end, line, counted_to = json.JSONDecoder(), 0, 1, 0
    while (start := _SPACE.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line, counted_to = line + text.count("\n", counted_to, start), start
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise LadderError(f"{location}, line {line}: this is not valid JSON ({error}).") from None
        if isinstance(value, list):
            yield from (Record(f"{location}, item {number}", row) for number, row in enumerate(value, 1))
        else:
            yield Record(f"{location}, line {line}", value)


def _table_rows(text: str, location: str) -> Iterator[Record]:
    """With a header that names an answer, or else with MMLU's six columns."""
    rows = max((_split(text, delimiter) for delimiter in ",\t;"), key=_regularity)
    names = [[cell.strip().lower() for cell in cells] for _, cells in rows[:10]]
    headers = [n for n, cells in enumerate(names) if _ANSWER_COLUMNS & {*cells} and not _is_mmlu(cells)]
    columns, rows = (names[headers[0]], rows[headers[0] + 1 :]) if headers else (_MMLU_COLUMNS, rows)
    named = [name for name in columns if name]
    if len(set(named)) < len(named):
        raise LadderError(f"{location} has two columns of one name, among {named}. Keep one.")
    for line, cells in rows:
        if any(map(str.strip, cells[len(columns) :])) or len(cells) < len(named):
            raise LadderError(
                f"{location}, line {line}: expected a cell for each of {', '.join(named)}, and found {len(cells)}."
            )
        yield Record(
            f"{location}, line {line}", {name: cell for name, cell in zip(columns, cells, strict=False) if name}
        )


def _split(text: str, delimiter: str) -> list[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        return [(reader.line_num, cells) for cells in reader if any(map(str.strip, cells))]
    except csv.Error:
        return [(reader.line_num, [""])]


def _regularity(rows: list[tuple[int, list[str]]]) -> int:
    """The right delimiter puts the most cells in rows of one width."""
    widths = [len(cells) for _, cells in rows if len(cells) > 1]
    return max((widths.count(width) * width for width in set(widths)), default=0)


def _is_mmlu(cells: list[str]) -> bool:
    """A row of data may have a choice that is spelt like a header."""
    return len(cells) == len(_MMLU_COLUMNS) and cells[-1] in ("a", "b", "c", "d") and cells[-2] != "c"


def _columnar_rows(content: bytes, location: str) -> Iterator[Record]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError as error:
        raise LadderError(f"{location} is Parquet or Arrow, which need the `parquet` extra.") from error
    try:
        if content.startswith(_PARQUET):
            table = pyarrow.parquet.ParquetFile(io.BytesIO(content)).read()
        else:
            open_arrow = pyarrow.ipc.open_file if content.startswith(_ARROW_FILE) else pyarrow.ipc.open_stream
            table = open_arrow(content).read_all()
    except (pyarrow.ArrowException, OSError) as error:
        raise LadderError(f"{location} cannot be read: {error}") from error
    return (Record(f"{location}, row {number}", row) for number, row in enumerate(table.to_pylist(), 1))
