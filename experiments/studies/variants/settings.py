"""A variant: what it changes of the ladder. Whatever it leaves out is the ladder's own."""

from typing import Any

from experiments.runs import Tokenizer
from experiments.runs.mixture import Stages
from experiments.runs.parts import PartKey
from experiments.runs.recipes import RecipeChoice
from experiments.tables import Name, Table


class Variant(Table):
    optimizer: PartKey | None = None
    schedule: PartKey | None = None
    model: PartKey | None = None
    recipe: RecipeChoice | None = None
    overrides: dict[str, Any] = {}
    tokenizer: Tokenizer | None = None
    mixture: Name | None = None
    stages: Stages | None = None

    def laid_over(self, base: RecipeChoice) -> RecipeChoice:
        own = self.recipe or RecipeChoice()
        changes = {key: getattr(own, key) for key in own.model_fields_set}
        changes |= {key: getattr(self, key) for key in self.model_fields_set & {"optimizer", "schedule", "model"}}
        return base.model_copy(update=changes | {"overrides": base.overrides | own.overrides | self.overrides})
