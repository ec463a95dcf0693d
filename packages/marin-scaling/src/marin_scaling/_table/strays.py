"""Rows whose counts or loss disagree with the rest."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from marin_scaling._arrays import Floats, Indices, log_column
from marin_scaling._isoflop.screening import screen
from marin_scaling._records import IsoFlopRecord

# A row is named where it is off by this many robust deviations, and by at least the amounts below, in logs.
_DEVIATIONS = 7
_LEAST_COUNT_ERROR = math.log(1.2)
_LEAST_LOSS_ERROR = 0.025
_FEWEST_FOR_COUNTS = 5
_FEWEST_FOR_LOSSES = 11
_NEIGHBOURS = 16
_MOST_NAMED = 5


def stray_rows(runs: Sequence[IsoFlopRecord], places: Sequence[str]) -> list[str]:
    """Notes on the runs of one label. Those that the fits leave out and list themselves are passed over."""
    usable = set(screen(runs).usable)
    sized = [i for i, run in enumerate(runs) if all(1e-9 < n < 1e40 for n in (run.params, run.tokens, run.flops))]
    found = {sized[index]: text for index, text in _miscounted([runs[index] for index in sized])}
    sound = [index for index in sized if runs[index] in usable and index not in found]
    found |= {sound[index]: text for index, text in _off_the_surface([runs[index] for index in sound])}
    notes = [
        f"{places[index]}{f' ({runs[index].name})' if runs[index].name else ''}: {text} Check the row."
        for index, text in found.items()
    ]
    rest = len(notes) - _MOST_NAMED
    return [*notes[:_MOST_NAMED], f"{rest} more rows disagree with the rest."] if rest > 1 else notes


def _miscounted(runs: Sequence[IsoFlopRecord]) -> Iterator[tuple[int, str]]:
    """FLOPs over 6ND vary with how they are counted, but smoothly with the model's size."""
    if len(runs) < _FEWEST_FOR_COUNTS:
        return
    size = log_column(runs, "params")
    work = math.log(6) + size + log_column(runs, "tokens")
    costs = {"FLOPs are": log_column(runs, "flops")}
    if all(run.budget and 1e-9 < run.budget < 1e40 for run in runs):
        costs["budget is"] = log_column(runs, "budget")
    named = set[int]()
    for subject, cost in costs.items():
        ratio = cost - work
        near = _neighbours(size[:, None], 4)
        usual = np.median(ratio[near], axis=1)
        # The ends of a steep curve stand apart from their neighbours too, but go on as those do.
        error = np.minimum(np.abs(ratio - usual), np.abs(_departures(np.vander(size, 2), ratio, near)[0]))
        for index in np.flatnonzero(error > max(_LEAST_COUNT_ERROR, _DEVIATIONS * np.median(error))).tolist():
            if index not in named:
                named.add(index)
                text = f"its {subject} {math.exp(ratio[index]):.3g} times 6 × parameters × tokens, against "
                yield index, f"{text}{math.exp(usual[index]):.3g} in runs of like size, so one of its counts is wrong."


def _off_the_surface(runs: Sequence[IsoFlopRecord]) -> Iterator[tuple[int, str]]:
    """Each loss against a quadratic in log size and log tokens through the nearest other runs."""
    if len(runs) < _FEWEST_FOR_LOSSES:
        return
    points = np.column_stack([log_column(runs, "params"), log_column(runs, "tokens")])
    if any(run.unique_tokens and run.tokens > 2 * run.unique_tokens for run in runs):
        return  # Repeated text leaves no smooth surface in these two.
    n, d = (points - points.mean(0)).T
    design, loss = np.column_stack([n * n, n * d, d * d, n, d, np.ones_like(n)]), log_column(runs, "metric")
    error, reach, local_scatter = _departures(design, loss, _neighbours(points, _NEIGHBOURS), forgiving=True)
    scatter = np.maximum(local_scatter, 1.48 * np.median(np.abs(error) / reach))
    allowed = reach * np.maximum(_DEVIATIONS * scatter, _LEAST_LOSS_ERROR / math.sqrt(1.5))
    for index in np.flatnonzero(np.abs(error) > allowed).tolist():
        seen = runs[index].metric
        text = f"its loss of {seen:.4g} is {'above' if error[index] > 0 else 'below'} the "
        yield index, f"{text}{seen * math.exp(-error[index]):.4g} that runs of like parameters and tokens suggest."


def _neighbours(points: Floats, count: int) -> Indices:
    """The indices of each point's nearest others."""
    from scipy.spatial import KDTree

    # Equal points would make the tree's leaves, and so its search, as large as the table.
    apart = points + 1e-9 * np.arange(len(points))[:, None] / len(points)
    return np.asarray(KDTree(apart).query(apart, min(count + 1, len(points)))[1])[:, 1:]


def _departures(
    design: Floats, values: Floats, near: Indices, forgiving: bool = False
) -> tuple[Floats, Floats, Floats]:
    """Each value less a regression on its neighbours; that error's deviation in units of the noise; and the noise.

    A `forgiving` regression drops its worst neighbour, so that one stray does not hide or accuse another.
    """
    rows, known = design[near], values[near]
    # A faint ridge gives a point that its neighbours do not span a wide reach, where a pseudo-inverse would give none.
    ridge = 1e-9 * np.eye(design.shape[1])
    for last in [False, True] if forgiving else [True]:
        inverse = np.linalg.inv(rows.mT @ rows + ridge)
        fitted = inverse @ (rows.mT @ known[..., None])
        residuals = known - (rows @ fitted)[..., 0]
        if not last:
            leverage = ((rows @ inverse) * rows).sum(-1)
            worst = (residuals**2 / np.maximum(1 - leverage, 0.01)).argmax(1)
            kept = np.arange(near.shape[1]) != worst[:, None]
            rows, known = rows * kept[..., None], known * kept
    reach = np.sqrt(1 + np.abs(design[:, None] @ inverse @ design[..., None])[:, 0, 0])
    freedom = max(1, near.shape[1] - forgiving - design.shape[1])
    return values - (design * fitted[..., 0]).sum(1), reach, np.sqrt((residuals**2).sum(1) / freedom)
