"""Verdicts between variants that clean their text differently.

Held-out text favours the variant that it resembles. So such variants are judged twice, on the held-out documents that
every variant keeps and on all of them, and a verdict stands only where the two agree.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from marin_scaling import SeedDifference, VariantComparison

from experiments.runs import Lab, Measured, Rounds, Variant

Judgement = TypeVar("Judgement", VariantComparison, SeedDifference)


@dataclass(frozen=True)
class BothWays(Generic[Judgement]):
    on_kept: Judgement
    on_all: Judgement

    @property
    def agree(self) -> bool:
        return self.on_kept.verdict == self.on_all.verdict

    @property
    def together(self) -> Judgement:
        """Where they disagree it is undecided, and its interval holds both of theirs."""
        kept, every = self.on_kept, self.on_all
        if self.agree:
            return kept
        ends = [end for end in (kept.low, kept.high, every.low, every.high) if end is not None]
        low, high = min(ends, default=None), max(ends, default=None)
        undecided = replace(kept, verdict="undecided", low=low, high=high, more_seeds=None)
        if isinstance(undecided, SeedDifference):
            return undecided
        return replace(undecided, budgets=(), targets=(), trend="undecided", is_close=kept.is_close or every.is_close)

    def sentence(self, name: str, baseline: str) -> str:
        if self.agree:
            return "The held-out documents that every variant keeps, and all of them, give the same verdict."
        return (
            f"The two scores disagree: against {baseline}, {name} is {self.on_kept.verdict} on the held-out documents "
            f"that every variant keeps, and {self.on_all.verdict} on all of them. To decide, list text that you care "
            "about, and that no variant trains on, under `validation`."
        )


def cleaning_differently(variants: Sequence[Variant]) -> list[str]:
    """The variants that clean otherwise than the baseline does, if that drops any text from the scores."""
    baseline, *others = variants
    if not baseline.scoring.with_all_held_out:
        return []
    return [each.name for each in others if each.data.corpus.cleanings != baseline.data.corpus.cleanings]


def scoring_on_all(lab: Lab, baseline: Variant, measured: Sequence[Measured]) -> Rounds[list[Measured]]:
    scoring = baseline.scoring.with_all_held_out
    assert scoring
    return lab.measuring("Score on all held-out documents too", [each.run for each in measured], scoring)
