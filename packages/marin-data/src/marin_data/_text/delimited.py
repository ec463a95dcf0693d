"""CSV and TSV."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import TextIO

from marin_data._errors import DataError
from marin_data._text.records import (
    BLANK,
    BUFFER_BYTES,
    MAX_DOCUMENT_BYTES,
    BadFile,
    BadRecord,
    InputFile,
    Piece,
    Records,
    Wanted,
    decode,
    opened,
)

Row = tuple[int, list[str]]

_ROWS_SAMPLED = 40
_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")
_QUOTED_CELL = {
    delimiter: re.compile(rf'(?m)(?<![^{delimiter}\n])"(?:[^"]++|"")*+"(?=[{delimiter}]|$)') for delimiter in ",;\t|"
}


@dataclass(frozen=True)
class _Header:
    line: int
    names: list[str]
    columns: dict[str, int]
    """The place of each column that is read."""
    delimiter: str

    @property
    def width(self) -> int:
        return max(place for place, name in enumerate(self.names, 1) if name)


def delimited_records(piece: Piece, wanted: Wanted) -> Records:
    file = piece.file
    csv.field_size_limit(max(csv.field_size_limit(), MAX_DOCUMENT_BYTES))
    with opened(file) as stream:
        head = _text_of(stream).read(BUFFER_BYTES)
    if not head.strip():  # Spark writes such files for partitions with no rows.
        return Records(iter(()), str, "line")
    if "\0" in head[:4096]:
        raise DataError(f"{file.location} is not UTF-8 text. Save it as UTF-8.")
    samples = {delimiter: _sample(head, delimiter) for delimiter in ("\t,;|" if file.format == "tsv" else ",;\t|")}
    if wanted.keys:
        header = _header_naming(file, samples, wanted)
    else:
        # Spreadsheets save other delimiters under the name .tsv too. Then the first row shows one.
        is_misnamed = "\t" not in head and wanted.header and re.match(r".*[,;|]", head)
        delimiter = "\t" if file.format == "tsv" and not is_misnamed else _best_delimiter(head, samples)
        if not wanted.header:
            return Records(_rows_after(file, 0, delimiter, _is_spaced(samples[delimiter][:1])), _as_list, "line")
        header = _first_full_row(file, samples[delimiter], delimiter)
    is_spaced = _is_spaced([row for row in samples[header.delimiter] if row[0] == header.line])
    return Records(_rows_after(file, header.line, header.delimiter, is_spaced), partial(_as_dict, header), "line")


def _text_of(stream: io.BufferedReader) -> TextIO:
    # Bytes that are not UTF-8 pass here, so that `_checked` can name their row.
    return io.TextIOWrapper(stream, "utf-8-sig", errors="surrogateescape")


def _sample(head: str, delimiter: str) -> list[Row]:
    rows: list[Row] = []
    with suppress(BadFile):
        rows.extend(islice(_rows(io.StringIO(head), delimiter, strict=False), _ROWS_SAMPLED))
    return rows


def _filled(cells: list[str]) -> int:
    """How many cells hold something. A comment, or Excel's "sep=;", counts as an empty row."""
    count = sum(bool(cell.strip()) for cell in cells)
    return 0 if count == 1 and cells[0].lstrip().startswith(("#", "sep=")) else count


def _usual_width(rows: list[Row]) -> tuple[int, float]:
    """The most common number of cells, and the share of rows that have it."""
    widths = Counter(len(cells) for _, cells in rows if _filled(cells))
    width = max(widths, key=lambda width: (widths[width], width), default=0)
    return width, widths[width] / max(1, widths.total())


def _best_delimiter(head: str, samples: dict[str, list[Row]]) -> str:
    """Of those that split the rows, the one that explains the most quotation marks, and then gives the evenest rows."""

    def rank(delimiter: str) -> tuple[float, ...]:
        width, share = _usual_width(samples[delimiter])
        stray_quotes = _QUOTED_CELL[delimiter].sub("", head).count('"')
        return width > 1, -stray_quotes, share, width

    return max(samples, key=rank)


def _is_spaced(rows: list[Row]) -> bool:
    """Whether a space follows each delimiter, as in "id, text"."""
    return any(len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:]) for _, cells in rows)


def _first_full_row(file: InputFile, rows: list[Row], delimiter: str) -> _Header:
    """The header is the first row that is not a title. A title has one cell, in a table that has more."""
    rows = [(line, cells) for line, cells in rows if _filled(cells)]
    if not rows:
        raise DataError(f"{file.location} has no header that names the columns.")
    wide = [(line, cells) for line, cells in rows if _filled(cells) > 1 or (len(cells) > 1 and not cells[0])]
    line, cells = wide[0] if wide and _usual_width(rows)[0] > 1 else rows[0]
    names = [cell.strip() for cell in cells]
    return _Header(line, names, _columns(file, names, Wanted()) or {}, delimiter)


def _header_naming(file: InputFile, samples: dict[str, list[Row]], wanted: Wanted) -> _Header:
    """The header is the first row that names the wanted fields, under any delimiter. Titles may stand above it."""
    headers, first_rows = [], [list[str]()]
    for delimiter, rows in samples.items():
        above: list[int] = []
        for line, cells in rows:
            names, widest = [cell.strip() for cell in cells], max(above, default=0)
            # A row as wide as those above it is data, in which a cell happens to equal a field's name.
            is_on_top = widest < _filled(cells) or (widest == 1 and not above[-1])
            if is_on_top and (columns := _columns(file, names, wanted)):
                headers.append(_Header(line, names, columns, delimiter))
                break
            if _filled(cells) and not widest:
                first_rows.append([name[:40] for name in names if name])
            above.append(_filled(cells))
    if not headers:
        missing = " and ".join(f'"{key}"' for key in wanted.keys)
        advice = f"{wanted.advice(max(first_rows, key=len))}, or add a header that names the columns."
        raise DataError(f"{file.location} has no column {missing}. {advice}")
    return min(headers, key=lambda header: header.line)


def _columns(file: InputFile, names: list[str], wanted: Wanted) -> dict[str, int] | None:
    """Where each column is, or None if a wanted one is missing. That one may be spelt in any letter case."""
    names = list(names)
    for key in wanted.keys:
        if key not in names:
            names = [key if name.casefold() == key.casefold() else name for name in names]
    if not set(names).issuperset(wanted.keys):
        return None
    read = [name for name in names if name and (wanted.other_fields or name in wanted.keys)]
    for name, count in Counter(read).items():
        if count > 1:
            raise DataError(f'{file.location} has {count} columns named "{name}". Rename all but one.')
    return {name: names.index(name) for name in read}


def _rows_after(file: InputFile, header_line: int, delimiter: str, is_spaced: bool) -> Iterator[Row]:
    with opened(file) as stream:
        yield from (row for row in _rows(_text_of(stream), delimiter, is_spaced) if row[0] > header_line)


def _rows(text: TextIO, delimiter: str, is_spaced: bool = False, strict: bool = True) -> Iterator[Row]:
    """Each row, with the line on which it starts."""
    lines: Iterator[str] = text
    lines_read, is_quoted = 0, True
    if delimiter == "\t":
        previous = ""
        while (line := text.readline()) and '"' not in line:
            lines_read, previous = lines_read + 1, line
            cells = line.removesuffix("\n").split("\t")
            yield lines_read, [cell.lstrip(" ") for cell in cells] if is_spaced else cells
        sample = line + text.read(BUFFER_BYTES) + text.readline()
        lines, is_quoted = chain(io.StringIO(sample), text), _quotes_cells(previous, sample)
    reader = csv.reader(
        lines,
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
        skipinitialspace=is_spaced,
        strict=strict,
    )
    start = lines_read + 1
    try:
        for cells in reader:
            yield start, cells
            start = lines_read + reader.line_num + 1
    except csv.Error as error:
        reason = f'a cell that starts in this row is not quoted properly ({error}). Inside quotes, write " as ""'
        raise BadFile(start, reason) from None


def _quotes_cells(previous_line: str, sample: str) -> bool:
    """Whether a TSV's quotation marks enclose cells, as pandas and R write it. Otherwise they are text.

    `sample` starts at the first line that has one. They enclose cells if they stand nowhere else, and if some cell
    needs them or the whole first line has them.
    """
    if len(sample) > BUFFER_BYTES and sample.count('"') % 2:  # The sample ends inside a cell.
        sample += '"'
    if '"' in _QUOTED_CELL["\t"].sub("", sample):
        return False
    is_ragged = len({line.count("\t") for line in (previous_line + sample).split("\n") if line.strip()}) > 1
    for cell in _QUOTED_CELL["\t"].findall(sample):
        # A quotation that opens in one cell and closes in a later one also holds a tab, but leaves the rows even.
        if '""' in cell[1:-1] or (is_ragged if "\t" in cell else "\n" in cell):
            return True
    return not previous_line and not _QUOTED_CELL["\t"].sub("", sample.partition("\n")[0]).strip()


def _as_list(cells: list[str]) -> object:
    return [_checked(cell) for cell in cells] if any(map(str.strip, cells)) else BLANK


def _as_dict(header: _Header, cells: list[str]) -> object:
    if all(not cell or cell.isspace() for cell in cells):
        return BLANK
    if len(cells) > 1 and [cell[:256].strip(" \ufeff") for cell in cells] == header.names:  # Files that were joined.
        return BLANK
    if len(cells) != len(header.names) and (
        len(cells) < header.width or any(map(str.strip, cells[len(header.names) :]))
    ):
        raise BadRecord(
            f"this row has {len(cells)} cells and the header has {len(header.names)}; text that holds "
            f"{header.delimiter!r} or a line break must be in quotes"
        )
    return {name: _checked(cells[place]) for name, place in header.columns.items()}


def _checked(cell: str) -> str:
    is_text = "\0" not in cell and (cell.isascii() or not _ESCAPED_BYTE.search(cell))
    return cell if is_text else decode(cell.encode(errors="surrogateescape"))
