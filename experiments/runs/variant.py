"""One side of a comparison: the data, the recipe and the scoring from which a study makes its runs."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from marin_scaling import CandidateConfig

from experiments.runs.mixture import Mixture
from experiments.runs.recipe import Multiples, Recipe
from experiments.runs.run import Run
from experiments.runs.scoring import Scoring


@dataclass(frozen=True)
class Variant:
    name: str
    data: Mixture
    recipe: Recipe
    scoring: Scoring
    mixture: str = ""
    """The name of its mixture in the ladder file."""
    max_losses: Mapping[str, float] = field(default_factory=dict, hash=False)
    """The limits on forgetting that its mixture was searched under."""

    def run(self, candidate: CandidateConfig, role: str, multiples: Multiples | None = None, **options: Any) -> Run:
        return self.recipe.run(self.data, candidate, multiples, label=self.name, role=role, **options)

    def any_run(self) -> Run:
        """For what all its runs share, such as the scores of their base."""
        return self.run(self.recipe.sized(self.recipe.widths[0], 1), "base")
