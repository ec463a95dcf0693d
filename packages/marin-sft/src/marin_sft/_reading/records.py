"""Reads the rows of JSONL, JSON and Parquet files, and says where each one is."""

import io
from collections.abc import Iterator
from itertools import count
from typing import IO, Any, NamedTuple

from marin_sft._errors import ChatError, import_extra
from marin_sft._reading.json_text import MAX_ROW_BYTES, NOT_UTF8, JsonDocument, parse_json
from marin_sft._reading.streams import STREAM_ERRORS, decompressed

_PARQUET_BATCH_ROWS = 256
_BOM = b"\xef\xbb\xbf"


class Record(NamedTuple):
    """A row, or the error that stands in for one which could not be parsed."""

    place: str
    value: Any


def read_records(file: IO[bytes], name: str) -> Iterator[Record]:
    """The content decides the format, since many a file called .json holds JSON lines."""
    try:
        stream = decompressed(file)
        records = _parquet_rows(file, name) if stream.peek().startswith(b"PAR1") else _json_rows(stream, name)
        yield next(records)
        yield from records
    except StopIteration:
        raise ChatError(f"{name} holds no conversations") from None
    except STREAM_ERRORS as error:
        raise ChatError(f"{name} cannot be read: {error}") from error


def _json_rows(stream: io.BufferedReader, name: str) -> Iterator[Record]:
    is_first = True
    for number in count(1):
        # An array may be one line of any length, so it is recognised before that line is read.
        is_array = is_first and stream.peek().removeprefix(_BOM).lstrip(b" \t").startswith(b"[")
        line = b"" if is_array else stream.readline(MAX_ROW_BYTES + 1)
        bare = line.removeprefix(_BOM).strip()
        if is_array or (is_first and bare.endswith((b"{", b"[", b","))):
            yield from map(Record._make, JsonDocument(line, stream, name, number).rows())
            return
        if not line:
            return
        place = f"{name}, line {number}"
        if len(line) > MAX_ROW_BYTES:
            raise ChatError(f"{place}: the line is longer than the limit of {MAX_ROW_BYTES:,} bytes")
        del line
        if bare:
            is_first = False
            yield Record(place, _parsed(bare))


def _parsed(line: bytes) -> Any:
    try:
        return parse_json(line.decode())
    except UnicodeDecodeError:
        return ChatError(NOT_UTF8)
    except ChatError as error:
        return error


def _parquet_rows(file: IO[bytes], name: str) -> Iterator[Record]:
    parquet = import_extra("pyarrow.parquet", "parquet", f"Reading {name}")
    import pyarrow

    numbers = count(1)
    try:
        for batch in parquet.ParquetFile(file).iter_batches(_PARQUET_BATCH_ROWS):
            for row in batch.to_pylist(maps_as_pydicts="strict"):
                yield Record(f"{name}, row {next(numbers)}", _without_null_keys(row))
    except (pyarrow.ArrowException, KeyError, UnicodeDecodeError) as error:
        raise ChatError(f"{name} cannot be read as Parquet: {error}") from error


def _without_null_keys(value: Any) -> Any:
    """Parquet gives every object in a column the keys of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: _without_null_keys(child) for key, child in value.items() if child is not None}
    return list(map(_without_null_keys, value)) if isinstance(value, list) else value
