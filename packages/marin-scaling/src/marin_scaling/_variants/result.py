"""A variant against its baseline, as numbers, sentences and rows."""

from dataclasses import dataclass, field
from typing import Literal

from marin_scaling._records import ADDED_LATER
from marin_scaling._text import plural, scientific

Verdict = Literal["better", "worse", "undecided"]
Trend = Literal["grows", "shrinks", "undecided"]

# The share of studies in which equal variants may be called better or worse.
FALSE_VERDICTS = 0.05
# Seeds are counted for a multiplier no nearer to 1 than this, since no number of them proves equality.
SMALLEST_OF_INTEREST = 1.05


@dataclass(frozen=True)
class Multiplier:
    """At `flops`, by the line through all budgets. `observed` is from that budget's pairs alone, where it has any."""

    flops: float
    multiplier: float
    low: float
    high: float
    verdict: Verdict
    observed: float | None = None


@dataclass(frozen=True, kw_only=True)
class VariantComparison:
    """The baseline needs `multiplier` times the variant's compute to match it, pooled over the budgets.

    Intervals are at 95%, within 1/1000 to 1000. `trend` says how the multiplier moves as compute grows, and `growth`
    by what factor for each tenfold. `noise` is the std of a pair's relative difference in loss. An undecided
    comparison `is_close` if four times its seeds would probably decide it.

    Where nothing could be compared the numbers are None, and the last warning says why. That is so too where one side
    diverged too often to win: `diverged` is then its label.
    """

    label: str
    baseline: str
    multiplier: float | None = None
    low: float | None = None
    high: float | None = None
    verdict: Verdict = "undecided"
    budgets: tuple[Multiplier, ...] = ()
    targets: tuple[Multiplier, ...] = ()
    trend: Trend = "undecided"
    growth: float | None = None
    more_seeds: int | None = None
    noise: float | None = None
    pairs: int = 0
    seeds: int = 0
    warnings: tuple[str, ...] = ()
    is_close: bool = field(default=False, metadata=ADDED_LATER)
    diverged: str | None = field(default=None, metadata=ADDED_LATER)

    @property
    def headline(self) -> str:
        """The answer in one sentence."""
        if self.diverged is not None:
            other = self.baseline if self.diverged == self.label else self.label
            outcome = "cannot be called better" if self.verdict == "undecided" else "is worse"
            return f"{self.diverged} diverged where {other} did not, so it {outcome}."
        if self.multiplier is None or self.low is None or self.high is None:
            return f"{self.label} cannot be compared with {self.baseline}."
        if self.verdict == "undecided":
            between = f"between {_compute(self.high)} and {_compute(self.low)}"
            return f"The runs cannot tell {self.label} from {self.baseline}: it needs {between} compute."
        nearest, farthest = (self.low, self.high) if self.verdict == "better" else (self.high, self.low)
        return (
            f"{self.label} needs {_compute(self.multiplier)} compute than {self.baseline} "
            f"(95% interval: {_percent(nearest)} to {_percent(farthest)})."
        )

    @property
    def summary(self) -> str:
        if self.multiplier is None:
            return self.headline
        sentences = [self.headline]
        if self.trend == "undecided":
            sentences.append("The runs do not show whether that changes with scale.")
        else:
            first, last = self.budgets[0], self.budgets[-1]
            sentences.append(
                f"That changes with scale, from {_compute(first.multiplier)} at {scientific(first.flops)} FLOPs to "
                f"{_compute(last.multiplier)} at {scientific(last.flops)}."
            )
        if self.noise is not None:
            sentences.append(
                f"This rests on {self.pairs} pairs of runs from {plural(self.seeds, 'seed')}, "
                f"whose differences in loss scatter by {self.noise:.2%}."
            )
        if self.more_seeds:
            is_small = max(self.multiplier, 1 / self.multiplier) < SMALLEST_OF_INTEREST
            size = f"{SMALLEST_OF_INTEREST - 1:.0%} in compute" if is_small else "this size"
            sentences.append(
                f"About {plural(self.more_seeds, 'more seed')} of each would decide a difference of {size}."
            )
        return " ".join(sentences)

    @property
    def rows(self) -> list[dict[str, str]]:
        """A table of the budgets and then the targets."""
        return [
            {
                "Variant": self.label,
                "FLOPs": scientific(point.flops),
                "Compute for the same loss": _compute(point.multiplier),
                "95% interval": f"{_compute(point.high)} to {_compute(point.low)}",
                "Verdict": point.verdict,
            }
            for point in (*self.budgets, *self.targets)
        ]


def _compute(multiplier: float) -> str:
    """What the variant needs, against the baseline: "20% less" for a multiplier of 1.25."""
    return f"{_percent(multiplier)} {'less' if multiplier >= 1 else 'more'}"


def _percent(multiplier: float) -> str:
    change = abs(1 / multiplier - 1)
    return f"{change:.1%}" if change < 0.01 or 0.99 < change < 1 else f"{change:,.0%}"
