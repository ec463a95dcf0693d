"""Mixtures at sizes, as the arrays that a law is fitted to and asked about."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from marin_scaling._arrays import Floats, Indices, codes
from marin_scaling._records import positive

# In logs: runs this near in parameters and in tokens are of one size.
_SAME_SIZE = 0.03
_RUNS_FOR_A_LEVEL = 4


@dataclass(frozen=True)
class MixturePoints:
    """A row for each mixture at a size. `terms` are functions of the size that a loss is linear in."""

    shares: Floats
    log_sizes: Floats
    terms: Floats

    def __getitem__(self, rows: Indices | NDArray[np.bool_]) -> "MixturePoints":
        return MixturePoints(self.shares[rows], self.log_sizes[rows], self.terms[rows])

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

    def at_size_of(self, row: int, mixtures: Floats) -> "MixturePoints":
        rows = np.full(len(mixtures), row)
        return MixturePoints(mixtures, self.log_sizes[rows], self.terms[rows])

    def less_size(self, values: Floats) -> Floats:
        """What the size alone leaves unexplained."""
        return np.asarray(values - self.terms @ np.linalg.lstsq(self.terms, values)[0])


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


def size_terms(log_sizes: Floats) -> Floats:
    """Each size has a level of its own if several runs share it. Otherwise the level is a quadratic in the logs."""
    levels = size_levels(log_sizes)
    if not levels.any() or len(levels) >= _RUNS_FOR_A_LEVEL * (levels.max() + 1):
        return np.asarray(levels[:, None] == np.arange(levels.max() + 1), dtype=np.float64)
    n, d = (log_sizes - log_sizes.mean(axis=0)).T
    terms = [np.ones(len(n)), n, d] + ([n * n, n * d, d * d] if len(n) >= 12 else [])
    basis, strengths, _ = np.linalg.svd(np.column_stack(terms), full_matrices=False)
    return np.asarray(basis[:, strengths > 1e-6 * strengths[0]] * math.sqrt(len(n)))
