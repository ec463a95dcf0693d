"""Reads the rows of JSONL, JSON and Parquet files, and says where each one is."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from itertools import count
from typing import IO, Any, NamedTuple

from marin_sft._errors import ChatError, import_extra

MAX_LINE_BYTES = 2**28
MAX_DOCUMENT_BYTES = 2**32
_PARQUET_BATCH_ROWS = 256
_WHITESPACE = re.compile(r"[ \t\r\n]*")
_DECODER = json.JSONDecoder()


class Record(NamedTuple):
    """A row, or the error that stands in for one which could not be parsed."""

    place: str
    value: Any


def read_records(file: IO[bytes], name: str) -> Iterator[Record]:
    """The content decides the format, since many a file called .json holds JSON lines."""
    try:
        stream: Any = io.BufferedReader(_Borrowed(file), 2**20)
        if stream.peek().startswith(b"\x1f\x8b"):
            stream = gzip.GzipFile(fileobj=stream)
        yield from _parquet_rows(file, name) if stream.peek(4).startswith(b"PAR1") else _json_rows(stream, name)
    except (OSError, EOFError, zlib.error) as error:
        raise ChatError(f"{name} cannot be read: {error}") from error


def parse_json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise _not_json(error) from None


class _Borrowed(io.RawIOBase):
    """Lets a caller's file be buffered, whatever its class, without being closed."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(len(buffer))
        if isinstance(data, str):
            raise OSError('it is open as text; open it with mode "rb"')
        buffer[: len(data)] = data
        return len(data)


def _json_rows(stream: IO[bytes], name: str) -> Iterator[Record]:
    is_first = True
    for number in count(1):
        line = stream.readline(MAX_LINE_BYTES + 1)
        if not line:
            return
        bare = line.removeprefix(b"\xef\xbb\xbf").strip()
        if not bare:
            continue
        if is_first and (bare.startswith(b"[") or bare.endswith((b"{", b"[", b","))):
            yield from _Document(_read_document(stream, line, name, number), name, number).rows()
            return
        place = f"{name}, line {number}"
        if len(line) > MAX_LINE_BYTES:
            raise ChatError(f"{place}: the line is longer than the limit of {MAX_LINE_BYTES:,} bytes")
        is_first = False
        try:
            value = parse_json(bare.decode())
        except UnicodeDecodeError:
            value = _not_utf8()
        except ChatError as error:
            value = error
        yield Record(place, value)


def _read_document(stream: IO[bytes], start: bytes, name: str, first_line: int) -> str:
    data = bytearray(start)
    while chunk := stream.read(2**20):
        data += chunk
        if len(data) > MAX_DOCUMENT_BYTES:
            raise ChatError(f"{name} is past the limit of {MAX_DOCUMENT_BYTES:,} bytes for JSON; convert it to JSONL")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = first_line + error.object.count(b"\n", 0, error.start)
        raise ChatError(f"{name}, line {line}: {_not_utf8()}") from None


class _Document:
    """JSON that spans lines: rows, or arrays of rows, one after another. It is parsed by row, to know their lines."""

    def __init__(self, text: str, name: str, first_line: int) -> None:
        self._text, self._name = text, name
        self._position = 0
        self._line, self._counted_to = first_line, 0

    def rows(self) -> Iterator[Record]:
        numbers = count(1)
        while self._peek():
            if not self._skip("["):
                yield self._row(next(numbers))
                continue
            while not self._skip("]"):
                yield self._row(next(numbers))
                if not self._skip(",") and self._peek() != "]":
                    raise ChatError(f'{self._place(self._position)}: this is not valid JSON (expecting "," or "]")')

    def _row(self, number: int) -> Record:
        self._peek()
        start = self._position
        try:
            value, self._position = _DECODER.raw_decode(self._text, start)
        except (ValueError, RecursionError) as error:
            raise ChatError(f"{self._place(getattr(error, 'pos', start))}: {_not_json(error)}") from None
        return Record(f"{self._place(start)} (row {number})", value)

    def _peek(self) -> str:
        whitespace = _WHITESPACE.match(self._text, self._position)
        assert whitespace is not None
        self._position = whitespace.end()
        return self._text[self._position : self._position + 1]

    def _skip(self, character: str) -> bool:
        found = self._peek() == character
        self._position += found
        return found

    def _place(self, position: int) -> str:
        self._line += self._text.count("\n", self._counted_to, position)
        self._counted_to = position
        return f"{self._name}, line {self._line}"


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


def _not_json(error: Exception) -> ChatError:
    if isinstance(error, RecursionError):
        return ChatError("this JSON is nested too deeply")
    detail = (
        f"{error.msg.removesuffix(' at')} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
    )
    return ChatError(f"this is not valid JSON ({detail})")


def _not_utf8() -> ChatError:
    return ChatError("this is not UTF-8 text; the file must be JSONL or JSON in UTF-8, plain or gzipped, or Parquet")
