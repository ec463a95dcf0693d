"""Which runs cannot be trusted: those with missing numbers, and those that diverged."""

import bisect
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from marin_scaling._arrays import Floats, log_column
from marin_scaling._grouping import group_by_budget, is_sweep
from marin_scaling._records import IsoFlopRecord, LeftOut, describe, epochs

# In log loss. Seeds differ by about 0.01 on the smallest models, and by less on all others.
_BEYOND_NOISE = 0.05
# In log loss over log tokens, squared. Along a budget, published laws bend about a tenth as sharply.
_SHARPEST_BEND = 1 / 3
# A run that passes its corpus by a few steps has not repeated it.
REPEATING = 1.1
_MOST_TOO_LOW = 3
TOO_LOW = "its loss is far below what the other runs make plausible, so check its counts and its loss"


@dataclass(frozen=True)
class Screened:
    """The runs of one label. `budgets` holds every run that was tried there, usable or not; only a sweep has any.

    `cut_down` runs repeated a smaller corpus than others had. They show what repeats cost, and not what is optimal.
    """

    usable: list[IsoFlopRecord]
    left_out: list[LeftOut]
    budgets: dict[float, list[IsoFlopRecord]]
    cut_down: list[IsoFlopRecord]


def screen(runs: Sequence[IsoFlopRecord]) -> Screened:
    reasons = {run: reason for run in runs if (reason := bad_size(run))}
    sized = [run for run in runs if run not in reasons]
    corpus = max((run.unique_tokens or math.inf for run in sized), default=math.inf)
    repeating = {run for run in sized if run.budget is None and epochs(run) > REPEATING}
    cut_down = {run for run in repeating if (run.unique_tokens or math.inf) < corpus}
    groups = group_by_budget([run for run in sized if run not in cut_down])
    budgets = groups if is_sweep(groups) else {}
    reasons |= {run: reason for run in runs if (reason := _bad_metric(run))}
    for group in budgets.values():
        reasons |= _off_the_curve([run for run in group if run not in reasons])
    # A model that learns its corpus by heart does worse with more parameters and more tokens.
    reasons |= _out_of_order([run for run in runs if run not in reasons and run not in repeating])
    return Screened(
        usable=[run for run in runs if run not in reasons and run not in cut_down],
        left_out=[LeftOut(run, reasons[run]) for run in runs if run in reasons],
        budgets=budgets,
        cut_down=[run for run in runs if run not in reasons and run in cut_down],
    )


def bad_size(run: IsoFlopRecord) -> str | None:
    for field in ("tokens", "params", "flops", "budget", "unique_tokens"):
        value = getattr(run, field)
        if value is not None and not 1e-9 < value < 1e40:
            return f"its {field} value is {'missing' if math.isnan(value) else f'{value:g}'}"
    return None


def _bad_metric(run: IsoFlopRecord) -> str | None:
    if not math.isfinite(run.metric):
        return "it has no finite loss, so it diverged or did not finish"
    if run.metric <= 0:
        return f"its loss is {run.metric:g}, and a law needs a loss above zero"
    return None if 1e-12 < run.metric < 1e12 else f"its loss is {run.metric:g}, so it probably diverged"


def _off_the_curve(runs: list[IsoFlopRecord]) -> dict[IsoFlopRecord, str]:
    """Runs that no smooth valley through their budget's other runs comes near."""
    reasons = {}
    while len(runs) >= 3:
        size, loss = log_column(runs, "tokens"), log_column(runs, "metric")
        best, second = np.argsort(loss, kind="stable")[:2]
        dip = loss[second] - loss[best] - _allowance(size[second] - size[best])
        if len(runs) > 3 and dip > 2 * _BEYOND_NOISE and np.median(loss) - loss[second] < dip:
            reasons[runs.pop(best)] = TOO_LOW
            continue
        excess = _excess(size, loss)
        if excess.max() <= 0:
            break
        if _is_below_a_valley(size, loss, int(best)):
            reasons[runs.pop(best)] = TOO_LOW
            continue
        # The worst go first, since a diverged run also makes its neighbours look wrong.
        worst = excess >= 0.8 * excess.max()
        for index in np.flatnonzero(worst):
            reasons[runs[index]] = "its loss is far above its neighbours' in the budget, so it probably diverged"
        runs = [run for run, dropped in zip(runs, worst, strict=True) if not dropped]
    return reasons


def _is_below_a_valley(size: Floats, loss: Floats, suspect: int) -> bool:
    """Whether the other runs form a smooth valley without this one, which lies far below it."""
    others, their_loss = np.delete(size, suspect) - size[suspect], np.delete(loss, suspect)
    if len(np.unique(others.round(2))) < 3:
        return False
    curve = np.linalg.lstsq(np.vander(others, 3), their_loss)[0]
    is_smooth = np.abs(np.polyval(curve, others) - their_loss).max() < _BEYOND_NOISE / 5
    # Three sizes fit any parabola, so the valley must also be as flat as a sound one.
    return bool(
        is_smooth
        and curve[0] > 0
        and np.ptp(their_loss) < 2 * _BEYOND_NOISE
        and curve[2] - loss[suspect] > _BEYOND_NOISE
    )


def _excess(size: Floats, loss: Floats) -> Floats:
    """How far each run is above the highest loss that its repeats and its neighbours make plausible."""
    x, which = np.unique(size, return_inverse=True)
    y = np.full(len(x), np.inf)
    np.minimum.at(y, which, loss)
    ceiling = y + _BEYOND_NOISE
    if len(x) >= 3:
        # A valley lies below its chords.
        chords = y[:-2] + (y[2:] - y[:-2]) * (x[1:-1] - x[:-2]) / (x[2:] - x[:-2])
        ceiling[1:-1] = np.minimum(y[1:-1], chords) + _BEYOND_NOISE
        for end, near, far in ((0, 1, 2), (-1, -2, -3)):
            step = abs(x[end] - x[near])
            slope = max(0.0, (y[near] - y[far]) / abs(x[near] - x[far]))
            ceiling[end] = min(ceiling[end], y[near] + slope * step + _allowance(step))
    return np.asarray(loss - ceiling[which])


def _allowance(step: float) -> float:
    return _BEYOND_NOISE + _SHARPEST_BEND * step**2


def _out_of_order(runs: list[IsoFlopRecord]) -> dict[IsoFlopRecord, str]:
    """More parameters and more tokens should not do much worse. This needs no budgets, so it serves any table."""
    reasons, beaten = {}, dict(_beaten(runs))
    for _ in range(_MOST_TOO_LOW if beaten else 0):
        suspect = Counter(beaten.values()).most_common(1)[0][0]
        rest = [run for run in runs if run != suspect]
        without = dict(_beaten(rest))
        larger = [run for run in rest if _is_no_larger(suspect, run) and run not in without]
        victims = [run for run in larger if math.log(run.metric / suspect.metric) > _BEYOND_NOISE]
        if len(without) == len(beaten) or not victims or not _improves_on_smaller(victims, rest):
            break
        reasons[suspect], runs, beaten = TOO_LOW, rest, without
        if not beaten:
            break
    return reasons | {
        run: f"it did far worse than {describe(rival)}, which is no larger: it diverged or is far too short"
        for run, rival in beaten.items()
    }


def _is_no_larger(run: IsoFlopRecord, other: IsoFlopRecord) -> bool:
    return run.params <= other.params and run.tokens <= other.tokens


def _improves_on_smaller(victims: list[IsoFlopRecord], runs: list[IsoFlopRecord]) -> bool:
    """Whether the best of the `victims` is sound. Sound runs improve with scale, and diverged ones do not."""
    run = min(victims, key=lambda victim: victim.metric)
    smaller = [other.metric for other in runs if _is_no_larger(other, run)]
    return (
        len(smaller) + len(victims) > 3
        and run.metric <= min(smaller) * 1.01
        and math.log(max(smaller) / run.metric) > _BEYOND_NOISE
    )


def _beaten(runs: list[IsoFlopRecord]) -> Iterator[tuple[IsoFlopRecord, IsoFlopRecord]]:
    """Each run that did far worse than one that is no larger, with that one."""
    # The best runs so far, by rising tokens and falling loss.
    stairs: list[IsoFlopRecord] = []
    for run in sorted(runs, key=lambda run: (run.params, run.tokens, run.metric)):
        place = bisect.bisect_right(stairs, run.tokens, key=lambda stair: stair.tokens)
        if place and (rival := stairs[place - 1]).metric <= run.metric:
            if math.log(run.metric) - math.log(rival.metric) > 3 * _BEYOND_NOISE:
                yield run, rival
            continue
        end = place
        while end < len(stairs) and stairs[end].metric >= run.metric:
            end += 1
        stairs[place:end] = [run]
