"""A run against the others in a trainer's history."""

import difflib
import math
from collections import defaultdict
from collections.abc import Mapping

from marin_scaling._curves.band import Course
from marin_scaling._curves.fit import RunCurve, forecast_curve
from marin_scaling._errors import ScalingError
from marin_scaling._forecast.models import forecast_models
from marin_scaling._records import IsoFlopRecord
from marin_scaling._table.frames import TableSource
from marin_scaling._table.reader import read_run_table
from marin_scaling._table.results import finished

# A total is typed in round numbers, and a run ends on a whole step.
_OVERRUN = 1.02


def follow_history(
    source: TableSource,
    name: str,
    tokens: float,
    metric: str | None,
    columns: Mapping[str, str],
    where: Mapping[str, str],
) -> tuple[Course, list[str]]:
    """The course of the run of that name, which will take `tokens`, and what was assumed."""
    table = read_run_table(source, metric, columns, where, is_history=True)
    histories: dict[str | None, dict[float, IsoFlopRecord]] = defaultdict(dict)
    for row, loss in zip(table.runs, table.sheet.texts(table.columns["metric"]), strict=True):
        if loss and row.tokens > 0:  # A run that resumed may have logged a step twice, and the later row counts.
            histories[row.name][row.tokens] = row
    if None in histories:
        raise ScalingError("Each row must name its run. Fill that column in, or choose it with --column name=COLUMN.")
    for run, rows in histories.items():
        first = next(iter(rows.values()))
        if not all(_is_same_run(row, first) for row in rows.values()):
            raise ScalingError(f"The rows of {run!r} differ in params, label or seed. Give each run its own name.")
    named = [row for row in table.runs if row.name == name]
    if not named:
        near = difflib.get_close_matches(name, list(map(str, histories)), n=5, cutoff=0)
        raise ScalingError(f"The history has no run {name!r}. The nearest names are {', '.join(map(repr, near))}.")
    own = histories.pop(name, {})
    if max(own, default=0) > _OVERRUN * tokens:
        raise ScalingError(f"{name!r} has read {max(own):.4g} tokens, which is more than --tokens. Give its total.")

    peers = [rows for rows in histories.values() if rows[max(rows)].label == named[0].label]
    ended = {id(table.runs[index]) for index in finished(table.runs, table.sheet, table.columns.get("state"))[0]}
    cut_short = [rows[max(rows)].name for rows in peers if id(rows[max(rows)]) not in ended]
    peers = [rows for rows in peers if rows[max(rows)].name not in cut_short]
    results = [rows[max(rows)] for rows in peers]
    (end,) = forecast_models(results, [(named[0].params, tokens)])
    curves = [
        RunCurve(last.params, last.tokens, last.metric, [(at / last.tokens, row.metric) for at, row in rows.items()])
        for last, rows in zip(results, peers, strict=True)
    ]
    course = forecast_curve(curves, end).follow((min(1, at / tokens), row.metric) for at, row in own.items())
    notes = [f"Set aside as unfinished, by their state: {', '.join(map(repr, cut_short))}."] if cut_short else []
    return course, [*table.notes, *notes, *end.warnings]


def _is_same_run(one: IsoFlopRecord, other: IsoFlopRecord) -> bool:
    return (one.label, one.seed) == (other.label, other.seed) and math.isclose(one.params, other.params, rel_tol=0.01)
