"""What the user should hear about a table of mixtures: weights that do not add up, stray rows and unread columns."""

import math
import shlex
from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from marin_scaling._arrays import Floats, Indices
from marin_scaling._errors import ScalingError
from marin_scaling._mixture.points import size_levels
from marin_scaling._mixture.runs import MixtureRun, points_of
from marin_scaling._table.pooling import deciding_column
from marin_scaling._table.sheet import Sheet

# Rounded weights add up to within this share of their whole.
_ROUNDED = 0.05
_RUNS_TO_COMPARE, _MOST_NAMED = 6, 5


def odd_sums(sums: Floats, sheet: Sheet, sources: Sequence[str]) -> list[str]:
    """Raises where a column that was not picked would make every row whole."""
    odd = np.flatnonzero(~_is_whole(sums))
    if not len(odd):
        return []
    for name in (name for name in sheet.header if name and name not in sources):
        try:
            shares = np.nan_to_num(sheet.shares(name))
        except ScalingError:
            continue
        if np.ptp(shares) and _is_whole(sums + shares).all():
            raise ScalingError(
                f"The weights add up only with column {name!r}. Add --weights {shlex.quote(name)}, or in Python add it "
                "to weights=."
            )
    example = f"{sheet.rows[odd[0]].place.lower()}: {sums[odd[0]]:.4g}"
    return [
        f"The weights of {len(odd)} of {len(sums)} rows add up to neither 1 nor 100 ({example}). They are taken as "
        "proportions, which is wrong if a weight is mistyped or a source is missing."
    ]


def _is_whole(sums: Floats) -> NDArray[np.bool_]:
    return np.asarray((np.abs(sums - 1) <= _ROUNDED) | (np.abs(sums / 100 - 1) <= _ROUNDED))


def disagreements(runs: Sequence[MixtureRun], sheet: Sheet, read: Collection[str]) -> list[str]:
    """Rows that are far from all others, or else a column that is not read and yet decides the losses."""
    sources, names = list(runs[0].weights), list(runs[0].losses)
    points, logs = points_of(runs, sources), np.log([list(run.losses.values()) for run in runs])
    levels = size_levels(points.log_sizes)
    strays = [
        f"{sheet.rows[row].place}: its {name!r} of {runs[row].losses[name]:.4g} is far from every other "
        "run's. Check the row."
        for level in np.flatnonzero(np.bincount(levels) >= _RUNS_TO_COMPARE)
        for name, column in zip(names, logs.T, strict=True)
        for row in _isolated(column, np.flatnonzero((levels == level) & np.isfinite(column)))
    ]
    whole = np.flatnonzero(np.isfinite(logs).all(axis=1))
    if strays or len(whole) < _RUNS_TO_COMPARE:
        return strays[:_MOST_NAMED]
    # Among few runs the weights alone would fit anything.
    by_weights = [np.log(points.shares + 0.003), points.shares][: len(whole) // (2 * len(sources) + 2)]
    design, sheet = np.hstack([points.terms, *by_weights])[whole], sheet.only(whole.tolist())
    column = deciding_column(logs[whole].mean(axis=1), design, points.mixture_numbers[whole], sheet, read)
    if column is None:
        return []
    first = sheet.texts(column)[0][:100]
    as_size = f", or if it is a size give --column {shlex.quote(f'params={column}')}" * first[:1].isdigit()
    return [
        f"Column {column!r} moves the losses, and is not read. Keep one value, as with --where "
        f"{shlex.quote(f'{column}={first}')}{as_size}. In Python, where= or columns=."
    ]


def _isolated(logs: Floats, rows: Indices) -> list[int]:
    """The lowest and the highest of `rows`, where each is twofold from the next."""
    order = rows[np.argsort(logs[rows])]
    gaps = np.diff(logs[order])
    return [int(order[end]) for end in (0, -1) if len(gaps) > 1 and gaps[end] > math.log(2)]
