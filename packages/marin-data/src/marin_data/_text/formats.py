"""The reader of each format, and the records of one file."""

import posixpath
from collections.abc import Iterator, Sequence
from os import PathLike
from typing import Any, NamedTuple

from marin_data._errors import DataError, without_secrets
from marin_data._storage import as_location, filesystem, reaching
from marin_data._text.columnar import arrow_records, parquet_records
from marin_data._text.delimited import delimited_records
from marin_data._text.json_text import json_records
from marin_data._text.listing import compression_of, format_of
from marin_data._text.plain_text import line_records, text_records
from marin_data._text.records import BLANK, BadFile, BadRecord, Format, InputFile, Piece, Records, Wanted

PLAIN_FORMATS = {"text": text_records, "lines": line_records}
_FORMATS_WITH_FIELDS = {
    "jsonl": json_records,
    "parquet": parquet_records,
    "arrow": arrow_records,
    "csv": delimited_records,
    "tsv": delimited_records,
}


class Record(NamedTuple):
    value: Any
    """A JSON value, a table's row, or plain text."""
    file: str
    line: int
    """Counted from 1."""
    unit: str = "line"
    """What `line` counts: "row" in Parquet and Arrow, and "record" in JSON that is not one record to a line."""

    @property
    def place(self) -> str:
        return f"{self.file}, {self.unit} {self.line}"


def records_of(piece: Piece, wanted: Wanted, separator: str | None) -> Records:
    if piece.file.format in PLAIN_FORMATS:
        return PLAIN_FORMATS[piece.file.format](piece, separator)
    return _FORMATS_WITH_FIELDS[piece.file.format](piece, wanted)


def read_records(
    path: str | PathLike[str], format: Format | None = None, *, header: bool = True, fields: Sequence[str] = ()
) -> Iterator[Record]:
    """The records of one file, local or at a URL, in any format and compression that a corpus may have.

    A CSV's or TSV's row is a dict of strings, or a list if `header` is False. `fields` names some that each record
    has. They show which row is the header, and where in a JSON object the records are.
    """
    if fields and not header:
        raise DataError("A table with no header has no fields. Leave out fields, or header=False.")
    file = _input_file(as_location("path", path), format)
    keys = (fields,) if isinstance(fields, str) else tuple(fields)
    return _read(file, Wanted(keys, header=header))


def _input_file(location: str, format: Format | None) -> InputFile:
    fs, path = filesystem(location)
    with reaching(location):
        if not fs.isfile(path):
            raise DataError(f"There is no file at {location}.")
        size = fs.size(path) or 0
    name = posixpath.basename(path)
    kind, compression = format_of(location, format), compression_of(location)
    return InputFile(fs, path, without_secrets(location), name, size, None, kind, compression)


def _read(file: InputFile, wanted: Wanted) -> Iterator[Record]:
    records = records_of(file.whole(), wanted, separator="")
    unit, number = records.unit or "line", 0
    try:
        for number, raw in records.numbered:
            if (value := records.parse(raw)) is not BLANK:
                yield Record(value, file.location, number, unit)
    except BadRecord as fault:
        raise DataError(f"{file.location}, {unit} {number}: {fault}.") from None
    except BadFile as fault:
        place = f"{file.location}, {unit} {fault.number}" if fault.number else file.location
        raise DataError(f"{place}: {fault.reason}.") from None
