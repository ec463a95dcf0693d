"""Proxy runs, and the arrays that a law is fitted to."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from marin_scaling._arrays import Floats, Indices, codes
from marin_scaling._errors import ScalingError
from marin_scaling._mixture.limits import shares
from marin_scaling._records import positive

# In logs: runs this near in parameters and in tokens are of one size.
_SAME_SIZE = 0.03
_RUNS_FOR_A_LEVEL, _RUNS_TO_JUDGE = 4, 8
# In logs: how far a diverged run lies above the worst sound one.
_DIVERGED = 0.3
_MOST_RUNS, _MOST = 5000, 200
FEWEST_MIXTURES = 3


@dataclass(frozen=True)
class MixtureRun:
    """`weights` are in any unit, and a source that they omit has none. A loss that is NaN or omitted is not known.

    `params` and `tokens` matter only where the runs differ in them.
    """

    weights: dict[str, float]
    losses: dict[str, float]
    params: float | None = None
    tokens: float | None = None

    def __post_init__(self) -> None:
        shares(self.weights, list(self.weights), "A run")
        for name, loss in self.losses.items():
            if loss <= 0:
                raise ScalingError(f"A run's {name!r} is {loss:g}. A loss is above zero, and better when lower.")
        for name, size in (("params", self.params), ("tokens", self.tokens)):
            if size is not None:
                positive(f"A run's {name}", size)


@dataclass(frozen=True)
class Points:
    """A row for each mixture at a size. `terms` are functions of the size that a loss is linear in."""

    shares: Floats
    log_sizes: Floats
    terms: Floats

    def __getitem__(self, rows: Indices | NDArray[np.bool_]) -> "Points":
        return Points(self.shares[rows], self.log_sizes[rows], self.terms[rows])

    @property
    def mixture_numbers(self) -> Indices:
        """Rows of one mixture share a number."""
        return codes(row.tobytes() for row in self.shares.round(4))

    def nearest(self, params: float | None = None, tokens: float | None = None) -> int:
        """The row of the largest of the runs that are nearest to a size."""
        apart = np.zeros(len(self.shares))
        for name, size, column in zip(("params", "tokens"), (params, tokens), self.log_sizes.T, strict=True):
            if size is not None:
                apart += (column - math.log(positive(name, size))) ** 2
        return int(np.lexsort((-self.log_sizes.sum(axis=1), apart))[0])

    def at_size_of(self, row: int, mixtures: Floats) -> "Points":
        rows = np.full(len(mixtures), row)
        return Points(mixtures, self.log_sizes[rows], self.terms[rows])

    def less_size(self, values: Floats) -> Floats:
        """What the size alone leaves unexplained."""
        return np.asarray(values - self.terms @ np.linalg.lstsq(self.terms, values)[0])


def tabulate(runs: Sequence[MixtureRun]) -> tuple[tuple[str, ...], Points, dict[str, Floats], list[str]]:
    """The sources, the usable runs in one canonical order, their log losses, and what was left out."""
    sources = tuple(dict.fromkeys(name for run in runs for name in run.weights))
    names = list(dict.fromkeys(name for run in runs for name in run.losses))
    check_counts(len(runs), len(sources), len(names))
    logs = np.log([[run.losses.get(name, math.nan) for name in names] for run in runs])
    logs[np.isinf(logs)] = math.nan
    scored = np.flatnonzero(np.isfinite(logs).any(axis=1))
    if not len(scored):
        raise ScalingError("No run has a loss.")
    notes = [f"{len(runs) - len(scored)} of the runs have no loss, and are left out."] * (len(scored) < len(runs))
    points, logs = points_of([runs[index] for index in scored.tolist()], sources), logs[scored]

    kept = np.flatnonzero(~_diverged(points, logs))
    if len(kept) < len(logs):
        worst = math.exp(np.nanmax(np.delete(logs, kept, axis=0)))
        notes.append(
            f"{len(logs) - len(kept)} of the runs are far worse than the rest, with losses up to {worst:.4g}, and are "
            "left out as diverged."
        )
    by_name = np.argsort(sources)
    order = kept[np.lexsort(np.hstack([logs, points.log_sizes, points.shares[:, by_name].round(9)])[kept].T)]
    points, logs = points[order], logs[order]
    for name, known in zip(names, np.isfinite(logs).T, strict=True):
        if (mixtures := len(set(points.mixture_numbers[known]))) < FEWEST_MIXTURES:
            raise ScalingError(f"The runs are too few: {name!r} is known for {mixtures} mixtures, and a law needs 3.")
    if gaps := [repr(name) for name, column in zip(names, logs.T, strict=True) if np.isnan(column).any()]:
        notes.append(f"Some runs lack {', '.join(gaps)}. Each loss is learnt from the runs that have it.")
    return sources, points, dict(zip(names, logs.T, strict=True)), notes


def check_counts(runs: int, sources: int, losses: int) -> None:
    for kind, found, most in (("runs", runs, _MOST_RUNS), ("sources", sources, _MOST), ("losses", losses, _MOST)):
        if not 0 < found <= most:
            raise ScalingError(f"A mixture law takes 1 to {most:,} {kind}, and there are {found:,}.")


def _diverged(points: Points, logs: Floats) -> NDArray[np.bool_]:
    """A poor mixture spares some loss, or has others near it. A diverged run is alone, and worse at everything."""
    levels = size_levels(points.log_sizes)
    diverged = np.zeros(len(logs), dtype=np.bool_)
    for level in np.flatnonzero(np.bincount(levels) >= _RUNS_TO_JUDGE):
        rows = np.flatnonzero(levels == level)
        own = logs[rows][:, np.isfinite(logs[rows]).any(axis=0)]
        excess = np.nanmin(own - np.nanmedian(own, axis=0), axis=1)
        ordered = np.sort(excess)
        lower, upper = len(rows) // 4, len(rows) * 3 // 4
        jumps = np.flatnonzero(np.diff(ordered) > max(_DIVERGED, 2 * (ordered[upper] - ordered[lower])))
        if len(jumps := jumps[jumps >= upper]):
            diverged[rows] = excess > ordered[jumps[0]]
    return diverged


def points_of(runs: Sequence[MixtureRun], sources: Sequence[str]) -> Points:
    sizes = np.array([[run.params or math.nan, run.tokens or math.nan] for run in runs])
    for name, column in zip(("params", "tokens"), sizes.T, strict=True):
        if np.isnan(column).any() and not np.isnan(column).all():
            raise ScalingError(f"{np.isnan(column).sum()} of the runs lack their {name}, which others have.")
    log_sizes = np.log(np.nan_to_num(sizes, nan=1.0))
    mixtures = np.array([shares(run.weights, sources, "A run") for run in runs])
    return Points(mixtures, log_sizes, _size_terms(log_sizes))


def size_levels(log_sizes: Floats) -> Indices:
    """A number for each size. Nearly equal sizes share one."""
    steps = []
    for column in log_sizes.T:
        starts = [column.min()]
        for value in np.unique(column):
            if value > starts[-1] + _SAME_SIZE:
                starts.append(value)
        steps.append(np.searchsorted(starts, column, side="right"))
    return np.unique(np.column_stack(steps), axis=0, return_inverse=True)[1].ravel()


def _size_terms(log_sizes: Floats) -> Floats:
    """Each size has a level of its own if several runs share it. Otherwise the level is a quadratic in the logs."""
    levels = size_levels(log_sizes)
    if not levels.any() or len(levels) >= _RUNS_FOR_A_LEVEL * (levels.max() + 1):
        return np.asarray(levels[:, None] == np.arange(levels.max() + 1), dtype=np.float64)
    n, d = (log_sizes - log_sizes.mean(axis=0)).T
    terms = [np.ones(len(n)), n, d] + [n * n, n * d, d * d] * (len(n) >= 12)
    basis, strengths, _ = np.linalg.svd(np.column_stack(terms), full_matrices=False)
    return np.asarray(basis[:, strengths > 1e-6 * strengths[0]] * math.sqrt(len(n)))
