"""What a mixture law says of itself, and of the best mixture."""

from dataclasses import dataclass

from marin_scaling._mixture.limits import percent

SHIFT = 0.1


@dataclass(frozen=True)
class MixtureSkill:
    """By cross-validation: how the law ranks runs of one size that it was not shown, and its mean relative error.

    `rank_correlation` is Spearman's, and None where the losses do not vary.
    """

    rank_correlation: float | None
    error: float
    runs: int

    @property
    def cells(self) -> dict[str, str]:
        rank = "" if self.rank_correlation is None else f"{self.rank_correlation:.2f}"
        return {"Rank correlation": rank, "Mean error": f"{self.error:.2%}"}


@dataclass(frozen=True)
class MixtureProposal:
    """`gain` is the share of the given mixture's objective that `weights` should save, with its 95% interval.

    `effects[source][loss]` is the share of that loss saved by handing a tenth of the runs' mean mixture to that source.
    """

    weights: dict[str, float]
    given: dict[str, float]
    gain: float
    gain_low: float
    gain_high: float
    losses: dict[str, float]
    given_losses: dict[str, float]
    effects: dict[str, dict[str, float]]
    skill: MixtureSkill
    skill_by_loss: dict[str, MixtureSkill]
    warnings: tuple[str, ...]

    @property
    def headline(self) -> str:
        """The answer in one sentence."""
        if self.gain_low > 0:
            return (
                f"The proposed mixture should lower the loss by {self.gain:.1%} "
                f"(95% interval: {self.gain_low:.1%} to {self.gain_high:.1%})."
            )
        if self.gain_high < 0:
            return f"To keep within the limits, the proposed mixture should raise the loss by {-self.gain:.1%}."
        return (
            "The runs cannot tell the proposed mixture from the given one: it should change the loss by between "
            f"{-self.gain_high:+.1%} and {-self.gain_low:+.1%}."
        )

    @property
    def summary(self) -> str:
        rank = self.skill.rank_correlation
        ranks = "" if rank is None else f"ranks them with a correlation of {rank:.2f}, and "
        return (
            f"{self.headline} On {self.skill.runs} runs that were held out in turn, the law {ranks}misses by "
            f"{self.skill.error:.2%}."
        )

    @property
    def source_rows(self) -> list[dict[str, str]]:
        return [
            {
                "Source": source,
                "Given": percent(round(self.given[source], 4)),
                "Proposed": percent(round(share, 4)),
                "Helps most": ", ".join(self._helped_by(source)),
            }
            for source, share in self.weights.items()
        ]

    @property
    def loss_rows(self) -> list[dict[str, str]]:
        return [
            {"Loss": name, "Given": f"{self.given_losses[name]:#.4g}", "Proposed": f"{loss:#.4g}"}
            | self.skill_by_loss[name].cells
            for name, loss in self.losses.items()
        ]

    def _helped_by(self, source: str) -> list[str]:
        most = sorted(self.effects.get(source, {}).items(), key=lambda item: -item[1])[:2]
        return [f"{name} ({-saved:+.1%})" for name, saved in most if saved >= 0.0005]
