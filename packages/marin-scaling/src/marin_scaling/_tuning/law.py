"""Power laws through the cells' optima, with exponents that shrink to a prior."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from marin_scaling._arrays import Z_95, Floats
from marin_scaling._errors import ScalingError
from marin_scaling._records import positive
from marin_scaling._text import count
from marin_scaling._tuning.grid import Cell, Edge, TuningRun, cells_of
from marin_scaling._tuning.optima import FAR_ABOVE, bowls
from marin_scaling._tuning.table import TuningRuns, as_tuning_runs

# In logs: the least error of one cell's optimum, and how far a law strays for each e-fold of compute beyond its cells.
_LEAST_SCATTER = 0.15
_DRIFT = 0.05
_NARROW_RANGE = math.log(1.2)
_FARTHEST = 1e9


@dataclass(frozen=True)
class TuningPrior:
    """The exponents that are expected before any run, each give or take `spread`.

    The defaults are a rate that falls as one over the width, and a batch that grows as the root of the tokens. Where
    the runs' settings are multiples of a recipe that already scales, give zeros and a `spread` of about 0.1.
    """

    rate_params: float = -0.5
    rate_tokens: float = 0.0
    batch_params: float = 0.0
    batch_tokens: float = 0.5
    spread: float = 0.3

    def __post_init__(self) -> None:
        positive("The prior's spread", self.spread)
        if not all(abs(e) <= 2 for e in (self.rate_params, self.rate_tokens, self.batch_params, self.batch_tokens)):
            raise ScalingError(f"A prior's exponents must lie between -2 and 2: {self}.")


@dataclass(frozen=True)
class Tuned:
    """The best settings for one model, with 95% intervals. A setting that no cell varied has no interval."""

    params: float
    tokens: float
    learning_rate: float
    batch_tokens: float | None
    learning_rate_low: float | None
    learning_rate_high: float | None
    batch_tokens_low: float | None
    batch_tokens_high: float | None

    def cells(self, rate_name: str = "Learning rate") -> dict[str, str]:
        """A row of a table."""
        return {
            "Parameters": count(self.params),
            "Tokens": count(self.tokens),
            f"{rate_name} (95%)": _ranged(self.learning_rate, self.learning_rate_low, self.learning_rate_high),
            "Batch tokens (95%)": _ranged(self.batch_tokens, self.batch_tokens_low, self.batch_tokens_high),
        }


def _ranged(value: float | None, low: float | None, high: float | None) -> str:
    if value is None:
        return ""
    return count(value) + (f" ({count(low)} to {count(high)})" if low and high else " (not tuned)")


@dataclass(frozen=True)
class _PowerLaw:
    """A log setting as coefficients of 1, log parameters and log tokens, the last two measured from `centre`."""

    centre: Floats
    coefficients: Floats
    covariance: Floats
    scatter: float

    def at(self, params: float, tokens: float) -> tuple[float, float]:
        """The log setting and its variance."""
        basis = np.append(1, np.log([params, tokens]) - self.centre)
        return float(basis @ self.coefficients), float(basis @ self.covariance @ basis + self.scatter**2)


@dataclass(frozen=True)
class TuningLaw:
    """`exponents` has the keys of TuningPrior's. `backtest_excess` is the log loss that a law from the other cells
    gives up in the largest.
    """

    exponents: dict[str, float]
    backtest_excess: float | None
    edges: tuple[Edge, ...]
    warnings: tuple[str, ...]
    _laws: list[_PowerLaw] = field(repr=False, compare=False)
    _cells: list[Cell] = field(repr=False, compare=False)
    _has_batch: bool = field(repr=False)

    @property
    def summary(self) -> str:
        return " ".join(
            f"The best {name} goes as params^{self.exponents[f'{name}_params']:.2f} × "
            f"tokens^{self.exponents[f'{name}_tokens']:.2f}."
            for axis, name in enumerate(("rate", "batch"))
            if _tuned(self._cells, axis)
        )

    def predict(self, params: float, tokens: float) -> Tuned:
        params, tokens = positive("params", params), positive("tokens", tokens)
        first, last = (math.log(cell.params * cell.tokens) for cell in (self._cells[0], self._cells[-1]))
        work = math.log(params) + math.log(tokens)
        beyond = max(first - work, work - last, 0)
        if beyond > math.log(_FARTHEST):
            raise ScalingError(
                f"{params:g} parameters and {tokens:g} tokens are too far from the runs. Check the units."
            )
        mean, variance = np.array([law.at(params, tokens) for law in self._laws]).T
        reach = Z_95 * np.sqrt(variance + (_DRIFT * beyond) ** 2)
        rate, batch = (float(f"{value:.13g}") for value in np.exp(mean))
        rates, batches = (
            np.exp(mean[axis] + np.array([-1, 1]) * reach[axis]).tolist() if _tuned(self._cells, axis) else [None] * 2
            for axis in (0, 1)
        )
        return Tuned(params, tokens, rate, batch if self._has_batch else None, *rates, *batches)


def fit_tuning(runs: TuningRuns, prior: TuningPrior | None = None) -> TuningLaw:
    """From the runs of one recipe, at one or more sizes that each tried several rates or batches."""
    runs, prior = as_tuning_runs(runs), prior or TuningPrior()
    tried = cells_of(runs)
    edges = tuple(edge for cell in tried for edge in cell.edges())
    cells = [cell for cell in tried if cell.has_result and cell.varied]
    if not cells and edges:
        raise ScalingError(f"Every run of the grid diverged. {edges[0]}")
    if not cells:
        raise ScalingError("No size and length was run with two learning rates or two batches, so nothing is tuned.")

    laws = _fit_laws(cells, prior)
    slopes = [float(slope) for law in laws for slope in law.coefficients[1:]]
    has_batch = runs[0].batch_tokens is not None
    return TuningLaw(
        exponents=dict(zip(("rate_params", "rate_tokens", "batch_params", "batch_tokens"), slopes, strict=True)),
        backtest_excess=_backtest(cells, prior) if len(cells) > 2 else None,
        edges=edges,
        warnings=(*map(str, edges), *_warnings(runs, tried, cells, has_batch)),
        _laws=laws,
        _cells=cells,
        _has_batch=has_batch,
    )


def _tuned(cells: Sequence[Cell], axis: int) -> list[int]:
    return [index for index, cell in enumerate(cells) if axis in cell.varied]


def _fit_laws(cells: Sequence[Cell], prior: TuningPrior) -> list[_PowerLaw]:
    """The rate's law, and the batch's."""
    expected, optima = [(prior.rate_params, prior.rate_tokens), (prior.batch_params, prior.batch_tokens)], bowls(cells)
    return [_power_law(cells, optima[:, axis], axis, expected[axis], prior.spread) for axis in (0, 1)]


def _power_law(
    cells: Sequence[Cell], optima: Floats, axis: int, expected: tuple[float, float], spread: float
) -> _PowerLaw:
    sizes = np.log([(cell.params, cell.tokens) for cell in cells])
    if not (tuned := _tuned(cells, axis)):
        # The other setting is best for these values only, so they are continued as they are.
        design = np.column_stack([np.ones(len(cells)), sizes - sizes.mean(0)])
        continued = np.asarray(np.linalg.lstsq(design, optima, rcond=1e-2)[0], np.float64)
        return _PowerLaw(sizes.mean(0), continued, np.zeros((3, 3)), 0.0)

    cells, sizes, optima = [cells[index] for index in tuned], sizes[tuned], optima[tuned]
    centre = sizes.mean(0)
    design = np.column_stack([np.ones(len(cells)), sizes - centre])
    usual = max(_LEAST_SCATTER, float(np.mean([cell.step(axis) for cell in cells])) / math.sqrt(12))
    # An optimum at an edge is only a bound, and may lie a step or more beyond.
    unbracketed = np.array([cell.step(axis) * abs(cell.side(axis)) for cell in cells])
    prior_precision = np.diag([0, spread**-2, spread**-2])
    scatter = usual
    for _ in range(4):
        weight = 1 / (scatter**2 + unbracketed**2)
        covariance = np.linalg.inv(design.T * weight @ design + prior_precision)
        coefficients = covariance @ (design.T * weight @ optima + prior_precision @ [0, *expected])
        freedom = len(cells) - np.trace(covariance @ design.T * weight @ design)
        squares = scatter**2 * weight @ (optima - design @ coefficients) ** 2
        # The usual scatter counts as two more cells, which matters where there are few.
        scatter = math.sqrt((squares + 2 * usual**2) / (freedom + 2))
    return _PowerLaw(centre, coefficients, covariance, scatter)


def _backtest(cells: Sequence[Cell], prior: TuningPrior) -> float:
    """The largest cell's excess is interpolated along the rate for each batch, and then along the batch."""
    *smaller, cell = cells
    rate, batch = (law.at(cell.params, cell.tokens)[0] for law in _fit_laws(smaller, prior))
    excess, batches = np.minimum(cell.excess, FAR_ABOVE), np.unique(cell.points[:, 1])
    rows = [cell.points[:, 1] == each for each in batches]
    return float(np.interp(batch, batches, [np.interp(rate, cell.points[row, 0], excess[row]) for row in rows]))


def _warnings(runs: Sequence[TuningRun], tried: Sequence[Cell], cells: Sequence[Cell], has_batch: bool) -> list[str]:
    notes = []
    if diverged := sum(not math.isfinite(run.loss) for run in runs):
        notes.append(f"{diverged} of the {len(runs)} runs have no loss. They count as diverged, and so as worse.")
    if lone := sum(cell.has_result and not cell.varied for cell in tried):
        notes.append(f"{lone} of the sizes and lengths were run with one rate and batch only, and are not used.")
    if not _tuned(cells, 0):
        notes.append("No size was run with two learning rates, so the rate is not tuned: it only continues the runs'.")
    if not _tuned(cells, 1) and has_batch:
        notes.append(
            "No size was run with two batches, so the batch only continues the runs'. The rate is for it alone."
        )
    sizes = np.log([(cell.params, cell.tokens) for cell in cells])
    is_fixed = np.ptp(sizes, axis=0) < _NARROW_RANGE
    if fixed := [name for name, flag in zip(("size", "length"), is_fixed, strict=True) if flag]:
        notes.append(
            f"The runs have one {' and one '.join(fixed)}, so how the best values change with "
            f"{'them' if len(fixed) > 1 else 'it'} is assumed from the prior, and not measured."
        )
    elif np.ptp(np.linalg.svd(sizes - sizes.mean(0), full_matrices=False)[2][-1] @ sizes.T) < _NARROW_RANGE:
        notes.append("Size and tokens grow together in the runs, so only the prior tells their effects apart.")
    return notes
