"""A training history has a row for each checkpoint, and only a run's last is its result."""

import itertools
import math
from collections.abc import Mapping, Sequence

from marin_scaling._errors import ScalingError
from marin_scaling._records import IsoFlopRecord
from marin_scaling._table.columns import key
from marin_scaling._table.sheet import Sheet

_STEPS = {"step", "globalstep", "trainstep", "trainglobalstep", "trainerglobalstep", "iter", "iteration", "checkpoint"}
_FINAL_FLAGS = {"final", "isfinal", "islast"}
_TRUE, _FALSE = {"1", "1.0", "true", "yes"}, {"0", "0.0", "false", "no", ""}
# A tracker logs the validation loss only now and then. A run's last one counts if it is this near to the end.
_NEAR_THE_END = 0.9
# With no step to go by, this many lengths of one name are checkpoints. Fewer may be one size at several budgets.
_MANY_ROWS = 12
_AS_RUNS = 'To take every row as a run, give --column name=, or in Python columns={"name": ""}.'


def final_rows(runs: Sequence[IsoFlopRecord], sheet: Sheet, columns: Mapping[str, str]) -> tuple[list[int], list[str]]:
    """The indices of the rows that are results, and what to tell the user of the others."""
    everything = list(range(len(runs)))
    if flagged := _flagged(sheet):
        column, kept = flagged
        return kept, [
            f"This is a training history. Only the {len(kept)} rows that {column!r} marks are used. {_AS_RUNS}"
        ]

    step_column, steps = _steps(sheet)
    order = step_column or columns.get("tokens", "tokens")
    progress = steps or [run.tokens for run in runs]
    groups: dict[tuple[object, ...], list[int]] = {}
    for index, run in enumerate(runs):
        # Parameters that were derived from FLOPs differ in their last digits.
        identity = (run.name, run.label, run.seed, run.budget, run.unique_tokens, f"{run.params:.2e}")
        if not math.isnan(progress[index]):
            groups.setdefault(identity, []).append(index)
    repeated = [rows for rows in groups.values() if len({progress[index] for index in rows}) > 1]
    named = [rows for rows in repeated if runs[rows[0]].name]

    if not named:
        test = _are_checkpoints if step_column else _are_mostly_even
        unnamed = [rows for rows in repeated if test([progress[index] for index in rows])]
        is_chance = not step_column and 2 * sum(map(len, unnamed)) < len(runs)
        return everything, [] if is_chance else _unnamed_note(unnamed, sheet, order)
    example = f"{runs[named[0][0]].name!r} has {len(named[0])} rows"
    checkpoints = sum(_are_checkpoints([progress[index] for index in rows]) for rows in named)
    if not step_column and 2 * checkpoints <= len(named):
        return everything, [
            f"Names repeat in column {columns['name']!r}: {example}, of one size and several lengths. Each is taken as "
            "a finished run. If they are checkpoints of a training history, keep only the last row of each."
        ]
    dropped = {index for rows in named for index in set(rows) - _last(rows, progress, sheet, columns.get("metric"))}
    return [index for index in everything if index not in dropped], [
        f"This is a training history: {example}. Only each run's last row by {order!r} is used, which leaves "
        f"{len(runs) - len(dropped)} of {len(runs)}. {_AS_RUNS}"
    ]


def _flagged(sheet: Sheet) -> tuple[str, list[int]] | None:
    for column in sheet.header:
        if key(column) in _FINAL_FLAGS:
            cells = [text.casefold() for text in sheet.texts(column)]
            if set(cells) <= _TRUE | _FALSE and set(cells) & _TRUE and set(cells) & _FALSE:
                return column, [index for index, cell in enumerate(cells) if cell in _TRUE]
    return None


def _steps(sheet: Sheet) -> tuple[str | None, list[float]]:
    for column in sheet.header:
        if key(column) in _STEPS:
            try:
                return column, sheet.numbers(column)
            except ScalingError:
                continue  # A checkpoint's column may hold its path.
    return None, []


def _are_checkpoints(progress: list[float]) -> bool:
    """Checkpoints come at even intervals, but for the last. A sweep's lengths grow by factors."""
    points = sorted(set(progress))
    gaps = [after - before for before, after in itertools.pairwise(points)]
    even = gaps[:-1] if len(gaps) > 2 and gaps[-1] < gaps[0] else gaps
    return len(points) >= _MANY_ROWS or (len(even) > 1 and max(even) < 1.05 * min(even))


def _are_mostly_even(progress: list[float]) -> bool:
    """Runs of one size and several lengths, with their checkpoints together, break the interval only here and there."""
    gaps = [after - before for before, after in itertools.pairwise(sorted(set(progress)))]
    repeats = sum(math.isclose(gap, before, rel_tol=0.02) for before, gap in itertools.pairwise(gaps))
    return repeats >= max(2, len(gaps) / 2)


def _last(rows: list[int], progress: list[float], sheet: Sheet, metric: str | None) -> set[int]:
    end = max(progress[index] for index in rows)
    scored = [i for i in rows if sheet.rows[i].cells.get(metric or "") and progress[i] >= _NEAR_THE_END * end] or rows
    last = max(progress[index] for index in scored)
    return {index for index in scored if progress[index] == last}


def _unnamed_note(histories: list[list[int]], sheet: Sheet, order: str) -> list[str]:
    if not histories:
        return []
    return [
        f"This looks like a training history: {sheet.rows[histories[0][0]].place.lower()} and {len(histories[0]) - 1} "
        f"more rows are of one model, at rising {order!r}. Each is taken as a finished run. Keep only each run's "
        "last row, or say which column names the runs with --column name=NAME."
    ]
