"""A variant against its baseline, as numbers, sentences and rows."""

from dataclasses import dataclass
from typing import Literal

from marin_scaling._text import scientific

Verdict = Literal["better", "worse", "undecided"]
Trend = Literal["grows", "shrinks", "undecided"]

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
    by what factor for each tenfold. `noise` is the relative deviation of a pair's difference in loss. Where nothing
    could be compared the numbers are None, and the last warning says why.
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

    @property
    def summary(self) -> str:
        if self.multiplier is None:
            return f"{self.label} cannot be compared with {self.baseline}."
        relation = "cannot be told from" if self.verdict == "undecided" else f"is {self.verdict} than"
        sentences = [
            f"{self.label} {relation} {self.baseline}, which needs {self.multiplier:.3g} times the compute to match it "
            f"({self.low:.3g} to {self.high:.3g})."
        ]
        if self.trend == "undecided":
            sentences.append("The runs do not show whether that changes with scale.")
        else:
            first, last = self.budgets[0], self.budgets[-1]
            sentences.append(
                f"The multiplier {self.trend} with scale, from {first.multiplier:.3g} at {scientific(first.flops)} "
                f"FLOPs to {last.multiplier:.3g} at {scientific(last.flops)}."
            )
        if self.noise is not None:
            sentences.append(
                f"This rests on {self.pairs} pairs of runs from {self.seeds} seed{'s' * (self.seeds != 1)}, "
                f"whose differences in loss scatter by {self.noise:.2%}."
            )
        if self.more_seeds:
            is_small = max(self.multiplier, 1 / self.multiplier) < SMALLEST_OF_INTEREST
            size = f"{SMALLEST_OF_INTEREST - 1:.0%} in compute" if is_small else "this size"
            plural = "s" * (self.more_seeds != 1)
            sentences.append(f"About {self.more_seeds} more seed{plural} of each would decide a difference of {size}.")
        return " ".join(sentences)

    @property
    def rows(self) -> list[dict[str, str]]:
        """A table of the budgets and then the targets."""
        return [
            {
                "Variant": self.label,
                "FLOPs": scientific(point.flops),
                "Observed": "" if point.observed is None else f"{point.observed:.3g}",
                "Multiplier": f"{point.multiplier:.3g}",
                "95% interval": f"{point.low:.3g} to {point.high:.3g}",
                "Verdict": point.verdict,
            }
            for point in (*self.budgets, *self.targets)
        ]
