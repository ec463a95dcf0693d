"""Which run of the baseline each run of a variant is set against."""

import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from marin_scaling._arrays import Floats, log_column
from marin_scaling._grouping import group_by_budget
from marin_scaling._records import IsoFlopRecord

Seed = int | str | None

# In log loss. Higher up a valley's walls, two recipes differ in ways that say little about its floor.
_NEAR_THE_FLOOR = 0.05
_FEWEST_SIZES = 3
_FARTHEST_BUDGETS = math.log(3.5)


class Valley(NamedTuple):
    """The runs of one label and budget. `sizes` are log parameters, rising, and `losses` their mean log losses."""

    flops: float
    sizes: Floats
    losses: Floats
    runs: list[list[IsoFlopRecord]]


class Pair(NamedTuple):
    """`gain` is the baseline's log loss less the variant's, and `position` the pair's log size less the best size's."""

    flops: float
    baseline: IsoFlopRecord
    variant: IsoFlopRecord
    gain: float
    position: float


def valleys(runs: Sequence[IsoFlopRecord]) -> list[Valley]:
    """By rising budget, less those that a smaller budget beats by far, as happens in a grid that is no sweep."""
    found, lowest = [], math.inf
    for flops, group in group_by_budget(list(dict.fromkeys(runs))).items():
        by_size: dict[float, list[IsoFlopRecord]] = {}
        for run in sorted(group, key=lambda run: run.params):
            by_size.setdefault(run.params, []).append(run)
        losses = np.array([log_column(same, "metric").mean() for same in by_size.values()])
        lowest = min(lowest, losses.min())
        if losses.min() <= lowest + _NEAR_THE_FLOOR:
            found.append(Valley(flops, np.log(list(by_size)), losses, list(by_size.values())))
    return found


def bottom(sizes: Floats, losses: Floats) -> tuple[float, float]:
    """The best log size within the runs, and the log loss there: by a parabola, or else by the best run."""
    curve = _parabola(sizes, losses)
    if curve is None or curve[0] <= 0:
        return float(sizes[losses.argmin()]), float(losses.min())
    best = float(np.clip(-curve[1] / (2 * curve[0]), sizes[0], sizes[-1]))
    return best, float(np.polyval(curve, best))


def pair_runs(baseline: Sequence[Valley], variant: Sequence[Valley]) -> list[Pair]:
    partners = _partner_seeds(baseline, variant)
    budgets = [np.log([valley.flops for valley in side]) for side in (baseline, variant)]
    return [
        pair
        for left, right in _mutually_nearest(*budgets)
        if abs(budgets[0][left] - budgets[1][right]) < _FARTHEST_BUDGETS
        for pair in _pairs_in_budget(baseline[left], variant[right], partners)
    ]


def _pairs_in_budget(baseline: Valley, variant: Valley, partners: Mapping[Seed, Seed]) -> Iterator[Pair]:
    """Where two valleys are equally steep, their gap at the bottom of their mean is the gap between their floors."""
    left, right = np.array(_matched_sizes(baseline, variant)).T
    sizes, variant_sizes = baseline.sizes[left], variant.sizes[right]
    # On unlike grids, each of the variant's runs is moved along its valley to one distance from its partner.
    evenly_apart = sizes + np.median(variant_sizes - sizes)
    curve = _parabola(variant.sizes, variant.losses)
    moved = 0 * sizes if curve is None else np.polyval(curve, evenly_apart) - np.polyval(curve, variant_sizes)

    # Pairs are chosen by their mean, whose noise is independent of the noise in their difference.
    mean = (baseline.losses[left] + variant.losses[right] + moved) / 2
    best = bottom(sizes, mean)[0]
    for index in near_the_floor(mean):
        for ours, theirs in _matched_seeds(baseline.runs[left[index]], variant.runs[right[index]], partners):
            gain = math.log(ours.metric / theirs.metric) - moved[index]
            yield Pair(variant.flops, ours, theirs, float(gain), float(sizes[index] - best))


def _matched_sizes(baseline: Valley, variant: Valley) -> list[tuple[int, int]]:
    """The nearest sizes; or, where the grids barely overlap, those equally far from each label's best."""
    nearest = _mutually_nearest(baseline.sizes, variant.sizes)
    if len(nearest) >= min(_FEWEST_SIZES, len(baseline.sizes), len(variant.sizes)):
        return nearest
    shift = bottom(variant.sizes, variant.losses)[0] - bottom(baseline.sizes, baseline.losses)[0]
    return max(nearest, _mutually_nearest(baseline.sizes, variant.sizes - shift), key=len)


def _mutually_nearest(left: Floats, right: Floats) -> list[tuple[int, int]]:
    """Indices into two rising arrays."""
    if not len(left) or not len(right):
        return []
    to_right = np.searchsorted((right[1:] + right[:-1]) / 2, left)
    to_left = np.searchsorted((left[1:] + left[:-1]) / 2, right, side="right")
    return [(index, int(other)) for index, other in enumerate(to_right) if to_left[other] == index]


def _partner_seeds(baseline: Sequence[Valley], variant: Sequence[Valley]) -> dict[Seed, Seed]:
    """For each of the baseline's seeds, the same one; or else one of the variant's that has no partner either."""
    ours, theirs = (
        {run.seed for valley in side for same in valley.runs for run in same} for side in (baseline, variant)
    )
    unshared = zip(sorted(ours - theirs, key=str), sorted(theirs - ours, key=str), strict=False)
    return {seed: seed for seed in ours & theirs} | dict(unshared)


def _matched_seeds(
    baseline: list[IsoFlopRecord], variant: list[IsoFlopRecord], partners: Mapping[Seed, Seed]
) -> Iterator[tuple[IsoFlopRecord, IsoFlopRecord]]:
    # Repeats that name no seed are shuffled: paired in the order of their losses, they would hide the noise.
    def shuffled(runs: list[IsoFlopRecord]) -> list[IsoFlopRecord]:
        return sorted(runs, key=lambda run: zlib.crc32(run.metric.hex().encode()))

    waiting: dict[Seed, list[IsoFlopRecord]] = {}
    for run in reversed(shuffled(variant)):
        waiting.setdefault(run.seed, []).append(run)
    for run in shuffled(baseline):
        if run.seed in partners and waiting.get(partners[run.seed]):
            yield run, waiting[partners[run.seed]].pop()


def near_the_floor(losses: Floats) -> list[int]:
    ceiling = max(losses.min() + _NEAR_THE_FLOOR, np.sort(losses)[:_FEWEST_SIZES][-1])
    return [int(index) for index in np.flatnonzero(losses <= ceiling)]


def _parabola(sizes: Floats, losses: Floats) -> Floats | None:
    near = near_the_floor(losses)
    if len(near) < _FEWEST_SIZES:
        return None
    return np.asarray(np.linalg.lstsq(np.vander(sizes[near], 3), losses[near])[0], dtype=np.float64)
