"""Reads the documents of a piece of a file, in any format."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import xxhash

from marin_data._errors import DataError
from marin_data._text.columnar import row_groups
from marin_data._text.fields import Fields
from marin_data._text.formats import PLAIN_FORMATS, records_of
from marin_data._text.records import BLANK, BUFFER_BYTES, BadFile, BadRecord, Piece, Records, check_size, lines_before

_RECORDS_TRIED = 1000


@dataclass(frozen=True)
class Parsing:
    """How records become documents. Each setting is the one of that name in `TokenizeConfig`."""

    text_key: str
    template: str | None
    separator: str | None
    skip_bad_records: bool

    @cached_property
    def fields(self) -> Fields:
        return Fields(self.text_key, self.template)


class Document(NamedTuple):
    text: str
    hash: int
    size: int
    line: int
    """The line, row or record, counted from 1 at the start of the piece."""


class PieceReader:
    """Yields a piece's documents. Afterwards it knows how many lines it passed, what it skipped, and their hash."""

    def __init__(self, piece: Piece, parsing: Parsing, is_trial: bool = False, other_fields: bool = False) -> None:
        """A trial gives up on a file whose first records are all bad, even where they may be skipped."""
        self.piece, self._parsing, self._is_trial = piece, parsing, is_trial
        self._fields, self._other_fields = parsing.fields, other_fields
        self.record: object = None
        """That of the latest document, whole if `other_fields` is set. In plain text it is a string."""
        self.lines = 0
        self.skipped: Counter[str] = Counter()
        self.hash = xxhash.xxh3_128()
        self._unit: str | None = None

    def __iter__(self) -> Iterator[Document]:
        try:
            yield from self._documents(self._records())
        except BadFile as fault:
            raise DataError(f"{self.where(fault.number)}: {fault.reason}.") from None
        except MemoryError:
            raise DataError(
                f"{self.piece.file.location} has a record that does not fit in memory. Reading one takes up to ten "
                "times its size, so split it, or use a larger machine."
            ) from None

    def where(self, line: int) -> str:
        """Names a line of this piece by its place in the whole file. That takes reading, so it is for errors only."""
        file, start = self.piece.file, self.piece.start
        if not self._unit or not line:
            return file.location
        if file.format == "parquet":
            return f"{file.location}, row {line + sum(group.num_rows for group in row_groups(file)[:start])}"
        return f"{file.location}, {self._unit} {line + lines_before(self.piece)}"

    def _records(self) -> Records:
        if self.piece.file.format in PLAIN_FORMATS and self._parsing.template is not None:
            raise BadFile(0, "this is plain text, which has no fields for the template. Leave one or the other out")
        wanted = self._fields.wanted
        if self._other_fields:
            wanted = replace(wanted, other_fields=True)
        records = records_of(self.piece, wanted, self._parsing.separator)
        self._unit = records.unit
        return records

    def _documents(self, records: Records) -> Iterator[Document]:
        parse, text_of = records.parse, self._fields.text
        separator, has_good_record = self._parsing.separator, False
        for self.lines, raw in records.numbered:
            try:
                if (record := parse(raw)) is BLANK:
                    continue
                self.record, text = record, text_of(record)
                documents = _split(text, separator, self.lines) if separator else (_document(text, self.lines),)
            except BadRecord as fault:
                if self._is_trial and not has_good_record and self.skipped["bad"] == _RECORDS_TRIED:
                    raise BadFile(self.lines, f"{fault}. {self._advice_if_all_are_bad()}") from None
                if not self._parsing.skip_bad_records:
                    raise BadFile(self.lines, f"{fault}. {self._advice(records, has_good_record)}") from None
                self.skipped["bad"] += 1
                continue
            has_good_record = True
            for document in documents:
                if document.size:
                    self.hash.update(b"%d:%d\n" % (document.line, document.hash))
                    yield document
                else:
                    self.skipped["empty"] += 1

    def _advice(self, records: Records, has_good_record: bool) -> str:
        if has_good_record or self.piece.start or _any_is_good(records, self._fields):
            return "Mend it, or set `skip_bad_records` to leave such records out"
        return self._advice_if_all_are_bad()

    def _advice_if_all_are_bad(self) -> str:
        if self.piece.file.format in PLAIN_FORMATS:
            return "If the file is not data, leave it out"
        setting = "`text_key`" if self._parsing.template is None else "the template"
        return f"No record here can be read, so check {setting} and the format, or leave the file out"


def _any_is_good(records: Records, fields: Fields) -> bool:
    with suppress(BadFile):
        for _, raw in islice(records.numbered, _RECORDS_TRIED):
            with suppress(BadRecord):
                if (record := records.parse(raw)) is not BLANK and fields.text(record):
                    return True
    return False


def _split(text: str, separator: str, line: int) -> tuple[Document, ...]:
    return tuple(_document(_without_blank_lines(part), line) for part in text.split(separator) if part.strip())


def _without_blank_lines(text: str) -> str:
    """Those before and after a document belong to the separator."""
    first, last = len(text) - len(text.lstrip(" \t\r\n")), len(text.rstrip(" \t\r\n"))
    indent, spaces = re.split(r"[\r\n]", text[:first])[-1], re.split(r"[\r\n]", text[last:])[0]
    return text[first - len(indent) : last + len(spaces)]


def _document(text: str, line: int) -> Document:
    try:
        if len(text) > BUFFER_BYTES:
            return _long_document(text, line)
        encoded = text.encode()
    except UnicodeEncodeError as error:
        raise BadRecord(f"the text holds a lone surrogate, \\u{ord(error.object[error.start]):04x}") from None
    return Document(text, xxhash.xxh3_64_intdigest(encoded), len(encoded), line)


def _long_document(text: str, line: int) -> Document:
    """Encodes a stretch at a time, since `encode` sets aside up to four bytes for each character."""
    digest, size = xxhash.xxh3_64(), 0
    for start in range(0, len(text), BUFFER_BYTES):
        digest.update(encoded := text[start : start + BUFFER_BYTES].encode())
        size += len(encoded)
    check_size(size, line)
    return Document(text, digest.intdigest(), size, line)
