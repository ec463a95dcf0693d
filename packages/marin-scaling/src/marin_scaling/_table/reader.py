"""A table of runs from any trainer."""

import math
import os
import statistics
import unicodedata
import warnings
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from marin_scaling._errors import ScalingError, ScalingWarning
from marin_scaling._records import IsoFlopRecord
from marin_scaling._table.columns import NAMES, assign_columns, count_known, find_column, flops_unit, key
from marin_scaling._table.files import Row, read_table
from marin_scaling._table.numbers import parse_column

_ONLY_LABEL = "runs"
_SIZES = ("tokens", "params", "flops")
# Ways of counting FLOPs differ from 6ND by less than this factor, and units by more.
_PLAUSIBLE_COST = 30
_PLAUSIBLE_COUNT = 5000
_TOTALS = {"total", "totals", "sum", "average", "mean"}
_UNFINISHED = {"running", "crashed", "failed", "killed", "preempted"}


def read_runs(
    path: str | os.PathLike[str],
    metric: str | None = None,
    *,
    columns: Mapping[str, str] | None = None,
    where: Mapping[str, str] | None = None,
) -> list[IsoFlopRecord]:
    """Read a CSV, TSV, JSON or JSONL file of at most 50,000 runs. A ScalingWarning reports anything assumed.

    `metric` names the loss column. `columns` maps our field names to the table's, as in {"params": "N"}. `where`
    keeps only the rows whose cells have the given text, as in {"split": "fit"}.
    """
    runs, notes = read_runs_and_notes(Path(path), metric, columns or {}, where or {})
    for note in notes:
        warnings.warn(note, ScalingWarning, stacklevel=2)
    return runs


def read_runs_and_notes(
    path: Path, metric: str | None, columns: Mapping[str, str], where: Mapping[str, str]
) -> tuple[list[IsoFlopRecord], list[str]]:
    chosen = {"metric" if field == "loss" else field: name for field, name in columns.items()}
    if unknown := sorted(chosen.keys() - NAMES.keys()):
        raise ScalingError(f"{unknown[0]!r} is not a field of a run. Map {', '.join(NAMES)} to the table's names.")
    if metric is not None:
        chosen["metric"] = metric
    try:
        return _read(path, chosen, where)
    except ScalingError as error:
        raise ScalingError(f"{path}: {error}") from None


def _read(path: Path, chosen: Mapping[str, str], where: Mapping[str, str]) -> tuple[list[IsoFlopRecord], list[str]]:
    header, rows = read_table(path, lambda names: count_known(names, chosen))
    columns = assign_columns(header, chosen)
    notes = []
    if "metric" not in chosen and key(columns["metric"]) not in NAMES["metric"]:
        notes.append(f"The loss is taken from column {columns['metric']!r}.")
    for name, text in where.items():
        column = find_column(header, name)
        rows = [row for row in rows if row.cells.get(column, "") == str(text)]

    remarks = dict.fromkeys([row.place for row in rows if _is_remark(row, columns)] + _total_row(rows))
    if remarks:
        notes.append(f"Skipped {len(remarks)} of the rows, which hold no run (such as {next(iter(remarks)).lower()}).")
    rows = [row for row in rows if row.place not in remarks]
    if not rows:
        raise ScalingError("No run matches the filter." if where else "The table holds no runs.")

    numbers = _numbers(rows, columns)
    notes += _complete_sizes(numbers) + _doubtful_units(numbers) + _unfinished(header, rows)
    labels = _labels(rows, columns.get("label"))
    notes += _alike(labels)
    runs = [
        IsoFlopRecord(
            tokens=numbers["tokens"][index],
            metric=numbers["metric"][index],
            flops=numbers["flops"][index],
            params=numbers["params"][index],
            label=labels[index],
            budget=None if math.isnan(numbers["budget"][index]) else numbers["budget"][index],
            name=(row.cells.get(columns["name"]) or None) if "name" in columns else None,
        )
        for index, row in enumerate(rows)
    ]
    return runs, notes


def _is_remark(row: Row, columns: Mapping[str, str]) -> bool:
    """A footnote or a subheading: a row with one cell, or with none of a run's numbers."""
    numbers = [row.cells.get(columns[field]) for field in (*_SIZES, "metric") if field in columns]
    return not any(numbers) or sum(map(bool, row.cells.values())) == 1


def _total_row(rows: list[Row]) -> list[str]:
    """A spreadsheet's last row, if its first cell says Total and no other row's does."""
    starts = [next(iter(row.cells.values()), "").casefold().rstrip(":") for row in rows]
    return [rows[-1].place] if rows and starts[-1] in _TOTALS and starts.count(starts[-1]) == 1 else []


def _numbers(rows: list[Row], columns: Mapping[str, str]) -> dict[str, list[float]]:
    def parse(field: str, mark: str | None) -> tuple[list[float], str]:
        name = columns[field]
        return parse_column(name, [(row.place, row.cells.get(name, "")) for row in rows], mark)

    # Losses have decimals and no thousands, so they show which mark is which.
    losses, mark = parse("metric", None)
    numbers = {"metric": losses}
    for field in (*_SIZES, "budget"):
        values = parse(field, mark)[0] if field in columns else [math.nan] * len(rows)
        unit = flops_unit(columns.get(field, ""))
        numbers[field] = [value * unit for value in values]
    return numbers


def _complete_sizes(numbers: dict[str, list[float]]) -> list[str]:
    """Fill in whichever of a run's three sizes is absent, by FLOPs = 6ND."""
    tokens, params, flops = (numbers[field] for field in _SIZES)
    filled: Counter[str] = Counter()
    for index, (d, n, c) in enumerate(zip(tokens, params, flops, strict=True)):
        if math.isnan(c) and n > 0 and d > 0:
            flops[index] = 6 * n * d
            filled["FLOPs"] += 1
        elif math.isnan(n) and c > 0 and d > 0:
            params[index] = c / (6 * d)
            filled["Parameters"] += 1
        elif math.isnan(d) and c > 0 and n > 0:
            tokens[index] = c / (6 * n)
            filled["Tokens"] += 1
    return [
        f"{name} are absent for {runs} of {len(flops)} runs, and are taken from FLOPs = 6ND (6 × parameters × tokens)."
        for name, runs in filled.items()
    ]


def _doubtful_units(numbers: dict[str, list[float]]) -> list[str]:
    sizes = [run for run in zip(*(numbers[field] for field in _SIZES), strict=True) if all(size > 0 for size in run)]
    if not sizes:
        return []
    cost = statistics.median(c / (6 * n) / d for d, n, c in sizes)
    if not 1 / _PLAUSIBLE_COST < cost < _PLAUSIBLE_COST:
        return [f"FLOPs are {cost:.2g} times 6 × parameters × tokens. Check the three columns' units."]
    return [
        f"The median run has only {median:.3g} {name}. If that means millions or billions, write 125M or 1.25e8."
        for name, column in (("tokens", 0), ("parameters", 1))
        if (median := statistics.median(run[column] for run in sizes)) < _PLAUSIBLE_COUNT
    ]


def _unfinished(header: list[str], rows: list[Row]) -> list[str]:
    """W&B also calls a run crashed that only failed to sign off, so its state alone does not rule a run out."""
    counts = {
        name: sum(row.cells.get(name, "").casefold() in _UNFINISHED for row in rows)
        for name in header
        if key(name) == "state"
    }
    return [
        f"Column {name!r} says that {count} of the runs did not finish. A run cut short misleads the fit: "
        f"leave them out with --where {name}=finished, or in Python where=."
        for name, count in counts.items()
        if count
    ]


def _labels(rows: list[Row], column: str | None) -> list[str]:
    labels = [unicodedata.normalize("NFC", row.cells.get(column, "")) if column else "" for row in rows]
    if not any(labels):
        return [_ONLY_LABEL] * len(rows)
    if "" in labels:
        raise ScalingError(f"{rows[labels.index('')].place} has no {column!r}, though other runs do. Fill it in.")
    return labels


def _alike(labels: list[str]) -> list[str]:
    spellings: dict[str, list[str]] = {}
    for label in sorted(set(labels)):
        spellings.setdefault(unicodedata.normalize("NFKC", label).casefold().rstrip("."), []).append(label)
    return [
        f"The labels {' and '.join(map(repr, group))} differ only in case or form, and are fitted apart."
        for group in spellings.values()
        if len(group) > 1
    ]
