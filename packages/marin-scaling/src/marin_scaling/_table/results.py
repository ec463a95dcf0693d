"""Which rows are results: not another study's, not cut short, and not a checkpoint on the way."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import replace

from marin_scaling._errors import ScalingError
from marin_scaling._records import IsoFlopRecord
from marin_scaling._table.columns import candidates, is_loss, match
from marin_scaling._table.sheet import Sheet

TUNING = frozenset({"tuning"})
MIXING = frozenset({"proxy", "check"})
# As W&B, MLflow, Optuna, Ray Tune, Ax and Slurm say it.
_FAILED = re.compile("fail|crash|error|diverg")
_UNFINISHED = re.compile(
    "running|waiting|pending|queued|scheduled|paused|prune|kill|preempt|cancel|abort|abandon|stop|interrupt|"
    "time.?out|memory|oom|incomplete|unfinished|progress"
)
_TRUE, _FALSE = {"1", "1.0", "true", "yes"}, {"0", "0.0", "false", "no", ""}
# A tracker logs the validation loss only now and then. A run's last one counts if it is this near to the end.
_NEAR_THE_END = 0.9
# This many rows of one name are checkpoints, however they are spaced.
_MANY_ROWS = 12
_AS_RUNS = 'To take every row as a run, give --column name=, or in Python columns={"name": ""}.'

Kept = tuple[list[int], list[str]]
"""The indices of the rows to keep, and what to tell the user of the others."""


def of_study(sheet: Sheet, own: Collection[str]) -> Kept:
    """By a ladder's `role` column: the rows of a study's `own` roles, or without any, those that a law is fitted to."""
    column = match(sheet.header, "role")
    roles = [text.casefold() for text in sheet.texts(column or "")]
    # Targets test a sweep's law, so they stay out of it.
    aside = set(roles) - set(own) if own else TUNING | MIXING | ({"target"} if "sweep" in roles else set())
    kept = [index for index, role in enumerate(roles) if role not in aside]
    if column is None or column in sheet.filtered or len(kept) in (0, len(roles)):
        return list(range(len(roles))), []
    counts = _counts([role for role in roles if role in aside])
    return kept, [f"Set aside by column {column!r}: {counts}. To choose rows, give --where {column}=ROLE."]


def without_diverged_losses(sheet: Sheet, column: str | None, metric: str) -> Sheet:
    """A run whose state says that it diverged counts as such, whatever loss it last logged."""
    if column is None:
        return sheet
    no_losses = {name: "nan" for name in sheet.header if name in sheet.factors(metric) or is_loss(name)}
    states = zip(sheet.rows, sheet.texts(column), strict=True)
    rows = [
        row._replace(cells=row.cells | no_losses) if state.casefold().startswith("diverg") else row
        for row, state in states
    ]
    return replace(sheet, rows=rows)


def finished(runs: Sequence[IsoFlopRecord], sheet: Sheet, column: str | None) -> Kept:
    """A run that was cut short has an early loss. One that failed with no loss stays, since it counts as diverged."""
    if column is None or column in sheet.filtered:
        return list(range(len(runs))), []
    states, aside = sheet.texts(column), {}
    for index, (run, state) in enumerate(zip(runs, states, strict=True)):
        has_diverged = math.isnan(run.metric) and run.params > 0 and run.tokens > 0
        if _UNFINISHED.search(state.casefold()) or (_FAILED.search(state.casefold()) and not has_diverged):
            aside[index] = state
    note = (
        f"Set aside as unfinished, by column {column!r}: {_counts(list(aside.values()))}. If their losses are final, "
        'give --column state=, or in Python columns={"state": ""}.'
    )
    if aside and len(aside) == len(runs):
        raise ScalingError(f"No run is left. {note}")
    return [index for index in range(len(runs)) if index not in aside], [note] if aside else []


def last_rows(runs: Sequence[IsoFlopRecord], sheet: Sheet, columns: Mapping[str, str]) -> Kept:
    """Rows with one name, size, seed, rate and batch are one run's history, of which the last row is the result."""
    everything = list(range(len(runs)))
    flags = [text.casefold() for text in sheet.texts(columns.get("final", ""))]
    if "final" in columns and set(flags) <= _TRUE | _FALSE and set(flags) & _TRUE and set(flags) & _FALSE:
        kept = [index for index in everything if flags[index] in _TRUE]
        note = f"This is a training history. Only the {len(kept)} rows that {columns['final']!r} marks are used."
        return kept, [f"{note} {_AS_RUNS}"]

    has_steps = "step" in columns and sheet.is_numeric(columns["step"])
    order = columns["step"] if has_steps else columns.get("tokens", "tokens")
    progress = sheet.numbers(order) if has_steps else [run.tokens for run in runs]
    # Parameters that were derived from FLOPs differ in their last digits.
    models = [(run.name, run.label, run.seed, run.budget, run.unique_tokens, f"{run.params:.2e}") for run in runs]
    settings = _settings(sheet, columns, models, progress, [run.tokens for run in runs])
    groups: dict[Hashable, list[int]] = {}
    for index in (index for index in everything if not math.isnan(progress[index])):
        groups.setdefault((models[index], *(cells[index] for cells in settings)), []).append(index)
    repeated = [rows for rows in groups.values() if len({progress[index] for index in rows}) > 1]
    even = [rows for rows in repeated if _are_even([progress[index] for index in rows])]
    named = [rows for rows in repeated if runs[rows[0]].name]

    if not named:
        if 2 * sum(map(len, even)) <= len(runs):
            return everything, []
        return everything, [
            f"This looks like a training history: {sheet.rows[even[0][0]].place.lower()} and {len(even[0]) - 1} more "
            f"rows are of one model, at rising {order!r}. Each is taken as a finished run. Keep only each run's "
            "last row, or say which column names the runs with --column name=NAME."
        ]
    example = f"{runs[named[0][0]].name!r} has {len(named[0])} rows"
    # A name that several settings share may be shared by several lengths too, so its steps prove nothing.
    if (settings or not has_steps) and 2 * len(even) <= len(named) and max(map(len, named)) < _MANY_ROWS:
        return everything, [
            f"Names repeat in column {columns['name']!r}: {example}, of one size and several lengths. Each is taken as "
            "a finished run. If they are checkpoints of a training history, keep only the last row of each."
        ]
    losses = sheet.texts(columns.get("metric", ""))
    dropped = {index for rows in named for index in set(rows) - _last(rows, progress, losses)}
    return [index for index in everything if index not in dropped], [
        f"This is a training history: {example}. Only each run's last row by {order!r} is used, which leaves "
        f"{len(runs) - len(dropped)} of {len(runs)}. {_AS_RUNS}"
    ]


def _settings(
    sheet: Sheet, columns: Mapping[str, str], models: Sequence[Hashable], progress: list[float], tokens: list[float]
) -> list[list[str]]:
    """The columns that tell apart runs of one name. One with a single value at each point of a run is a schedule."""
    found = []
    for field in ("lr", "batch_tokens", "micro_batch", "accumulation", "devices"):
        # Runs that differ in the batch reach the same tokens at different steps.
        points = list(zip(models, progress if field == "lr" else tokens, strict=True))
        names = [columns[field]] if field in columns else itertools.chain(*candidates(sheet.header, field)[:1])
        for cells in map(sheet.texts, names):
            filled = {(point, cell) for point, cell in zip(points, cells, strict=True) if cell}
            if len(filled) > len({point for point, _ in filled}):
                found.append(cells)
    return found


def _are_even(progress: list[float]) -> bool:
    """Most checkpoints come at one interval. A sweep's lengths grow by factors."""
    gaps = [after - before for before, after in itertools.pairwise(sorted(set(progress)))]
    repeats = sum(math.isclose(gap, before, rel_tol=0.05) for before, gap in itertools.pairwise(gaps))
    return repeats >= max(1, (len(gaps) - 1) / 2)


def _last(rows: list[int], progress: list[float], losses: list[str]) -> set[int]:
    end = max(progress[index] for index in rows)
    scored = [index for index in rows if losses[index] and progress[index] >= _NEAR_THE_END * end] or rows
    last = max(progress[index] for index in scored)
    return {index for index in scored if progress[index] == last}


def _counts(texts: Sequence[str]) -> str:
    return ", ".join(f"{count} {text[:40]!r}" for text, count in Counter(texts).most_common(8))
