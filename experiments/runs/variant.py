"""One side of a comparison: the data, the recipe and the scoring from which a study makes its runs."""

from dataclasses import dataclass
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

    def run(self, candidate: CandidateConfig, role: str, multiples: Multiples | None = None, **options: Any) -> Run:
        return self.recipe.run(self.data, candidate, multiples, label=self.name, role=role, **options)
