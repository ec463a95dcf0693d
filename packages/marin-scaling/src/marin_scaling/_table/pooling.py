"""Several experiments under one label: a column that is not read, and yet decides the loss."""

import math
import shlex
from collections.abc import Collection, Hashable, Mapping, Sequence

import numpy as np

from marin_scaling._arrays import Floats, Indices, codes, log_column
from marin_scaling._records import IsoFlopRecord
from marin_scaling._table.columns import is_loss
from marin_scaling._table.sheet import Sheet

# In log loss: less than the first is not worth a word, and more than the second is more than seeds differ by.
_LEAST_GAP = 0.005
_BEYOND_SEEDS = 0.04
_MOST_VALUES = 40
_MOST_RUNS = 2000
_RAREST_CHANCE = 1e-5


def pooled(runs: Sequence[IsoFlopRecord], sheet: Sheet, columns: Mapping[str, str]) -> list[str]:
    """Notes on the runs of one label, of which `sheet` has the rows."""
    sound = [i for i, run in enumerate(runs) if all(1e-9 < n < 1e40 for n in (run.params, run.tokens, run.metric))]
    sound = sorted(sound, key=lambda index: (runs[index].params, runs[index].tokens))[:_MOST_RUNS]
    runs, sheet = [runs[index] for index in sound], sheet.only(sound)
    if len(runs) < 6:
        return []
    loss = log_column(runs, "metric")
    sizes = codes([f"{run.params:.2e} {run.tokens:.1e} {run.unique_tokens}" for run in runs])
    surface = _surface(runs)

    chances = {}
    for column in dict.fromkeys(sheet.header):
        if not column or column in columns.values() or is_loss(column):
            continue
        values = codes(sheet.texts(column))
        if not 1 < values.max() + 1 <= min(_MOST_VALUES, len(runs) / 3):
            continue
        both = np.column_stack([loss, _indicators(values)])
        if _varies_within(values, sizes):
            chances[column] = _chance(_less_means(both, sizes), sizes.max() + 1)
        # A number that moves with the size, such as the batch, would only make up for the surface's misfit.
        elif not _is_numeric(sheet.texts(column)) and _overlap(values, log_column(runs, "flops")):
            chances[column] = _chance(_less_fit(both, surface), surface.shape[1])
    if chances and chances[column := min(chances, key=chances.__getitem__)] < _RAREST_CHANCE:
        return [_advice(sheet, column)]
    return _unexplained(loss, sizes, sheet)


def pooled_settings(
    runs: Sequence[IsoFlopRecord], settings: Sequence[Hashable], sheet: Sheet, columns: Mapping[str, str]
) -> list[str]:
    """Where a grid's points are run more than once, and an unread column tells the repeats apart."""
    points = codes((r.label, r.params, r.tokens, r.seed, point) for r, point in zip(runs, settings, strict=True))
    for column in dict.fromkeys(sheet.header):
        if column and column not in columns.values() and not is_loss(column):
            values = codes(sheet.texts(column))
            repeats = len(set(zip(values.tolist(), points.tolist(), strict=True))) - points.max() - 1
            if values.max() < min(_MOST_VALUES, len(runs) / 3) and repeats >= len(runs) / 10:
                return [_advice(sheet, column)]
    return []


def deciding_column(loss: Floats, design: Floats, settings: Indices, sheet: Sheet, read: Collection[str]) -> str | None:
    """An unread column that explains what `design` leaves of the loss. One that only names the `settings` is none."""
    chances = {}
    for column in dict.fromkeys(sheet.header):
        if column and column not in read and not is_loss(column):
            values = codes(sheet.texts(column))
            if 1 < values.max() + 1 <= min(_MOST_VALUES, (settings.max() + 1) / 3):
                rest = _less_fit(np.column_stack([loss, _indicators(values)]), design)
                chances[column] = _chance(rest, design.shape[1])
    likeliest = min(chances, key=chances.__getitem__, default=None)
    return likeliest if likeliest and chances[likeliest] < _RAREST_CHANCE else None


def _advice(sheet: Sheet, column: str) -> str:
    held = list(dict.fromkeys(sheet.texts(column)))
    shown = ", ".join(repr(text[:40]) for text in held[:4]) + ", …" * (len(held) > 4)
    return (
        f"Column {column!r} ({shown}) seems to tell apart several experiments that are pooled under one label. Fit "
        f"them apart with --column {shlex.quote(f'label={column}')}, or keep one with --where "
        f"{shlex.quote(f'{column}={held[0][:100]}')}; in Python, columns= or where=."
    )


def _unexplained(loss: Floats, sizes: Indices, sheet: Sheet) -> list[str]:
    repeats = [np.flatnonzero(sizes == size) for size in np.flatnonzero(np.bincount(sizes) > 1)]
    apart = [rows for rows in repeats if np.ptp(loss[rows]) > _BEYOND_SEEDS * math.sqrt(len(rows) / 2)]
    if len(apart) < max(3, len(repeats) / 2):
        return []
    rows = apart[0]
    first, second = (
        sheet.rows[index].place for index in sorted((rows[loss[rows].argmin()], rows[loss[rows].argmax()]))
    )
    return [
        f"{first} and {second.lower()} have the same size and tokens, and losses {math.expm1(np.ptp(loss[rows])):.0%} "
        f"apart, as do {len(apart) - 1} more sets of rows. That is more than seeds differ by. If several experiments "
        "are pooled, give each its own label."
    ]


def _chance(rest: Floats, spent: int) -> float:
    """The F test of a column's values on what is left of the loss. 1 unless they explain much of it."""
    from scipy.special import fdtrc

    loss, indicators = rest[:, :1], rest[:, 1:]
    used = int(np.linalg.matrix_rank(indicators, tol=1e-6))
    before, after = float(np.sum(loss**2)), float(np.sum(_less_fit(loss, indicators) ** 2))
    freedom = len(loss) - spent - used
    if used < 1 or freedom < 1 or after > 0.7 * before or (before - after) / len(loss) < (_LEAST_GAP / 2) ** 2:
        return 1.0
    return float(fdtrc(used, freedom, (before - after) / used / (after / freedom + 1e-12)))


def _surface(runs: Sequence[IsoFlopRecord]) -> Floats:
    n, d = (values - values.mean() for values in (log_column(runs, "params"), log_column(runs, "tokens")))
    degree = 3 if len(runs) > 24 else 2
    return np.column_stack([n**i * d**j for i in range(degree + 1) for j in range(degree + 1 - i)])


def _overlap(values: Indices, flops: Floats) -> bool:
    """Whether the values share their range of compute. A split into small and large runs is no second experiment."""
    ranges = [(flops[values == value].min(), flops[values == value].max()) for value in range(values.max() + 1)]
    return bool(max(first for first, _ in ranges) < min(last for _, last in ranges) - 0.2)


def _varies_within(values: Indices, groups: Indices) -> bool:
    return len(set(zip(values.tolist(), groups.tolist(), strict=True))) >= int(groups.max()) + 4


def _is_numeric(texts: Sequence[str]) -> bool:
    return len(set(texts)) > 2 and all(text[:1] in "0123456789.-+" for text in texts)


def _less_means(values: Floats, groups: Indices) -> Floats:
    sums = np.zeros((groups.max() + 1, values.shape[1]))
    np.add.at(sums, groups, values)
    return np.asarray(values - (sums / np.bincount(groups)[:, None])[groups])


def _less_fit(values: Floats, design: Floats) -> Floats:
    return np.asarray(values - design @ np.linalg.lstsq(design, values, rcond=1e-9)[0])


def _indicators(values: Indices) -> Floats:
    return np.asarray(values[:, None] == np.arange(values.max() + 1), dtype=np.float64)
