"""Sections and tables as plain text."""

from collections.abc import Iterable, Iterator, Sequence

from experiments.studies.sections import AnySection, Section


def sections_text(sections: Iterable[AnySection]) -> Iterator[str]:
    """The answers, the warnings and the results, each followed by an empty line. Details are left to the page."""
    for section in sections:
        if not isinstance(section, Section) or section.kind == "detail":
            continue
        yield section.title
        body = [section.number, *section.text.splitlines(), *table_text(section.table)]
        yield from (f"  {line}" for line in body if line)
        yield ""


def table_text(table: Sequence[Sequence[str]]) -> Iterator[str]:
    """Headings and rows, in columns that never wrap or cut a figure short, and then an empty line."""
    if len(table) > 1:
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        yield from ("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)
        yield ""
