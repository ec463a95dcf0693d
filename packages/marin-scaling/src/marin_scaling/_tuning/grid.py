"""The runs of a search over learning rate and batch, in cells of one size and length, and where a cell needs more."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from marin_scaling._arrays import Floats
from marin_scaling._errors import ScalingError
from marin_scaling._records import positive
from marin_scaling._text import count

Setting = Literal["learning_rate", "batch_tokens"]
SETTINGS: tuple[Setting, Setting] = ("learning_rate", "batch_tokens")

# In logs: tables round one rate in several ways, and whole steps round one length.
_SAME_SETTING = 0.02
_SAME_PARAMS = 0.01
_SAME_TOKENS = 0.08
_USUAL_STEP = math.log(2)


@dataclass(frozen=True)
class TuningRun:
    """A NaN `loss` marks a run that diverged. `learning_rate` may be in any one unit, such as a recipe's own rate."""

    params: float
    tokens: float
    learning_rate: float
    batch_tokens: float | None
    loss: float

    def __post_init__(self) -> None:
        for name in ("params", "tokens", *SETTINGS):
            if name != "batch_tokens" or self.batch_tokens is not None:
                object.__setattr__(self, name, positive(f"A run's {name}", getattr(self, name)))
        if self.loss <= 0:
            raise ScalingError(f"A run's loss must be above zero, or NaN if it diverged, not {self.loss!r}.")


@dataclass(frozen=True)
class Edge:
    """At this size the best value of `setting` is the last one tried, or every run diverged. Try `next_value`."""

    params: float
    tokens: float
    setting: Setting
    direction: Literal["higher", "lower"]
    next_value: float

    def __str__(self) -> str:
        name = "learning rate" if self.setting == "learning_rate" else "batch"
        return (
            f"With {count(self.params)} parameters and {count(self.tokens)} tokens, the best {name} is at the grid's "
            f"edge or beyond it. Try a {self.direction} one, such as {self.next_value:.3g}."
        )


@dataclass(frozen=True)
class Cell:
    """`points` are [point, setting] in logs. `excess` is log loss over the best's, infinite where a run diverged."""

    params: float
    tokens: float
    points: Floats
    excess: Floats

    @property
    def best(self) -> Floats:
        return np.asarray(self.points[self.excess.argmin()])

    @property
    def has_result(self) -> bool:
        return bool(np.isfinite(self.excess).any())

    @property
    def varied(self) -> list[int]:
        """The indices of the settings that have more than one value here."""
        return [int(axis) for axis in np.flatnonzero(np.ptp(self.points, axis=0))]

    def step(self, axis: int) -> float:
        gaps = np.diff(np.unique(self.points[:, axis]))
        return float(np.median(gaps)) if len(gaps) else _USUAL_STEP

    def side(self, axis: int) -> int:
        """1 where the best value is the highest tried, -1 where it is the lowest, and otherwise 0."""
        values, best = self.points[:, axis], self.best[axis]
        return int(best == values.max()) - int(best == values.min())

    def edges(self) -> list[Edge]:
        if not self.has_result:
            lower = math.exp(self.points[:, 0].min() - self.step(0))
            return [Edge(self.params, self.tokens, "learning_rate", "lower", _tidy(lower))]
        return [
            Edge(
                self.params,
                self.tokens,
                SETTINGS[axis],
                "higher" if side > 0 else "lower",
                _tidy(math.exp(self.best[axis] + side * self.step(axis))),
            )
            for axis in self.varied
            if (side := self.side(axis))
        ]


def grid_edges(runs: Iterable[TuningRun]) -> tuple[Edge, ...]:
    """Where the grid does not bracket the best value. A setting with one value at some size has no edge there."""
    return tuple(edge for cell in cells_of(list(runs)) for edge in cell.edges())


def cells_of(runs: list[TuningRun]) -> list[Cell]:
    """By rising compute. Repeats of one point are averaged, and one that diverged counts against them all."""
    if len({run.batch_tokens is None for run in runs}) > 1:
        raise ScalingError("Some runs have a batch size and others have none. Give it for all, or for none.")
    rows = sorted((r.params, r.tokens, r.learning_rate, r.batch_tokens or 1.0, _finite(r.loss)) for r in runs)
    table = np.log(rows).reshape(-1, 5)
    cells = [
        _cell(one_length)
        for one_size in _split(table, 0, _SAME_PARAMS)
        for one_length in _split(one_size, 1, _SAME_TOKENS)
    ]
    return sorted(cells, key=lambda cell: cell.params * cell.tokens)


def _finite(loss: float) -> float:
    return math.inf if math.isnan(loss) else loss


def _cell(table: Floats) -> Cell:
    for column in (2, 3):
        table = np.vstack([_levelled(group, column) for group in _split(table, column, _SAME_SETTING)])
    points, which = np.unique(table[:, 2:4], axis=0, return_inverse=True)
    loss = np.bincount(which.ravel(), table[:, 4]) / np.bincount(which.ravel())
    params, tokens = (_tidy(math.exp(size)) for size in np.sort(table[:, :2], axis=0)[len(table) // 2])
    return Cell(params, tokens, points, loss - loss.min() if np.isfinite(loss).any() else loss)


def _levelled(group: Floats, column: int) -> Floats:
    return np.where(np.arange(group.shape[1]) == column, group[len(group) // 2], group)


def _split(table: Floats, column: int, gap: float) -> list[Floats]:
    ordered = table[table[:, column].argsort(kind="stable")]
    return np.split(ordered, np.flatnonzero(np.diff(ordered[:, column]) > gap) + 1) if len(table) else []


def _tidy(value: float) -> float:
    """Without the rounding error of a logarithm and its inverse, so that twice 0.25 is 0.5."""
    return float(f"{value:.13g}")
