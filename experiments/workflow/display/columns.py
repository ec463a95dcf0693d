"""Tables in plain text."""

from collections.abc import Iterable, Iterator, Mapping, Sequence


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> Iterator[str]:
    """Columns that never wrap or cut a figure short, whatever the terminal's width, and then an empty line."""
    lines = [header, *rows]
    if len(lines) > 1:
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        yield from ("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
        yield ""


def table_of(rows: Sequence[Mapping[str, object]]) -> Iterator[str]:
    """From rows that map headings to cells, as the report's do."""
    header = list(dict.fromkeys(heading for row in rows for heading in row))
    return table(header, [[str(row.get(heading, "")) for heading in header] for row in rows])
