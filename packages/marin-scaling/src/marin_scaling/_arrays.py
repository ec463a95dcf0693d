"""Runs as NumPy columns."""

from collections.abc import Hashable, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from marin_scaling._records import IsoFlopRecord

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]
# The half-width of a 95% interval, in standard deviations.
Z_95 = 1.96


def column(runs: Sequence[IsoFlopRecord], field: str) -> Floats:
    return np.array([getattr(run, field) for run in runs], dtype=np.float64)


def log_column(runs: Sequence[IsoFlopRecord], field: str) -> Floats:
    return np.log(column(runs, field))


def evenly_spread(count: int, most: int) -> NDArray[np.intp]:
    """At most `most` of the indices below `count`, the first and the last among them."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(np.intp)


def codes(values: Iterable[Hashable]) -> Indices:
    """A number for each distinct value, from 0 in the order that they appear."""
    seen: dict[Hashable, int] = {}
    return np.array([seen.setdefault(value, len(seen)) for value in values], dtype=np.intp)
