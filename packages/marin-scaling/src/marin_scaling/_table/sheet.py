"""A table's columns by name or by pattern, as text, numbers or shares."""

import contextlib
import fnmatch
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from marin_scaling._errors import ScalingError
from marin_scaling._table.columns import candidates, find_column, how_to_name, key, listing, unit
from marin_scaling._table.files import Row
from marin_scaling._table.numbers import parse_column

_WHOLES = {"1", "1.0", "100", "100.0", "100%"}
_TOTALS = {"total", "totals", "sum", "average", "mean"}


@contextlib.contextmanager
def naming(source: object) -> Iterator[None]:
    """Begin any ScalingError with the file that it is about, if it is about a file."""
    try:
        yield
    except ScalingError as error:
        if isinstance(source, str | os.PathLike):
            raise ScalingError(f"{source}: {error}") from None
        raise


@dataclass(frozen=True)
class Sheet:
    """`mark` is the table's decimal mark, once a column has shown it. The user chose rows by the `filtered` columns.

    Wherever a column is named, so may a product of columns and numbers be, such as "batch_size*1024".
    """

    header: list[str]
    rows: list[Row]
    mark: str | None = None
    filtered: tuple[str, ...] = ()

    def column(self, wanted: str) -> str:
        """The column of that name, in any case and punctuation."""
        factors = [factor.strip() for factor in self.factors(wanted)]
        if len(factors) == 1 or all(map(_is_number, factors)):
            return find_column(self.header, wanted)
        return "*".join(factor if _is_number(factor) else find_column(self.header, factor) for factor in factors)

    def factors(self, column: str) -> list[str]:
        return [column] if "*" not in column or column in self.header else column.split("*")

    def assign(self, fields: Iterable[str], chosen: Mapping[str, str]) -> tuple[dict[str, str], list[str]]:
        """The column of each field that the table has, and a note of each choice that could have gone otherwise.

        `chosen` overrides the usual names, and there an empty name leaves a field unread.
        """
        columns, notes = {field: self.column(name) for field, name in chosen.items() if name}, []
        free = [name for name in self.header if name not in columns.values()]
        for field in (field for field in fields if field not in chosen):
            if not (groups := candidates(free, field)):
                continue
            filled = [names for group in groups if (names := [name for name in group if any(self.texts(name))])]
            (column, *ties), *others = filled or groups
            if column in ties:
                raise ScalingError(f"{ties.count(column) + 1} columns are called {column!r}. Rename all but one.")
            if rivals := [name for name in ties if self.texts(name) != self.texts(column)]:
                raise ScalingError(
                    f"Columns {column!r} and {rivals[0]!r} could both be the {field}. {how_to_name(field)}"
                )
            rivals = [name for group in others for name in group if self.texts(name) != self.texts(column)]
            if rivals and field in ("tokens", "params", "flops", "lr") and key(column) != field:
                notes.append(
                    f"Column {column!r} is read as the {field}, and {rivals[0]!r} is not. {how_to_name(field)}"
                )
            columns[field] = column
        return columns, notes

    def unread(self, read: Iterable[str]) -> list[str]:
        used = {factor for column in read for factor in self.factors(column)}
        return [name for name in self.header if name not in used]

    def matching(self, patterns: str | Iterable[str]) -> list[str]:
        """The columns that names or patterns such as "w_*" pick, each once. One that picks nothing is an error."""
        picked: dict[str, None] = {}
        for pattern in listed(patterns, self.header):
            names = [pattern] if pattern in self.header else matches(self.header, pattern)
            if not names and set(pattern) & set("*?"):
                raise ScalingError(f"No column matches {pattern!r}. {listing(self.header)}")
            picked |= dict.fromkeys(map(self.column, names or [pattern]))
        return list(picked)

    def texts(self, column: str) -> list[str]:
        if len(factors := self.factors(column)) > 1:
            return ["*".join(filter(None, map(row.cells.get, factors))) for row in self.rows]
        return [row.cells.get(column, "") for row in self.rows]

    def numbers(self, column: str) -> list[float]:
        """NaN where a cell is empty or says that it has no value."""
        if len(factors := self.factors(column)) > 1:
            terms = [[float(each)] * len(self.rows) if _is_number(each) else self.numbers(each) for each in factors]
            return [math.prod(row) for row in zip(*terms, strict=True)]
        return self._parsed(column, self.texts(column))[0]

    def counts(self, column: str) -> list[float]:
        """In the unit that the name gives. A cell with its own suffix, as 125M under "Params (M)", keeps that."""
        scale = unit(column) if column in self.header else 1.0
        may_repeat_unit = "flop" not in column.casefold()
        cells = zip(self.numbers(column), self.texts(column), strict=True)
        return [value if may_repeat_unit and text[-1:].isalpha() else value * scale for value, text in cells]

    def is_numeric(self, column: str) -> bool:
        try:
            self.numbers(column)
        except ScalingError:
            return False
        return True

    def shares(self, column: str) -> list[float]:
        """As `numbers`, where 25% is 0.25. A bare 25 stays 25."""
        texts = self.texts(column)
        values = self._parsed(column, [text.removesuffix("%") for text in texts])[0]
        return [value / 100 if text.endswith("%") else value for text, value in zip(texts, values, strict=True)]

    def with_mark_of(self, column: str) -> "Sheet":
        """Losses have decimals and no thousands, so a column of them shows which mark is which."""
        column = next(factor for factor in self.factors(column) if factor in self.header)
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
                raise ScalingError(f"No run matches the filter {name}={text}. {column!r} holds {held}.")
            rows = kept
        return replace(self, rows=rows, filtered=tuple(map(self.column, wanted)))

    def without_remarks(self, needed: Sequence[str]) -> tuple["Sheet", list[str]]:
        """Less footnotes, subheadings and a last row of totals. A row with none of the `needed` columns is no run."""
        needed = [factor for column in needed for factor in self.factors(column)]
        remarks = dict.fromkeys([row.place for row in self.rows if _is_remark(row, needed)] + _total_row(self.rows))
        rows = [row for row in self.rows if row.place not in remarks]
        if not remarks:
            return self, []
        note = f"Skipped {len(remarks)} of the rows, which hold no run (such as {next(iter(remarks)).lower()})."
        return replace(self, rows=rows), [note]

    def _parsed(self, column: str, texts: list[str]) -> tuple[list[float], str]:
        return parse_column(column, [(row.place, text) for row, text in zip(self.rows, texts, strict=True)], self.mark)


def listed(patterns: str | Iterable[str], header: Sequence[str] = ()) -> list[str]:
    """Commas part several names, unless they are in a column's own."""
    texts = [patterns] if isinstance(patterns, str) else patterns
    return [part.strip() for text in texts for part in ([text] if text in header else text.split(","))]


def matches(header: Sequence[str], pattern: str) -> list[str]:
    """Only * and ? are special, since brackets are common in columns' names. A space stands for an underscore."""

    def plain(text: str) -> str:
        return text.casefold().replace(" ", "_")

    return [name for name in header if name and fnmatch.fnmatchcase(plain(name), plain(pattern).replace("[", "[[]"))]


def _is_number(text: str) -> bool:
    return bool(re.fullmatch(r"[0-9]+(?:\.[0-9]*)?(?:[eE][+-]?[0-9]+)?", text))


def _same(cell: str, wanted: str) -> bool:
    with contextlib.suppress(ValueError):
        # A label 1.10 is not the label 1.1, but 1e18 is written in many ways.
        if "e" in (cell + wanted).lower() or float(cell).is_integer():
            return cell == wanted or math.isclose(float(cell), float(wanted), rel_tol=1e-15)
    return cell == wanted or (cell.casefold() in ("true", "false") and cell.casefold() == wanted.casefold())


def _is_remark(row: Row, needed: Sequence[str]) -> bool:
    filled = [text for text in row.cells.values() if text]
    # A mixture of one source may fill only one cell.
    return not any(row.cells.get(name) for name in needed) or (len(filled) == 1 and filled[0] not in _WHOLES)


def _total_row(rows: list[Row]) -> list[str]:
    """A spreadsheet's last row, if its first cell says Total and no other row's does."""
    starts = [next(iter(row.cells.values()), "").casefold().rstrip(":") for row in rows]
    return [rows[-1].place] if rows and starts[-1] in _TOTALS and starts.count(starts[-1]) == 1 else []
