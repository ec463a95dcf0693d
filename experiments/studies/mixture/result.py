"""The mixture that the search found, as JSON and as sections of the report."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from marin_scaling import MixtureProposal

from experiments.runs import Measured
from experiments.studies.sections import CARD_INCHES, AnySection, Section, table, warnings_section

if TYPE_CHECKING:
    from marin_scaling import report
    from matplotlib.figure import Figure

_MOST_BARS = 12


@dataclass(frozen=True)
class SearchResult:
    found: MixtureProposal
    checked_gain: float
    """The share of the given mixture's loss that the found one saved, in runs with new seeds."""
    measured: Sequence[Measured]
    max_losses: dict[str, float]

    def as_json(self) -> dict[str, Any]:
        return {"search": asdict(self.found) | {"checked_gain": self.checked_gain, "max_losses": self.max_losses}}

    def sections(self) -> Iterator[AnySection]:
        found, relation = self.found, "better" if self.checked_gain > 0 else "WORSE"
        check = (
            f"In runs of their own, with new seeds, it was {abs(self.checked_gain):.2%} {relation} than the given one."
        )
        yield Section(
            "answer",
            "Which mixture?",
            found.headline,
            number=f"{-found.gain:+.1%} loss ({-found.gain_high:+.1%} to {-found.gain_low:+.1%})",
            table=table(found.source_rows),
            plots=(WeightsPlot(found.given, found.weights),),
        )
        for name, most in self.max_losses.items():
            check += f" The law has {name} at {found.losses[name]:.4f}, where {most:.4f} is allowed."
        had_to_lose = any(found.given_losses[name] > most for name, most in self.max_losses.items())
        is_expected = self.checked_gain > 0 or had_to_lose
        yield Section("result" if is_expected else "warning", "Check of the proposed mixture", check)
        yield from warnings_section(found.warnings)
        yield MixtureDiagnostics(found)


@dataclass(frozen=True)
class WeightsPlot:
    given: dict[str, float]
    proposed: dict[str, float]
    caption: str = "The shares that change most."

    def draw(self) -> "Figure":
        from marin_scaling.report import figure_of, label_colour, new_axes

        names = sorted(self.proposed, key=lambda name: abs(self.proposed[name] - self.given[name]))[-_MOST_BARS:]
        axes = new_axes(*CARD_INCHES)
        for index, (label, weights) in enumerate({"given": self.given, "proposed": self.proposed}.items()):
            places = [place + 0.2 - 0.4 * index for place in range(len(names))]
            axes.barh(places, [100 * weights[name] for name in names], 0.38, label=label, color=label_colour(index))
        axes.set_yticks(range(len(names)), [name[:11] for name in names])
        axes.set(xlabel="Share of the tokens (%)")
        axes.legend(fontsize=8, frameon=False)
        return figure_of(axes)


@dataclass(frozen=True)
class MixtureDiagnostics:
    found: MixtureProposal

    def draw(self) -> "list[report.Section]":
        from marin_scaling.report import mixture_section

        return [mixture_section(self.found)]
