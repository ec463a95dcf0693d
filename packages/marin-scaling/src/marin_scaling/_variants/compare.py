"""The compute multiplier of each variant: a line in log FLOPs through its paired gains."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from marin_scaling._arrays import Floats, evenly_spread
from marin_scaling._errors import ScalingError
from marin_scaling._isoflop.screening import Screened, screen
from marin_scaling._records import IsoFlopRecord, by_label_as_given, describe, positive
from marin_scaling._variants.exchange import WIDEST, Exchange, fit_exchange
from marin_scaling._variants.luck import Posterior, regress
from marin_scaling._variants.pairs import Pair, pair_runs, valleys
from marin_scaling._variants.result import SMALLEST_OF_INTEREST, Multiplier, Trend, VariantComparison, Verdict

_Z_95 = 1.96
_MOST_PAIRS = 600
# What the log multiplier may stray from its line for each e-fold beyond the runs, at 95%: a constant, a share of
# itself, and all of its slope, since a trend may stop where the runs do.
_DRIFT = 0.03
_DRIFT_SHARE = 0.1
# An interval that only just leaves out 1 decides half of the time. Seeds are counted to narrow its square by this more.
_SEED_MARGIN = 1.5


def compare_variants(
    records: Iterable[IsoFlopRecord], baseline: str, flops: float | Iterable[float] = ()
) -> dict[str, VariantComparison]:
    """Every other label against `baseline`, at the budgets that they share and at each of `flops`.

    Runs are paired by budget, seed and size. The labels' metrics must be comparable: one validation set, and one
    tokenizer or bits per byte.
    """
    targets = [positive("A budget to compare at", one) for one in (flops if isinstance(flops, Iterable) else [flops])]
    labels = {label: screen(runs) for label, runs in by_label_as_given(records).items()}
    if baseline not in labels:
        raise ScalingError(f"No run has the baseline's label {baseline!r}. The labels are {list(labels)}.")
    if len(labels) < 2:
        raise ScalingError(f"Every run has the label {baseline!r}, so there is no variant to compare with it.")
    return {
        label: _compare(VariantComparison(label=label, baseline=baseline), labels[baseline], runs, targets)
        for label, runs in labels.items()
        if label != baseline
    }


def _compare(
    empty: VariantComparison, baseline: Screened, variant: Screened, targets: list[float]
) -> VariantComparison:
    notes = _left_out(empty.baseline, baseline) + _left_out(empty.label, variant)
    baseline_valleys = valleys(baseline.usable)
    try:
        exchange = fit_exchange(baseline_valleys)
    except ScalingError as error:
        return replace(empty, warnings=(*notes, str(error)))
    pairs = pair_runs(baseline_valleys, valleys(variant.usable))
    if not pairs:
        return replace(empty, warnings=(*notes, f"No usable run of {empty.label} is near a budget of the baseline."))
    pairs = [pairs[index] for index in evenly_spread(len(pairs), _MOST_PAIRS)]

    line = _fit_line(pairs, exchange)
    pooled = line.at(math.exp(line.centre))
    seeds = len({pair.baseline.seed for pair in pairs})
    is_identical = not any(pair.gain for pair in pairs)
    is_open = pooled.verdict == "undecided" and not is_identical
    return replace(
        empty,
        multiplier=pooled.multiplier,
        low=pooled.low,
        high=pooled.high,
        verdict=pooled.verdict,
        budgets=tuple(replace(line.at(flops), observed=_bounded(seen)) for flops, seen in line.observed.items()),
        targets=tuple(map(line.at, targets)),
        trend=line.trend(),
        growth=_bounded(line.slope * math.log(10)) if line.has_slope else None,
        more_seeds=line.more_seeds(seeds) if is_open else None,
        noise=line.posterior.noise if line.posterior.freedom else None,
        pairs=len(pairs),
        seeds=seeds,
        warnings=(*notes, *_doubts(pairs, variant, seeds, is_identical)),
    )


@dataclass(frozen=True)
class _Line:
    """The log multiplier. `mismatch` is how far, in log FLOPs, the paired budgets lie apart on average."""

    posterior: Posterior
    exchange: Exchange
    observed: dict[float, float]
    centre: float
    has_slope: bool
    mismatch: float

    @property
    def span(self) -> tuple[float, float]:
        return math.log(min(self.observed)), math.log(max(self.observed))

    @property
    def slope(self) -> float:
        return float(self.posterior.weight @ self.posterior.mean[:, 1]) if self.has_slope else 0.0

    def at(self, flops: float) -> Multiplier:
        x = math.log(flops)
        value, reach = self.posterior.estimate([1, x - self.centre] if self.has_slope else [1])
        nearest = min(max(x, self.span[0]), self.span[1])
        drift = abs(x - nearest) * (_DRIFT + _DRIFT_SHARE * abs(value) + abs(self.slope))
        rate_doubt = min(_Z_95 * self.exchange.doubt(nearest + value / 2), WIDEST)
        low, high = _widened(value, math.hypot(reach, drift, self.mismatch * rate_doubt), rate_doubt)
        verdict: Verdict = "better" if low > 0 else "worse" if high < 0 else "undecided"
        return Multiplier(flops, _bounded(value), _bounded(low), _bounded(high), verdict)

    def trend(self) -> Trend:
        if not self.has_slope:
            return "undecided"
        slope, reach = self.posterior.estimate([0, 1])
        # The baseline's curve may flatten faster than was fitted, which alone would make a multiplier seem to move.
        bend = _Z_95 * self.exchange.bend_doubt(*self.span) * self.posterior.estimate([1])[0]
        return "undecided" if abs(slope) <= math.hypot(reach, bend) else "grows" if slope > 0 else "shrinks"

    def more_seeds(self, seeds: int) -> int:
        value, reach = self.posterior.estimate([1])
        if self.posterior.freedom < 3:
            return 2  # The interval is wide because the noise is barely measured, which a few seeds mend.
        needed = seeds * _SEED_MARGIN * (reach / max(abs(value), math.log(SMALLEST_OF_INTEREST))) ** 2
        return max(1, round(float(f"{needed - seeds:.2g}")))


def _fit_line(pairs: Sequence[Pair], exchange: Exchange) -> _Line:
    budgets, which = np.unique([pair.flops for pair in pairs], return_inverse=True)
    x = np.log(budgets)
    ours, theirs = np.log([(_spent(pair.baseline), _spent(pair.variant)) for pair in pairs]).T
    gains = np.array([pair.gain for pair in pairs]) + (exchange.log_loss(theirs) - exchange.log_loss(ours))
    positions = np.array([pair.position for pair in pairs])

    def by_budget(values: Floats) -> Floats:
        return np.bincount(which, values) / np.bincount(which)

    rates = np.array([exchange.rate(*point) for point in zip(x, by_budget(gains), strict=True)])
    columns = [rates[which]]
    # Each further coefficient must leave a degree of freedom to measure the noise with.
    if has_slope := len(budgets) > 1 and len(pairs) > 2:
        columns.append((rates * (x - x.mean()))[which])
    # A variant that prefers other sizes gains more on one side of the valley than on the other.
    if has_tilt := len(pairs) > len(columns) + 1 and np.abs(positions - by_budget(positions)[which]).max() > 0.01:
        columns.append(rates[which] * positions)
    posterior = regress(pairs, np.column_stack(columns), gains)

    tilt = posterior.weight @ posterior.mean[:, -1] if has_tilt else 0.0
    observed = dict(zip(budgets.tolist(), (by_budget(gains / rates[which] - tilt * positions)).tolist(), strict=True))
    return _Line(posterior, exchange, observed, float(x.mean()), has_slope, abs(float(np.mean(theirs - ours))))


def _spent(run: IsoFlopRecord) -> float:
    return run.budget or run.flops


def _widened(value: float, reach: float, relative_reach: float) -> tuple[float, float]:
    """An interval with a relative error added. That error cannot change a sign, so it changes no verdict."""
    size = abs(value)
    far = size + math.hypot(reach, size * math.expm1(relative_reach))
    near = size * math.exp(-math.hypot(math.log1p(-reach / size), relative_reach)) if reach < size else size - reach
    return (near, far) if value >= 0 else (-far, -near)


def _bounded(log_multiplier: float) -> float:
    return math.exp(min(max(log_multiplier, -WIDEST), WIDEST))


def _left_out(label: str, runs: Screened) -> list[str]:
    if not runs.left_out:
        return []
    first = runs.left_out[0]
    return [
        f"{len(runs.left_out)} of the runs of {label} are left out, such as {describe(first.record)}: {first.reason}. "
        "The comparison is of the rest."
    ]


def _doubts(pairs: Sequence[Pair], variant: Screened, seeds: int, is_identical: bool) -> list[str]:
    if is_identical:
        return ["Every pair of runs has the same loss. Check that the variant changes anything."]
    notes = []
    if len(pairs) == 1:
        notes.append("One pair of runs cannot show the noise.")
    elif len({(pair.flops, pair.baseline.params, pair.baseline.seed) for pair in pairs}) < len(pairs):
        notes.append("Some runs repeat a size and a budget with no seed of their own. Add a seed column to pair them.")
    elif seeds == 1:
        notes.append(
            "With one seed, luck that all of a label's runs share looks like a gain. The interval allows for "
            "some, up to 0.7 of the pairs' own scatter. A second seed would measure it."
        )
    if unpaired := len(variant.usable) - len(pairs):
        notes.append(
            f"{unpaired} of the variant's {len(variant.usable)} usable runs are in no pair: they are far from their "
            "budget's best size, or the baseline has no run of their seed near their size and budget."
        )
    positions: dict[float, list[float]] = {}
    for pair in pairs:
        positions.setdefault(pair.flops, []).append(pair.position)
    if edges := sum(len(set(seen)) > 1 and not min(seen) < 0 < max(seen) for seen in positions.values()):
        notes.append(
            f"In {edges} of the budgets the best size is at the edge of the pairs, so they are compared there."
        )
    return notes
