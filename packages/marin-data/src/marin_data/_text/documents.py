"""Reads documents from JSON Lines, Parquet and plain text."""

import bz2
import gzip
import io
import json
import lzma
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import orjson
import xxhash

from marin_data._compression import zstd
from marin_data._errors import DataError, missing_extra

MAX_DOCUMENT_BYTES = 256 * 2**20
_BUFFER_BYTES = 2**20

Format = Literal["jsonl", "parquet", "text", "lines"]


def _open_zstd(file: Any) -> Any:
    # Corpora are often compressed with --long=31, which decoders refuse unless they are told to expect it.
    return zstd.ZstdFile(file, options={zstd.DecompressionParameter.window_log_max: 31})


COMPRESSIONS: dict[str, Callable[[Any], Any]] = {
    ".gz": gzip.open,
    ".zst": _open_zstd,
    ".zstd": _open_zstd,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}


@dataclass(frozen=True)
class InputFile:
    fs: Any
    path: str
    location: str
    """The path or URL, for messages."""
    name: str
    """The name below the path that the user gave. Only this is stored, so moving the input changes no cache."""
    size: int
    changed_at: float | None
    format: Format
    compression: str | None


@dataclass(frozen=True)
class Piece:
    """The lines that begin in a range of a file's bytes, or a range of a Parquet file's row groups."""

    file: InputFile
    start: int
    stop: int | None
    size: int


class Document(NamedTuple):
    text: str
    hash: int
    size: int
    line: int
    """The line or Parquet row, counted from 1 at the start of the piece."""


class _BadRecord(Exception):
    """A fault in one record, which leaves the others readable."""


class PieceReader:
    """Yields a piece's documents. Afterwards it knows how many lines it passed, what it skipped, and their hash."""

    def __init__(self, piece: Piece, text_key: str, skip_bad_records: bool) -> None:
        self.piece, self._text_key, self._skip_bad_records = piece, text_key, skip_bad_records
        self.lines = 0
        self.skipped: Counter[str] = Counter()
        self.hash = xxhash.xxh3_128()

    def __iter__(self) -> Iterator[Document]:
        readers: dict[Format, tuple[Callable[[], Iterator[Any]], Callable[[Any], str | None]]] = {
            "jsonl": (self._lines, self._parse_json),
            "lines": (self._lines, _parse_line),
            "text": (self._whole_file, _parse_text),
            "parquet": (self._parquet_values, self._require_text),
        }
        records, parse = readers[self.piece.file.format]
        for record in records():
            self.lines += 1
            try:
                if (text := parse(record)) is None:
                    continue
                encoded = _encode(text)
            except _BadRecord as error:
                if not self._skip_bad_records:
                    advice = "Mend it, or set skip_bad_records=True to leave such records out."
                    raise DataError(f"{self.where(self.lines)}: {error}. {advice}") from None
                self.skipped["bad"] += 1
                continue
            if len(encoded) > MAX_DOCUMENT_BYTES:
                raise self._too_large(self.lines)
            if not text:
                self.skipped["empty"] += 1
                continue
            document = Document(text, xxhash.xxh3_64_intdigest(encoded), len(encoded), self.lines)
            self.hash.update(b"%d:%d\n" % (document.line, document.hash))
            yield document

    def where(self, line: int) -> str:
        """Names a line of this piece by its place in the whole file. That takes reading, so it is for errors only."""
        file, start = self.piece.file, self.piece.start
        if file.format == "text":
            return file.location
        if file.format == "parquet":
            with _parquet(file) as table:
                line += sum(table.metadata.row_group(group).num_rows for group in range(start))
            return f"{file.location}, row {line}"
        if start:
            with _opened(file) as stream:
                blocks = range(0, start - 1, _BUFFER_BYTES)
                line += 1 + sum(stream.read(min(_BUFFER_BYTES, start - 1 - at)).count(b"\n") for at in blocks)
        return f"{file.location}, line {line}"

    def _lines(self) -> Iterator[bytes]:
        position, stop = self.piece.start, self.piece.stop
        with _opened(self.piece.file) as stream:
            if position:  # The line that runs into this piece belongs to the one before.
                stream.seek(position - 1)
                position += len(stream.readline(MAX_DOCUMENT_BYTES + 1)) - 1
            while (stop is None or position < stop) and (line := stream.readline(MAX_DOCUMENT_BYTES + 1)):
                if len(line) > MAX_DOCUMENT_BYTES:
                    raise self._too_large(self.lines + 1)
                position += len(line)
                yield line

    def _whole_file(self) -> Iterator[bytes]:
        file = self.piece.file
        if file.size > MAX_DOCUMENT_BYTES:
            raise self._too_large(1)
        with _opened(file) as stream:
            content = stream.read(MAX_DOCUMENT_BYTES + 1 if file.compression else -1)
        if len(content) > MAX_DOCUMENT_BYTES:
            raise self._too_large(1)
        yield content

    def _parquet_values(self) -> Iterator[object]:
        with _parquet(self.piece.file) as table:
            if self._text_key not in (columns := table.schema_arrow.names):
                raise DataError(
                    f'{self.piece.file.location} has no column "{self._text_key}". Set text_key to one of {columns}.'
                )
            for group in range(table.num_row_groups)[self.piece.start : self.piece.stop]:
                for batch in table.iter_batches(256, row_groups=[group], columns=[self._text_key], use_threads=False):
                    yield from batch.column(0).to_pylist()

    def _parse_json(self, line: bytes) -> str | None:
        try:
            record = orjson.loads(line)
        except orjson.JSONDecodeError:
            # The standard parser is slower, but it accepts the NaN that Python itself writes into other fields.
            if (text := _parse_line(line)) is None:
                return None
            try:
                record = json.loads(text)
            except (ValueError, RecursionError) as error:
                reason = f"{error.msg}: column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
                raise _BadRecord(f"this is not one JSON object on one line ({reason})") from None
        if not isinstance(record, dict):
            raise _BadRecord(f"this is a JSON {type(record).__name__}, where each line should be one object")
        if self._text_key not in record:
            raise _BadRecord(f'there is no "{self._text_key}", the text_key, among {list(record)[:12]}')
        return self._require_text(record[self._text_key])

    def _require_text(self, value: object) -> str:
        if not isinstance(value, str):
            kind = "null" if value is None else f"of type {type(value).__name__}"
            raise _BadRecord(f'"{self._text_key}" is {kind}, not a string')
        return value

    def _too_large(self, line: int) -> DataError:
        return DataError(
            f"{self.where(line)} is over the limit of {MAX_DOCUMENT_BYTES // 2**20} MiB for one document. Split it; "
            'format="lines" makes each line of a text file a document.'
        )


def row_group_sizes(file: InputFile) -> list[int]:
    with _parquet(file) as table:
        return [table.metadata.row_group(group).total_byte_size for group in range(table.num_row_groups)]


def _parse_line(line: bytes) -> str | None:
    text = _parse_text(line).removesuffix("\n")
    if "\n" in text and not line.endswith(b"\n"):
        raise _BadRecord("the lines end in CR alone; save the file with LF or CRLF")
    return text if text.strip() else None


def _parse_text(content: bytes) -> str:
    try:
        text = content.decode("utf-8-sig")
        fault = content.find(b"\0")
    except UnicodeDecodeError as error:
        content, fault = error.object, error.start
    if fault >= 0:
        line = content.count(b"\n", 0, fault) + 1
        place = f" on line {line}" if b"\n" in content[:-1] else ""
        raise _BadRecord(f"byte 0x{content[fault]:02x}{place} is not UTF-8 text; save the file as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _encode(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise _BadRecord(f"the text holds a lone surrogate, \\u{ord(text[error.start]):04x}") from None


@contextmanager
def _opened(file: InputFile) -> Iterator[Any]:
    try:
        with ExitStack() as stack:
            stream = stack.enter_context(file.fs.open(file.path, "rb"))
            if file.compression:
                if not file.size and not stream.read(1):  # gzip takes this for an empty archive.
                    raise EOFError("it is empty")
                stream.seek(0)
                stream = stack.enter_context(COMPRESSIONS[file.compression](stream))
            yield stack.enter_context(io.BufferedReader(stream, _BUFFER_BYTES))
    except (EOFError, gzip.BadGzipFile, zlib.error, zstd.ZstdError, lzma.LZMAError) as error:
        raise DataError(f"{file.location} is cut short or damaged ({error}). Fetch it again.") from error
    except OSError as error:
        raise DataError(f"Cannot read {file.location}: {error}") from error


@contextmanager
def _parquet(file: InputFile) -> Iterator[Any]:
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise missing_extra(f"Reading {file.location}", "parquet") from error
    try:
        # In a name like part.parquet.gz, the last suffix tells how the columns inside are compressed.
        with file.fs.open(file.path, "rb") as stream:
            yield pyarrow.parquet.ParquetFile(stream, buffer_size=_BUFFER_BYTES, pre_buffer=False)
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise DataError(f"Cannot read {file.location} as Parquet: {error}") from error
