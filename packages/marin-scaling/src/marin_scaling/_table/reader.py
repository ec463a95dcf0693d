"""A table of runs from any trainer."""

import math
import os
import re
import statistics
import unicodedata
import warnings
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from marin_scaling._errors import ScalingError, ScalingWarning
from marin_scaling._records import IsoFlopRecord
from marin_scaling._table.columns import NAMES, assign_columns, count_known, flops_unit, key
from marin_scaling._table.files import Row, read_table
from marin_scaling._table.sheet import Sheet, naming

_ONLY_LABEL = "runs"
_SIZES = ("tokens", "params", "flops")
# Ways of counting FLOPs differ from 6ND by less than this factor, and units by more.
_PLAUSIBLE_COST = 30
_PLAUSIBLE_COUNT = 5000
_UNFINISHED = {"running", "crashed", "failed", "killed", "preempted"}


@dataclass(frozen=True)
class RunTable:
    """`sheet` has a row for each of `runs`, and `history_sheet` one for each of `history`.

    A training history's `runs` are the last of each run's rows, and `history` is every row. Otherwise they are equal.
    `columns` says which column each field was read from.
    """

    runs: list[IsoFlopRecord]
    sheet: Sheet
    history: list[IsoFlopRecord]
    history_sheet: Sheet
    columns: dict[str, str]
    notes: list[str]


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
    table = read_run_table(Path(path), metric, columns, where)
    for note in table.notes:
        warnings.warn(note, ScalingWarning, stacklevel=2)
    return table.runs


def read_run_table(
    path: Path,
    metric: str | None = None,
    columns: Mapping[str, str] | None = None,
    where: Mapping[str, str] | None = None,
) -> RunTable:
    chosen = {"metric" if field == "loss" else field: name for field, name in (columns or {}).items()}
    if unknown := sorted(chosen.keys() - NAMES.keys()):
        raise ScalingError(f"{unknown[0]!r} is not a field of a run. Map {', '.join(NAMES)} to the table's names.")
    if metric is not None:
        chosen["metric"] = metric
    with naming(path):
        return _read(path, chosen, where or {})


def _read(path: Path, chosen: Mapping[str, str], where: Mapping[str, str]) -> RunTable:
    sheet = Sheet(path, *read_table(path, lambda names: count_known(names, chosen)))
    columns = assign_columns(sheet.header, chosen)
    notes = []
    if "metric" not in chosen and key(columns["metric"]) not in NAMES["metric"]:
        notes.append(f"The loss is taken from column {columns['metric']!r}.")
    needed = [columns[field] for field in (*_SIZES, "metric") if field in columns]
    sheet, skipped = sheet.where(where).without_remarks(needed)
    sheet = sheet.with_mark_of(columns["metric"])
    numbers = _numbers(sheet, columns)
    notes += skipped + _complete_sizes(numbers) + _doubtful_units(numbers) + _unfinished(sheet.header, sheet.rows)
    labels = _labels(sheet.rows, columns.get("label"))
    notes += _alike(labels)
    names, seeds = (sheet.texts(columns[f]) if f in columns else [""] * len(labels) for f in ("name", "seed"))
    runs = [
        IsoFlopRecord(
            tokens=numbers["tokens"][index],
            metric=numbers["metric"][index],
            flops=numbers["flops"][index],
            params=numbers["params"][index],
            label=labels[index],
            budget=_given(numbers["budget"][index]),
            name=names[index] or None,
            seed=_seed(seeds[index]),
            unique_tokens=_given(numbers["unique_tokens"][index]),
        )
        for index in range(len(labels))
    ]
    return RunTable(runs, sheet, runs, sheet, columns, notes)


def _given(value: float) -> float | None:
    return None if math.isnan(value) else value


def _seed(text: str) -> int | str | None:
    """Pandas writes 1.0 for 1 in a column that has a gap."""
    whole = re.fullmatch(r"(-?[0-9]{1,30})(?:[.,]0*)?", text)
    return int(whole[1]) if whole else text or None


def _numbers(sheet: Sheet, columns: Mapping[str, str]) -> dict[str, list[float]]:
    numbers = {}
    for field in ("metric", *_SIZES, "budget", "unique_tokens"):
        values = sheet.numbers(columns[field]) if field in columns else [math.nan] * len(sheet.rows)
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
