"""What the readers of all formats share: a file, a piece of it, and the two kinds of fault."""

import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from marin_data._errors import DataError
from marin_data._storage import reaching
from marin_data._text.compression import COMPRESSIONS, DAMAGE, compression_in

MAX_DOCUMENT_BYTES = 256 * 2**20
BUFFER_BYTES = 2**20
NAMES_SHOWN = 12
POINTER_SIZES = range(100, 200)
_POINTER = b"version https://git-lfs.github.com/spec/"

Format = Literal["jsonl", "json", "parquet", "arrow", "csv", "tsv", "text", "lines"]
BLANK = object()
"""What a blank line or row is parsed to. None would be JSON's null."""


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

    def whole(self) -> "Piece":
        return Piece(self, 0, None, self.size)


@dataclass(frozen=True)
class Piece:
    """The lines that begin in a range of a file's bytes, or a range of a Parquet file's row groups."""

    file: InputFile
    start: int
    stop: int | None
    size: int


@dataclass(frozen=True)
class Wanted:
    """What a caller needs of each record."""

    keys: Sequence[str] = ()
    """Fields that each record has. They show a table's header, and where in a JSON object the records are."""
    other_fields: bool = True
    header: bool = True
    remedy: str = "It has"
    """How the advice about a missing field begins."""

    def advice(self, names: Sequence[str]) -> str:
        return f"{self.remedy} {list(names[:NAMES_SHOWN])}"


class Records(NamedTuple):
    """A piece, as its format's reader gives it."""

    numbered: Iterator[tuple[int, Any]]
    parse: Callable[[Any], Any]
    """Gives a record's value, or `BLANK`."""
    unit: Literal["line", "row", "record"] | None
    """What the numbers count, from 1 at the start of the piece."""


class BadRecord(Exception):
    """A fault in one record, which leaves the others readable."""


class BadFile(Exception):
    """A fault at a record, past which the file cannot be read."""

    def __init__(self, number: int, reason: str) -> None:
        self.number, self.reason = number, reason


def check_size(size: int, number: int) -> None:
    if size > MAX_DOCUMENT_BYTES:
        raise BadFile(
            number,
            f"this is over the limit of {MAX_DOCUMENT_BYTES // 2**20} MiB for one document. Split it; for a text file, "
            'set `separator` to what stands between its documents, or set `format` to "lines"',
        )


@contextmanager
def opened(file: InputFile) -> Iterator[Any]:
    try:
        with ExitStack() as stack:
            buffer_bytes = min(file.size + io.DEFAULT_BUFFER_SIZE, BUFFER_BYTES)
            with reaching(file.location):
                stream = stack.enter_context(io.BufferedReader(file.fs.open(file.path, "rb"), buffer_bytes))
                opening = stream.peek(len(_POINTER))
            refuse_pointer(file, opening)
            if compression := compression_in(opening) or file.compression:
                if not opening:  # gzip takes this for an empty archive.
                    raise EOFError("it is empty")
                stream = stack.enter_context(io.BufferedReader(COMPRESSIONS[compression](stream), BUFFER_BYTES))
            yield stream
    except DAMAGE as error:
        raise DataError(f"{file.location} is cut short or damaged ({error}). Fetch it again.") from error
    except OSError as error:
        raise DataError(f"Cannot read {file.location}: {error}") from None


def refuse_pointer(file: InputFile, opening: bytes) -> None:
    if opening.startswith(_POINTER):
        raise DataError(f"{file.location} is a Git LFS pointer, not the file itself. Fetch it with git lfs pull.")


def is_compressed(file: InputFile) -> bool:
    """Whether it is, whatever its name says."""
    with reaching(file.location):
        return bool(file.compression or compression_in(file.fs.cat_file(file.path, start=0, end=16)))


def lines_of(piece: Piece) -> Iterator[tuple[int, bytes]]:
    position, stop, number = piece.start, piece.stop, 1
    with opened(piece.file) as stream:
        if position:  # The line that runs into this piece belongs to the one before.
            stream.seek(position - 1)
            position += len(stream.readline(MAX_DOCUMENT_BYTES + 1)) - 1
        while (stop is None or position < stop) and (line := stream.readline(MAX_DOCUMENT_BYTES + 1)):
            if len(line) > MAX_DOCUMENT_BYTES:
                check_size(len(line), number)
            position += len(line)
            yield number, line
            number += 1


def lines_before(piece: Piece) -> int:
    if not piece.start:
        return 0
    with opened(piece.file) as stream:
        sizes = (min(BUFFER_BYTES, piece.start - 1 - at) for at in range(0, piece.start - 1, BUFFER_BYTES))
        return 1 + sum(int(stream.read(size).count(b"\n")) for size in sizes)


def decode(content: bytes) -> str:
    try:
        text = content.decode("utf-8-sig")
        fault = content.find(b"\0")
    except UnicodeDecodeError as error:
        content, fault = error.object, error.start
    if fault >= 0:
        line = content.count(b"\n", 0, fault) + 1
        place = f" on line {line}" if content.find(b"\n", 0, -1) >= 0 else ""
        raise BadRecord(f"byte 0x{content[fault]:02x}{place} is not UTF-8 text; save the file as UTF-8")
    return text


def decode_text(content: bytes) -> str:
    return decode(content).replace("\r\n", "\n").replace("\r", "\n")


def decode_line(line: bytes) -> Any:
    text = decode_text(line).removesuffix("\n")
    if "\n" in text and not line.endswith(b"\n"):
        raise BadRecord("the lines end in CR alone; save the file with LF or CRLF")
    return BLANK if not text or text.isspace() else text
