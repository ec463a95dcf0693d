"""Warnings about a table that was read: its units, a row that disagrees, and an unread column that decides the loss."""

import math
import re
import shlex
import statistics
import unicodedata
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from marin_scaling._arrays import Floats, Indices, codes, log_column
from marin_scaling._records import IsoFlopRecord, epochs
from marin_scaling._screening import TOO_LOW, bad_size, screen
from marin_scaling._table.columns import candidates, is_loss, key
from marin_scaling._table.sheet import Sheet
from marin_scaling._table.tasks import bits_column

# Ways of counting FLOPs differ from 6ND by less than this factor, and units by more.
_PLAUSIBLE_COST = 30
_PLAUSIBLE_COUNT = 5000
# A row is named where it is off by this many stds of the others, and by at least the amounts below, in logs.
_STDS = 7
_LEAST_COUNT_ERROR = math.log(1.2)
_LEAST_LOSS_ERROR = 0.025
# A column is named where it moves the log loss by this, and explains the loss better than chance does this often.
_LEAST_GAP = 0.005
_RAREST_CHANCE = 1e-5
_MOST_VALUES = 40
_MOST_RUNS = 2000
_MOST_SHOWN = 5


def implausible_flops(runs: Sequence[IsoFlopRecord]) -> str | None:
    cost = statistics.median([run.flops / (6 * run.params) / run.tokens for run in _sized(runs)] or [1])
    if 1 / _PLAUSIBLE_COST < cost < _PLAUSIBLE_COST:
        return None
    return (
        f"FLOPs are {cost:.2g} times 6 × parameters × tokens, so they are not each run's training compute. Check the "
        "three columns' units. Scale one, as with --column 'flops=flops*1e18', or leave it unread with --column flops=."
    )


def odd_units(runs: Sequence[IsoFlopRecord]) -> list[str]:
    return [
        f"The median run has only {median:.3g} {name}. If that means millions or billions, write 125M or 1.25e8."
        for name, field in (("tokens", "tokens"), ("parameters", "params"))
        if (median := statistics.median([getattr(run, field) for run in _sized(runs)] or [math.inf])) < _PLAUSIBLE_COUNT
    ]


def _sized(runs: Sequence[IsoFlopRecord]) -> list[IsoFlopRecord]:
    return [run for run in runs if run.tokens > 0 and run.params > 0 and run.flops > 0]


def alike_labels(labels: Iterable[str]) -> list[str]:
    spellings: dict[str, list[str]] = {}
    for label in sorted(set(labels)):
        spellings.setdefault(unicodedata.normalize("NFKC", label).casefold().rstrip("."), []).append(label)
    return [
        f"The labels {' and '.join(map(repr, group))} differ only in case or form, and are fitted apart."
        for group in spellings.values()
        if len(group) > 1
    ]


def other_losses(sheet: Sheet, metric: str) -> list[str]:
    """Other columns that could have been the loss. A task's bits per byte is none."""
    of_tasks = {bits_column(sheet.header, name) for name in sheet.header if "acc" in name.casefold()}
    # A ladder's table has each source's score beside their mean.
    parts = {name for name in sheet.header if name.endswith(f"/{metric}") and "role" in sheet.header}
    rivals = [
        name
        for name in sheet.header
        if (is_loss(name) or re.search("ppl$|perplex", key(name)))
        and name not in of_tasks | parts
        and any(sheet.texts(name))
        and sheet.texts(name) != sheet.texts(metric)
    ]
    if rivals:
        shown = ", ".join(map(repr, rivals[:_MOST_SHOWN]))
        return [
            f"The loss is taken from column {metric!r}, not from {shown}. Choose with --metric, or in Python metric=."
        ]
    return [] if key(metric) in ("loss", "metric", "bitsperbyte") else [f"The loss is taken from column {metric!r}."]


def disagreements(runs: Sequence[IsoFlopRecord], sheet: Sheet, unread: Sequence[str]) -> list[str]:
    """For the runs of one label: the column that splits them into several experiments, or else the rows to check."""
    sound = [index for index, run in enumerate(runs) if not bad_size(run) and 1e-9 < run.metric < 1e40]
    sound = sorted(sound, key=lambda index: (runs[index].params, runs[index].tokens))
    if len(sound) < 5:
        return []
    runs, sheet = [runs[index] for index in sound], sheet.only(sound)
    if pooled := _pooled(runs[:_MOST_RUNS], sheet.only(range(len(runs))[:_MOST_RUNS]), unread):
        return pooled
    return [
        f"{sheet.rows[index].place}{f' ({runs[index].name})' if runs[index].name else ''}: {text} Check the row."
        for index, text in _stray_rows(runs).items()
    ]


def _pooled(runs: Sequence[IsoFlopRecord], sheet: Sheet, unread: Sequence[str]) -> list[str]:
    loss, flops = log_column(runs, "metric"), log_column(runs, "flops")
    sizes = codes(f"{run.params:.2e} {run.tokens:.1e} {run.unique_tokens}" for run in runs)
    if column := deciding_column(sheet, unread, loss, sizes):
        if any(candidates([column], field) for field in ("lr", "batch_tokens", "micro_batch")):
            return [
                f"Runs of one size and length differ in {column!r}, so this is a tuning grid. A law needs tuned runs: "
                "keep only the best row of each size and length. For the best settings, use `marin-scaling tune`."
            ]
        return [split_advice(sheet, column)]
    # A column that moves with the size, such as the batch, would only make up for the surface's misfit.
    kinds = [name for name in unread if _is_a_kind(sheet.texts(name), flops)]
    if column := deciding_column(sheet, kinds, loss, 0 * sizes, _surface(runs)):
        return [split_advice(sheet, column)]
    repeats = len(runs) - int(sizes.max()) - 1
    gap = math.sqrt(2 * np.sum(_less_means(loss[:, None], sizes) ** 2) / max(repeats, 1))
    if repeats < len(runs) / 4 or gap < 2 * _LEAST_LOSS_ERROR:
        return []
    return [
        f"Rows with the same size and tokens have losses about {math.expm1(gap):.0%} apart, which is more than seeds "
        "differ by. If several experiments are pooled, give each its own label."
    ]


def _is_a_kind(texts: Sequence[str], flops: Floats) -> bool:
    """Whether a column has a few names, or two numbers, that each span the same range of compute."""
    values = codes(texts)
    if values.max() >= (2 if all(text[:1] in "0123456789.-+" for text in texts) else _MOST_VALUES):
        return False
    spans = [flops[values == value] for value in range(values.max() + 1)]
    return bool(max(span.min() for span in spans) < min(span.max() for span in spans) - 0.2)


def split_advice(sheet: Sheet, column: str, field: str = "label") -> str:
    return (
        f"Column {column!r} is not read, and seems to tell several experiments apart. Keep one value, as with --where "
        f"{shlex.quote(f'{column}={sheet.texts(column)[0][:100]}')}; or say what it is, as with --column "
        f"{shlex.quote(f'{field}={column}')}. In Python, where= or columns=."
    )


def deciding_column(
    sheet: Sheet, unread: Sequence[str], loss: Floats, groups: Indices, design: Floats | None = None
) -> str | None:
    """The column that best explains what the `groups` and the `design` leave of the loss, by an F test."""
    from scipy.special import fdtrc

    design = np.zeros((len(loss), 1)) if design is None else _less_means(design, groups)
    chances = {}
    for column in (column for column in dict.fromkeys(unread) if column and not is_loss(column)):
        values = codes(sheet.texts(column))
        if not 1 < values.max() + 1 <= min(_MOST_VALUES, len(loss) / 3):
            continue
        rest = _less_fit(_less_means(np.column_stack([loss, np.eye(values.max() + 1)[values]]), groups), design)
        used = int(np.linalg.matrix_rank(rest[:, 1:], tol=1e-6))
        freedom = len(loss) - groups.max() - 1 - np.linalg.matrix_rank(design) - used
        before, after = np.sum(rest[:, 0] ** 2), np.sum(_less_fit(rest[:, 0], rest[:, 1:]) ** 2)
        if used and freedom > 0 and after < 0.7 * before and before - after > len(loss) * (_LEAST_GAP / 2) ** 2:
            chances[column] = fdtrc(used, freedom, (before - after) / used / (after / freedom + 1e-12))
    return min((name for name in chances if chances[name] < _RAREST_CHANCE), key=chances.__getitem__, default=None)


def varied_setting(sheet: Sheet, unread: Sequence[str], points: Indices) -> str | None:
    """A column that tells apart many runs which agree in all that is read. Those would be averaged as repeats."""
    for column in (column for column in unread if column and not is_loss(column)):
        values = codes(sheet.texts(column))
        repeats = len(set(zip(values.tolist(), points.tolist(), strict=True))) - points.max() - 1
        if values.max() < min(_MOST_VALUES, len(points) / 3) and repeats >= len(points) / 10:
            return column
    return None


def _stray_rows(runs: Sequence[IsoFlopRecord]) -> dict[int, str]:
    found: dict[int, str] = {}
    size = log_column(runs, "params")
    # FLOPs over 6ND vary with how they are counted, but smoothly with the model's size.
    by_size = np.vander(size - size.mean(), 3 if len(runs) > 12 else 2)
    for field in ("flops", "budget") if all(run.budget for run in runs) else ("flops",):
        for index, error in outliers(
            by_size, log_column(runs, field) - size - log_column(runs, "tokens"), _LEAST_COUNT_ERROR
        ):
            found.setdefault(
                index, f"its {field} value is {math.exp(error):.3g} times what its parameters and tokens suggest."
            )
    # The fits list the diverged runs, and repeated text leaves no smooth surface.
    screened = screen(runs)
    usable = {*screened.usable, *(left.record for left in screened.left_out if left.reason == TOO_LOW)}
    rest = [index for index, run in enumerate(runs) if run in usable and index not in found and epochs(run) < 2]
    if kept := [runs[index] for index in rest]:
        for index, error in outliers(_surface(kept), log_column(kept, "metric"), _LEAST_LOSS_ERROR):
            loss = kept[index].metric
            found[rest[index]] = f"its loss is {loss:.4g}, where the other runs suggest {loss * math.exp(-error):.4g}."
    return found


def outliers(design: Floats, values: Floats, least_error: float) -> Iterator[tuple[int, float]]:
    """The rows far from a regression on the others, with their errors. Each is dropped before the next is judged."""
    rows = np.arange(len(values))
    for _ in range(_MOST_SHOWN):
        if (freedom := len(rows) - design.shape[1] - 1) < 2:
            return
        inverse = np.linalg.pinv(design[rows])
        residuals = values[rows] - design[rows] @ (inverse @ values[rows])
        unexplained = np.maximum(1 - np.sum(design[rows] * inverse.T, axis=1), 1e-3)
        squares = residuals**2 / unexplained
        worst = int(squares.argmax())
        variance = (np.sum(residuals**2) - squares[worst]) / freedom
        if squares[worst] < max(_STDS**2 * variance, least_error**2 / 1.5):
            return
        yield int(rows[worst]), float(residuals[worst] / unexplained[worst])
        rows = np.delete(rows, worst)


def _surface(runs: Sequence[IsoFlopRecord]) -> Floats:
    n, d = (values - values.mean() for values in (log_column(runs, "params"), log_column(runs, "tokens")))
    degree = 3 if len(runs) >= 20 else 2
    return np.column_stack([n**i * d**j for i in range(degree + 1) for j in range(degree + 1 - i)])


def _less_means(values: Floats, groups: Indices) -> Floats:
    sums = np.zeros((groups.max() + 1, values.shape[1]))
    np.add.at(sums, groups, values)
    return np.asarray(values - (sums / np.bincount(groups)[:, None])[groups])


def _less_fit(values: Floats, design: Floats) -> Floats:
    return np.asarray(values - design @ np.linalg.lstsq(design, values, rcond=1e-9)[0])
