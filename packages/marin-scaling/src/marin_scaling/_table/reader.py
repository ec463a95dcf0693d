"""A table of runs from any trainer."""

import contextlib
import math
import os
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from marin_scaling._errors import ScalingError, ScalingWarning
from marin_scaling._records import IsoFlopRecord
from marin_scaling._table import doubts
from marin_scaling._table.columns import NAMES, SIZES, Names, assign_columns, count_known, last_resort, only_loss, unit
from marin_scaling._table.files import Row, read_table
from marin_scaling._table.history import final_rows
from marin_scaling._table.pooling import pooled
from marin_scaling._table.roles import TUNING, for_study
from marin_scaling._table.sheet import Sheet, naming
from marin_scaling._table.strays import stray_rows
from marin_scaling._table.tasks import read_tasks

_ONLY_LABEL = "runs"


@dataclass(frozen=True)
class RunTable:
    """`sheet` has a row for each of `runs`, and `columns` says which column each field was read from."""

    runs: list[IsoFlopRecord]
    sheet: Sheet
    columns: dict[str, str]
    notes: list[str]


def read_runs(
    path: str | os.PathLike[str],
    metric: str | None = None,
    *,
    columns: Mapping[str, str] | None = None,
    where: Mapping[str, str] | None = None,
    accuracy: str | Sequence[str] = (),
) -> list[IsoFlopRecord]:
    """Read a CSV, TSV, JSON or JSONL file of at most 50,000 rows. A ScalingWarning reports anything assumed.

    `metric` names the loss column. `columns` maps our field names to the table's, as in {"params": "N"}. `where`
    keeps only the rows whose cells have the given text, as in {"split": "fit"}. `accuracy` picks the columns of
    tasks, by name or by a pattern such as "acc_*".
    """
    table = read_run_table(Path(path), metric, columns, where, accuracy)
    warn(table.notes)
    return table.runs


def warn(notes: Sequence[str]) -> None:
    """On behalf of a public function."""
    for note in notes:
        warnings.warn(note, ScalingWarning, stacklevel=3)


def read_run_table(
    path: Path,
    metric: str | None = None,
    columns: Mapping[str, str] | None = None,
    where: Mapping[str, str] | None = None,
    accuracy: str | Sequence[str] = (),
    *,
    needs_metric: bool = True,
    may_be_empty: bool = False,
    settings: Names | None = None,
) -> RunTable:
    """Unless it `needs_metric`, a table may have no loss column, and its runs' metrics are then NaN.

    `settings` are further fields, with their usual names, that are meant to move the loss among runs of one size.
    """
    names = {**NAMES, **(settings or {})}
    chosen = {"metric" if field == "loss" else field: name for field, name in (columns or {}).items()}
    if unknown := sorted(chosen.keys() - names.keys()):
        raise ScalingError(f"{unknown[0]!r} is not a field of a run. Map {', '.join(names)} to the table's names.")
    if metric is not None:
        chosen["metric"] = metric
    with naming(path):
        table = _read(path, chosen, names, where or {}, needs_metric)
        if not table.runs and not may_be_empty:
            raise ScalingError("The table holds no runs.")
        tasks, notes = read_tasks(table.sheet, accuracy)
        runs = [replace(run, tasks=scores) if scores else run for run, scores in zip(table.runs, tasks, strict=True)]
        notes += [] if settings else _disagreements(table)
    return replace(table, runs=runs, notes=table.notes + notes)


def _read(
    path: Path, chosen: Mapping[str, str], names: Names, where: Mapping[str, str], needs_metric: bool
) -> RunTable:
    sheet = Sheet(path, *read_table(path, lambda header: count_known(header, chosen, names))).without_copies()
    columns, notes = assign_columns(sheet.header, chosen, names)
    if needs_metric and "metric" not in columns:
        columns["metric"] = only_loss(sheet.header, columns)
    needed = [columns[field] for field in (*SIZES, "metric") if field in columns]
    sheet, skipped = sheet.where(where).without_remarks(needed)
    sheet, set_aside = for_study(sheet, TUNING if "lr" in names else (), where)
    sheet = sheet.with_mark_of(columns["metric"]) if "metric" in columns else replace(sheet, mark=".")
    if "metric" in columns and "metric" not in chosen:
        notes += doubts.rival_losses(sheet, columns)
    for field, column in _third_size(sheet, columns, chosen).items():
        columns[field] = column
        notes.append(f"The {field} are taken from column {column!r}.")

    runs, assumed = records_of(sheet, columns)
    if chosen.get("name") != "":
        kept, of_history = final_rows(runs, sheet, columns)
        runs, sheet, notes = [runs[index] for index in kept], sheet.only(kept), notes + of_history
    notes += skipped + set_aside + assumed + doubts.doubtful_units(runs) + doubts.unfinished(sheet)
    return RunTable(runs, sheet, columns, notes + doubts.alike_labels(run.label for run in runs))


def _third_size(sheet: Sheet, columns: Mapping[str, str], chosen: Mapping[str, str]) -> dict[str, str]:
    """A column with a vague name, such as "Model Size", whose numbers agree with the other two sizes."""
    free = [name for name in sheet.header if name not in columns.values()]
    for field in SIZES:
        if field not in columns and field not in chosen and (column := last_resort(free, field)):
            with contextlib.suppress(ScalingError):
                if not doubts.doubtful_units(records_of(sheet, {**columns, field: column})[0]):
                    return {field: column}
    return {}


def _disagreements(table: RunTable) -> list[str]:
    labels: dict[str, list[int]] = {}
    for index, run in enumerate(table.runs):
        labels.setdefault(run.label, []).append(index)
    notes = []
    for label, indices in labels.items():
        runs, sheet = [table.runs[index] for index in indices], table.sheet.only(indices)
        mixed = [f"In {label!r}: " * (len(labels) > 1) + note for note in pooled(runs, sheet, table.columns)]
        notes += mixed or stray_rows(runs, [row.place for row in sheet.rows])
    return notes


def records_of(sheet: Sheet, columns: Mapping[str, str]) -> tuple[list[IsoFlopRecord], list[str]]:
    numbers = {field: [math.nan] * len(sheet.rows) for field in ("metric", "epochs", *SIZES, "budget", "unique_tokens")}
    for field in (field for field in numbers if field in columns):
        scale = 1.0 if field in ("metric", "epochs") else unit(columns[field])
        numbers[field] = _counts(sheet, columns[field], scale)
    notes = _complete_sizes(numbers) + _complete_unique_tokens(numbers)
    labels = _labels(sheet.rows, columns.get("label"))
    names, seeds = (
        sheet.texts(columns[field]) if field in columns else [""] * len(labels) for field in ("name", "seed")
    )
    runs = [
        IsoFlopRecord(
            tokens=numbers["tokens"][index],
            metric=numbers["metric"][index],
            flops=numbers["flops"][index],
            params=numbers["params"][index],
            label=label,
            budget=_given(numbers["budget"][index]),
            name=names[index] or None,
            seed=_seed(seeds[index]),
            unique_tokens=_given(numbers["unique_tokens"][index]),
        )
        for index, label in enumerate(labels)
    ]
    return runs, notes


def _counts(sheet: Sheet, column: str, scale: float) -> list[float]:
    """A cell with a suffix of its own, as in 125M under "Params (M)", is not scaled again."""
    cells = zip(sheet.numbers(column), sheet.texts(column), strict=True)
    is_repeated = "flop" not in column.casefold()
    return [value if is_repeated and text[-1:].isalpha() else value * scale for value, text in cells]


def _given(value: float) -> float | None:
    return None if math.isnan(value) else value


def _seed(text: str) -> int | str | None:
    """Pandas writes 1.0 for 1 in a column that has a gap."""
    whole = re.fullmatch(r"(-?[0-9]{1,30})(?:[.,]0*)?", text)
    return int(whole[1]) if whole else text or None


def _complete_sizes(numbers: dict[str, list[float]]) -> list[str]:
    """Fill in whichever of a run's three sizes is absent, by FLOPs = 6ND."""
    tokens, params, flops = (numbers[field] for field in SIZES)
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


def _complete_unique_tokens(numbers: dict[str, list[float]]) -> list[str]:
    unique, filled = numbers["unique_tokens"], 0
    for index, (tokens, epochs) in enumerate(zip(numbers["tokens"], numbers["epochs"], strict=True)):
        if math.isnan(unique[index]) and epochs > 0:
            unique[index] = tokens / epochs
            filled += epochs > 1
    return [f"{filled} of the runs repeat their text. Their unique tokens are taken as tokens / epochs."] * bool(filled)


def _labels(rows: list[Row], column: str | None) -> list[str]:
    labels = [unicodedata.normalize("NFC", row.cells.get(column, "")) if column else "" for row in rows]
    if not any(labels):
        return [_ONLY_LABEL] * len(rows)
    if "" in labels:
        raise ScalingError(f"{rows[labels.index('')].place} has no {column!r}, though other runs do. Fill it in.")
    return labels
