"""A table's columns by name or by pattern, as text, numbers or shares."""

import contextlib
import fnmatch
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from marin_scaling._errors import ScalingError
from marin_scaling._table.columns import find_column, key, listing
from marin_scaling._table.files import Row
from marin_scaling._table.numbers import parse_column

_WHOLES = {"1", "1.0", "100", "100.0", "100%"}
_TOTALS = {"total", "totals", "sum", "average", "mean"}


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """Begin any ScalingError with the file that it is about."""
    try:
        yield
    except ScalingError as error:
        text = str(error)
        raise ScalingError(text if text.startswith(f"{path}: ") else f"{path}: {text}") from None


@dataclass(frozen=True)
class Sheet:
    """`mark` is the table's decimal mark, once a column has shown it."""

    path: Path
    header: list[str]
    rows: list[Row]
    mark: str | None = None

    def column(self, wanted: str) -> str:
        """The column of that name, in any case and punctuation."""
        with naming(self.path):
            return find_column(self.header, wanted)

    def matching(self, patterns: str | Iterable[str]) -> list[str]:
        """The columns that names or patterns such as "w_*" pick, each once. One that picks nothing is an error."""
        picked: dict[str, None] = {}
        for pattern in listed(patterns, self.header):
            names = [pattern] if pattern in self.header else matches(self.header, pattern)
            if not names and set(pattern) & set("*?"):
                raise ScalingError(f"{self.path}: No column matches {pattern!r}. {listing(self.header)}")
            picked |= dict.fromkeys(map(self.column, names or [pattern]))
        return list(picked)

    def texts(self, column: str) -> list[str]:
        return [row.cells.get(column, "") for row in self.rows]

    def numbers(self, column: str) -> list[float]:
        """NaN where a cell is empty or says that it has no value."""
        return self._parsed(column, self.texts(column))[0]

    def shares(self, column: str) -> list[float]:
        """As `numbers`, where 25% is 0.25. A bare 25 stays 25."""
        texts = self.texts(column)
        values = self._parsed(column, [text.removesuffix("%") for text in texts])[0]
        return [value / 100 if text.endswith("%") else value for text, value in zip(texts, values, strict=True)]

    def with_mark_of(self, column: str) -> "Sheet":
        """Losses have decimals and no thousands, so a column of them shows which mark is which."""
        return replace(self, mark=self._parsed(column, self.texts(column))[1])

    def only(self, indices: Iterable[int]) -> "Sheet":
        return replace(self, rows=[self.rows[index] for index in indices])

    def where(self, wanted: Mapping[str, str]) -> "Sheet":
        """The rows whose cells have the given text, or the same number."""
        rows = self.rows
        for name, text in wanted.items():
            column = self.column(name)
            kept = [row for row in rows if _same(row.cells.get(column, ""), str(text))]
            if rows and not kept:
                held = ", ".join(map(repr, list(dict.fromkeys(row.cells.get(column, "")[:60] for row in rows))[:8]))
                raise ScalingError(f"{self.path}: No run matches the filter {name}={text}. {column!r} holds {held}.")
            rows = kept
        return replace(self, rows=rows)

    def without_copies(self) -> "Sheet":
        """A tracker may hold one value both as config/x and as summary/x."""
        first: dict[str, str] = {}
        copies = set()
        for name in self.header:
            if (other := first.setdefault(key(name), name)) != name and self.texts(other) == self.texts(name):
                copies.add(name)
        return replace(self, header=[name for name in self.header if name not in copies])

    def without_remarks(self, needed: Sequence[str]) -> tuple["Sheet", list[str]]:
        """Less footnotes, subheadings and a last row of totals. A row with none of the `needed` columns is no run."""
        remarks = dict.fromkeys([row.place for row in self.rows if _is_remark(row, needed)] + _total_row(self.rows))
        rows = [row for row in self.rows if row.place not in remarks]
        if not remarks:
            return self, []
        note = f"Skipped {len(remarks)} of the rows, which hold no run (such as {next(iter(remarks)).lower()})."
        return replace(self, rows=rows), [note]

    def _parsed(self, column: str, texts: list[str]) -> tuple[list[float], str]:
        with naming(self.path):
            cells = [(row.place, text) for row, text in zip(self.rows, texts, strict=True)]
            return parse_column(column, cells, self.mark)


def listed(patterns: str | Iterable[str], header: Sequence[str] = ()) -> list[str]:
    """Commas part several names, unless they are in a column's own."""
    texts = [patterns] if isinstance(patterns, str) else patterns
    return [part.strip() for text in texts for part in ([text] if text in header else text.split(","))]


def matches(header: Sequence[str], pattern: str) -> list[str]:
    """Only * and ? are special, since brackets are common in columns' names. A space stands for an underscore."""

    def plain(text: str) -> str:
        return text.casefold().replace(" ", "_")

    return [name for name in header if name and fnmatch.fnmatchcase(plain(name), plain(pattern).replace("[", "[[]"))]


def _same(cell: str, wanted: str) -> bool:
    with contextlib.suppress(ValueError):
        # A label 1.10 is not the label 1.1, but 1e18 is written in many ways.
        if "e" in (cell + wanted).lower() or float(cell).is_integer():
            return cell == wanted or math.isclose(float(cell), float(wanted), rel_tol=1e-15)
    return cell == wanted


def _is_remark(row: Row, needed: Sequence[str]) -> bool:
    filled = [text for text in row.cells.values() if text]
    # A mixture of one source may fill only one cell.
    return not any(row.cells.get(name) for name in needed) or (len(filled) == 1 and filled[0] not in _WHOLES)


def _total_row(rows: list[Row]) -> list[str]:
    """A spreadsheet's last row, if its first cell says Total and no other row's does."""
    starts = [next(iter(row.cells.values()), "").casefold().rstrip(":") for row in rows]
    return [rows[-1].place] if rows and starts[-1] in _TOTALS and starts.count(starts[-1]) == 1 else []
