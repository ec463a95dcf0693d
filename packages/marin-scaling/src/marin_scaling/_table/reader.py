"""A table of runs from any trainer."""

import math
import os
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from marin_scaling._errors import ScalingError, ScalingWarning
from marin_scaling._records import IsoFlopRecord
from marin_scaling._table import checks, results
from marin_scaling._table.columns import SIZES, VAGUE_NAMES, candidates, count_known, how_to_name, is_loss, listing
from marin_scaling._table.files import Row, read_table
from marin_scaling._table.frames import TableSource, is_frame
from marin_scaling._table.sheet import Sheet, naming
from marin_scaling._table.tasks import read_tasks

Runs = Iterable[IsoFlopRecord] | TableSource

# The fields of every table, and those that a table of runs has too.
COMMON_FIELDS = (*SIZES, "active_params", "label", "name", "seed", "state", "step", "final")
_FIELDS = (*COMMON_FIELDS, "metric", "budget", "unique_tokens", "epochs")
_ONLY_LABEL = "runs"


@dataclass(frozen=True)
class RunTable:
    """`sheet` has a row for each of `runs`, and `columns` says which column each field was read from."""

    runs: list[IsoFlopRecord]
    sheet: Sheet
    columns: dict[str, str]
    notes: list[str]


def read_runs(
    path: TableSource,
    metric: str | None = None,
    *,
    columns: Mapping[str, str] | None = None,
    where: Mapping[str, str] | None = None,
    accuracy: str | Sequence[str] = (),
) -> list[IsoFlopRecord]:
    """Read a file, a frame or dicts, of at most 50,000 rows. A ScalingWarning reports anything assumed.

    `metric` names the loss column. `columns` maps our fields to the table's columns, or to products of them, as in
    {"params": "N", "tokens": "steps*4096"}. `where` keeps only the rows whose cells have the given text, as in
    {"split": "fit"}. `accuracy` picks the columns of tasks, by name or by a pattern such as "acc_*".
    """
    table = read_run_table(path, metric, columns, where, accuracy)
    warn(table.notes)
    return table.runs


def as_records(runs: Runs, needs_metric: bool = True) -> list[IsoFlopRecord]:
    """For any public function that takes runs: a table is read, and records pass as they are."""
    source, records = records_or_table(runs)
    if records is not None:
        return records
    table = read_run_table(source, needs_metric=needs_metric, may_be_empty=True)
    warn(table.notes)
    return table.runs


def records_or_table(runs: Any) -> tuple[Any, list[Any] | None]:
    """`runs` in a form that can be read again, and their list if they are records already."""
    if isinstance(runs, str | os.PathLike) or is_frame(runs) or not isinstance(runs, Iterable):
        return runs, None
    listed = list(runs)
    if isinstance(runs, Mapping) and any(isinstance(name, str) for name in listed):
        return runs, None
    return listed, None if any(isinstance(run, Mapping) for run in listed) else listed


def warn(notes: Sequence[str]) -> None:
    """On behalf of a public function."""
    for note in notes:
        warnings.warn(note, ScalingWarning, stacklevel=3)


def read_run_table(
    source: TableSource,
    metric: str | None = None,
    columns: Mapping[str, str] | None = None,
    where: Mapping[str, str] | None = None,
    accuracy: str | Sequence[str] = (),
    *,
    needs_metric: bool = True,
    may_be_empty: bool = False,
    settings: Sequence[str] = (),
    is_history: bool = False,
) -> RunTable:
    """Unless it `needs_metric`, a table may have no loss column, and its runs' metrics are then NaN.

    `settings` are the further fields of a table for tuning. If it `is_history`, every row is kept.
    """
    chosen = {"metric" if field == "loss" else field: name for field, name in (columns or {}).items()}
    check_fields(chosen, (*_FIELDS, *settings))
    if metric is not None:
        chosen["metric"] = metric
    with naming(source):
        named = [factor for name in chosen.values() for factor in name.split("*")]
        sheet = Sheet(*read_table(source, lambda header: count_known(header, named)))
        if may_be_empty and not sheet.rows:
            return RunTable([], sheet, {}, [])
        table = _read(sheet.where(where or {}), chosen, settings, needs_metric, is_history)
        if not table.runs and not may_be_empty:
            raise ScalingError("The table holds no runs.")
        tasks, notes = read_tasks(table.sheet, accuracy)
        runs = [replace(run, tasks=scores) if scores else run for run, scores in zip(table.runs, tasks, strict=True)]
        notes += [] if settings or is_history else _disagreements(table)
    return replace(table, runs=runs, notes=table.notes + notes)


def check_fields(chosen: Iterable[str], fields: Sequence[str]) -> None:
    if unknown := sorted(set(chosen) - set(fields)):
        raise ScalingError(f"{unknown[0]!r} is not a field of a run. Map {', '.join(fields)} to the table's names.")


def _read(
    sheet: Sheet, chosen: Mapping[str, str], settings: Sequence[str], needs_metric: bool, is_history: bool
) -> RunTable:
    columns, notes = assign_columns(sheet, (*_FIELDS, *settings), chosen)
    if not _has_sizes(columns) and "flops" not in columns and "budget" in columns:
        columns["flops"] = columns["budget"]
    if not _has_sizes(columns):
        missing = [field for field in SIZES if field not in columns]
        raise ScalingError(
            f"Found no column for {' or '.join(missing)}, and a run needs two of {', '.join(SIZES)}. "
            f"{listing(sheet.header)} {how_to_name(*missing)}"
        )
    if needs_metric and "metric" not in columns:
        losses = [name for name in sheet.unread(columns.values()) if is_loss(name)]
        if len({tuple(sheet.texts(name)) for name in losses}) != 1:
            raise ScalingError(
                f"Choose the loss with --metric, or in Python metric=. {listing(losses or sheet.header)}"
            )
        columns["metric"] = losses[0]
    sheet, skipped = sheet.without_remarks([columns[field] for field in (*SIZES, "metric") if field in columns])
    sheet = sheet.with_mark_of(columns["metric"]) if "metric" in columns else replace(sheet, mark=".")
    if "metric" in columns and "metric" not in chosen:
        notes += checks.other_losses(sheet, columns["metric"])
    for field, column in _vague_sizes(sheet, columns, chosen).items():
        trial = records_of(sheet, columns | {field: column})[0] if sheet.is_numeric(column) else []
        if trial and not checks.implausible_flops(trial) and not checks.odd_units(trial):
            columns[field] = column
            notes.append(f"Column {column!r} is read as the {field}.")

    if is_history:
        return RunTable(records_of(sheet, columns)[0], sheet, columns, notes + skipped)
    sheet, set_aside = only_results(sheet, columns, chosen, results.TUNING if settings else ())
    runs, assumed = records_of(sheet, columns, needs_flops=not settings)
    if not settings and (problem := checks.implausible_flops(runs)):
        raise ScalingError(problem)
    notes += skipped + set_aside + assumed + checks.odd_units(runs) + checks.alike_labels(run.label for run in runs)
    return RunTable(runs, sheet, columns, notes)


def assign_columns(sheet: Sheet, fields: Sequence[str], chosen: Mapping[str, str]) -> tuple[dict[str, str], list[str]]:
    # Compute is spent on a sparse model's active parameters, so they count unless the user has named others.
    columns, notes = sheet.assign(
        [name for name in fields if name != "active_params" or "params" not in chosen], chosen
    )
    if "active_params" in columns:
        columns.setdefault("params", columns["active_params"])
        notes.append(f"Column {columns['active_params']!r} is read as the params. {how_to_name('params')}")
    if not _has_sizes(columns):
        for field, column in _vague_sizes(sheet, columns, chosen).items():
            columns[field] = column
            notes.append(f"Column {column!r} is read as the {field}.")
    return columns, notes


def _has_sizes(columns: Mapping[str, str]) -> bool:
    return len(columns.keys() & SIZES) >= 2


def _vague_sizes(sheet: Sheet, columns: Mapping[str, str], chosen: Mapping[str, str]) -> dict[str, str]:
    missing, free = [field for field in SIZES if field not in {*columns, *chosen}], sheet.unread(columns.values())
    return {field: groups[0][0] for field in missing if (groups := candidates(free, field, [VAGUE_NAMES[field]]))}


def only_results(
    sheet: Sheet, columns: Mapping[str, str], chosen: Mapping[str, str], roles: Collection[str]
) -> tuple[Sheet, list[str]]:
    """The rows that hold the final loss of a run of this study, and notes on the others."""
    kept, notes = results.of_study(sheet, roles)
    sheet = results.without_diverged_losses(sheet.only(kept), columns.get("state"), columns.get("metric", ""))
    runs = records_of(sheet, columns)[0]
    if chosen.get("name") != "":
        kept, of_history = results.last_rows(runs, sheet, columns)
        runs, sheet, notes = [runs[index] for index in kept], sheet.only(kept), notes + of_history
    kept, unfinished = results.finished(runs, sheet, columns.get("state"))
    return sheet.only(kept), notes + unfinished


def _disagreements(table: RunTable) -> list[str]:
    labels: dict[str, list[int]] = {}
    for index, run in enumerate(table.runs):
        labels.setdefault(run.label, []).append(index)
    unread = table.sheet.unread(table.columns.values())
    return [
        f"In {label!r}: {note}" if len(labels) > 1 else note
        for label, rows in labels.items()
        for note in checks.disagreements([table.runs[index] for index in rows], table.sheet.only(rows), unread)
    ]


def records_of(
    sheet: Sheet, columns: Mapping[str, str], needs_flops: bool = True
) -> tuple[list[IsoFlopRecord], list[str]]:
    fields = ("metric", "epochs", *SIZES, "active_params", "budget", "unique_tokens")
    numbers = {field: [math.nan] * len(sheet.rows) for field in fields}
    for field in (field for field in fields if field in columns):
        numbers[field] = (
            sheet.numbers(columns[field]) if field in ("metric", "epochs") else sheet.counts(columns[field])
        )
    # A dense model may leave its active parameters empty.
    sizes = zip(numbers["active_params"], numbers["params"], strict=True)
    numbers["params"] = [active if active > 0 else total for active, total in sizes]
    notes = [
        f"{name} are absent for {runs} of {len(sheet.rows)} runs, and are taken from FLOPs = 6ND "
        "(6 × parameters × tokens)."
        for name, runs in _complete_sizes(numbers).items()
        if needs_flops or name != "FLOPs"
    ]
    notes += _complete_unique_tokens(numbers)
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


def _given(value: float) -> float | None:
    return None if math.isnan(value) else value


def _seed(text: str) -> int | str | None:
    """Pandas writes 1.0 for 1 in a column that has a gap."""
    whole = re.fullmatch(r"(-?[0-9]{1,30})(?:[.,]0*)?", text)
    return int(whole[1]) if whole else text or None


def _complete_sizes(numbers: dict[str, list[float]]) -> Counter[str]:
    """Fill in whichever of a run's three sizes is absent, by FLOPs = 6ND, and count them."""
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
    return filled


def _complete_unique_tokens(numbers: dict[str, list[float]]) -> list[str]:
    unique, filled = numbers["unique_tokens"], 0
    for index, (tokens, epochs) in enumerate(zip(numbers["tokens"], numbers["epochs"], strict=True)):
        if math.isnan(unique[index]) and epochs > 0:
            unique[index] = tokens / epochs
            filled += epochs > 1
    note = f"{filled} of the runs repeat their text. Their unique tokens are taken as tokens / epochs."
    return [note] if filled else []


def _labels(rows: list[Row], column: str | None) -> list[str]:
    labels = [unicodedata.normalize("NFC", row.cells.get(column, "")) if column else "" for row in rows]
    if not any(labels):
        return [_ONLY_LABEL] * len(rows)
    if "" in labels:
        raise ScalingError(f"{rows[labels.index('')].place} has no {column!r}, though other runs do. Fill it in.")
    return labels
