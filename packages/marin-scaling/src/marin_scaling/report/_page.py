"""Sections as one HTML page: the answers, then the warnings, then the rest, folded."""

import re
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

import jinja2
import matplotlib.style
from matplotlib.figure import Figure

from marin_scaling.report._style import as_svg

Table = Sequence[Mapping[str, object]] | Sequence[Sequence[object]]


@dataclass(frozen=True)
class Section:
    """A part of a report. All text is escaped, and a blank line in `text` starts a paragraph.

    `table` is rows as mappings from heading to cell, or as sequences of which the first holds the headings.
    A section with a `number` is an answer: its title is the question, and its text one sentence.
    """

    title: str
    text: str = ""
    figures: Sequence[Figure] = ()
    table: Table = ()
    number: str = ""
    captions: Sequence[str] = ()
    is_warning: bool = False


@dataclass(frozen=True)
class Page:
    """`html` loads nothing else. `figures` has each of its figures again, as SVG text by file name."""

    html: str
    figures: dict[str, str]


@matplotlib.style.context("default")
def render_page(title: str, sections: Iterable[Section]) -> Page:
    """The same sections give the same bytes."""
    files: dict[str, str] = {}
    parts = []
    for section in sections:
        svgs = []
        for figure in section.figures:
            name = _unused_name(section.title, files)
            files[name] = as_svg(figure, salt=name)
            svgs.append(files[name])
        parts.append(
            {
                "title": section.title,
                "number": section.number,
                "is_warning": section.is_warning,
                "paragraphs": [paragraph for paragraph in section.text.split("\n\n") if paragraph.strip()],
                "figures": list(zip_longest(svgs, section.captions[: len(svgs)], fillvalue="")),
                "table": _headings_and_cells(section.table),
            }
        )
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("marin_scaling.report", "."), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    return Page(environment.get_template("page.html").render(title=title, sections=parts), files)


def save(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode("utf-8", "backslashreplace"))


def file_stem(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_]+", "-", text)[:60].strip("-")


def _unused_name(title: str, taken: Container[str]) -> str:
    # In lower case, since some file systems do not tell the cases apart.
    stem = file_stem(title).lower() or "figure"
    name, number = f"{stem}.svg", 1
    while name in taken:
        number += 1
        name = f"{stem}-{number}.svg"
    return name


def _headings_and_cells(rows: Table) -> list[list[object]]:
    headings = list(dict.fromkeys(heading for row in rows if isinstance(row, Mapping) for heading in row))
    cells = [[row.get(name, "") for name in headings] if isinstance(row, Mapping) else list(row) for row in rows]
    return [list[object](headings), *cells] if headings else cells
