"""CSV and TSV, with a header that names the columns."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

from marin_data._errors import DataError
from marin_data._text.fields import Fields
from marin_data._text.records import (
    BUFFER_BYTES,
    MAX_DOCUMENT_BYTES,
    BadFile,
    BadRecord,
    InputFile,
    Piece,
    Records,
    decode,
    opened,
)

_MOST_TITLE_ROWS = 20
_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")
_QUOTED_CELL = re.compile(r'(?m)(?<![^\t\n])"(?:[^"]++|"")*+(?:"(?=\t|$)|\Z)')


@dataclass(frozen=True)
class _Header:
    names: list[str]
    row: int
    columns: dict[str, int]
    """Where each field is."""
    dialect: dict[str, Any]


def delimited_records(piece: Piece, fields: Fields) -> Records:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_DOCUMENT_BYTES))
    with opened(piece.file) as stream:
        head = _text_of(stream).read(BUFFER_BYTES)
    if not head.strip():  # Spark writes such files for partitions with no rows.
        return Records(iter(()), str, "line")
    header = _find_header(piece.file, head, fields)
    return Records(_rows(piece.file, header), partial(_parse, fields, header), "line")


def _text_of(stream: Any) -> io.TextIOWrapper:
    # Bytes that are not UTF-8 pass here, so that `_parse` can name their row.
    return io.TextIOWrapper(stream, "utf-8-sig", errors="surrogateescape")


def _find_header(file: InputFile, head: str, fields: Fields) -> _Header:
    """The delimiter is the one under which a row names the fields, in any letter case. Titles may stand above it."""
    if "\0" in head[:4096]:
        raise DataError(f"{file.location} is not UTF-8 text. Save it as UTF-8.")
    headers, widest = [], list[str]()
    for delimiter in "\t,;|" if file.format == "tsv" else ",;\t|":
        dialect = {"delimiter": delimiter, "quoting": _quoting(head) if delimiter == "\t" else csv.QUOTE_MINIMAL}
        above: list[int] = []
        with suppress(csv.Error):
            for cells in islice(csv.reader(io.StringIO(head), **dialect), _MOST_TITLE_ROWS):  # type: ignore[arg-type]
                names, filled = [cell.strip() for cell in cells], sum(bool(cell.strip()) for cell in cells)
                # A row as wide as those above it is data, in which a cell happens to equal a field's name.
                is_on_top = max(above, default=0) < filled or (max(above, default=0) == 1 and not above[-1])
                if is_on_top and (columns := _columns(file, names, fields)):
                    is_spaced = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])
                    headers.append(_Header(names, len(above), columns, dialect | {"skipinitialspace": is_spaced}))
                    break
                if filled == 1 and names[0].startswith(("#", "sep=")):
                    filled = 0
                if filled > len(widest) and not any(above):
                    widest = [name[:40] for name in names if name]
                above.append(filled)
    if not headers:
        wanted = " and ".join(f'"{key}"' for key in fields.keys)
        advice = f"{fields.advice(widest)}, or add a header that names the columns."
        raise DataError(f"{file.location} has no column {wanted}. {advice}")
    return min(headers, key=lambda header: header.row)


def _quoting(head: str) -> int:
    """Spreadsheets and pandas quote a tab-separated cell that holds a quote. Other programs never quote."""
    has_bare_quotes = '"' in _QUOTED_CELL.sub("", head)
    has_escapes = any('""' in cell[1:-1] for cell in _QUOTED_CELL.findall(head))
    return csv.QUOTE_NONE if has_bare_quotes and not has_escapes else csv.QUOTE_MINIMAL


def _columns(file: InputFile, names: list[str], fields: Fields) -> dict[str, int] | None:
    columns = {}
    for key in fields.keys:
        alike = [place for place, name in enumerate(names) if name.casefold() == key.casefold()]
        if not (places := [place for place in alike if names[place] == key] or alike):
            return None
        if len(places) > 1:
            raise DataError(f'{file.location} has {len(places)} columns named "{key}". Rename all but one.')
        columns[key] = places[0]
    return columns


def _rows(file: InputFile, header: _Header) -> Iterator[tuple[int, list[str]]]:
    with opened(file) as stream:
        text = _text_of(stream)
        titles = csv.reader(text, **header.dialect)
        list(islice(titles, header.row + 1))
        rows, line = csv.reader(text, strict=True, **header.dialect), titles.line_num + 1
        try:
            for cells in rows:
                yield line, cells
                line = titles.line_num + rows.line_num + 1
        except csv.Error as error:
            reason = f'a cell that starts in this row is not quoted properly ({error}). Inside quotes, write " as ""'
            raise BadFile(line, reason) from None


def _parse(fields: Fields, header: _Header, cells: list[str]) -> str | None:
    if all(not cell or cell.isspace() for cell in cells):
        return None
    if len(cells) > 1 and [cell[:256].strip(" \ufeff") for cell in cells] == header.names:  # Files that were joined.
        return None
    width = max(place for place, name in enumerate(header.names, 1) if name)
    if len(cells) < width or any(map(str.strip, cells[len(header.names) :])):
        raise BadRecord(
            f"this row has {len(cells)} cells and the header has {len(header.names)}; text that holds "
            f"{header.dialect['delimiter']!r} or a line break must be in quotes"
        )
    return fields.text({key: _checked(cells[place]) for key, place in header.columns.items()})


def _checked(cell: str) -> str:
    is_text = "\0" not in cell and (cell.isascii() or not _ESCAPED_BYTE.search(cell))
    return cell if is_text else decode(cell.encode(errors="surrogateescape"))
