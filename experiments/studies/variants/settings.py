"""A variant: what it changes of the ladder. Whatever it leaves out is the ladder's own."""

from typing import Any

from experiments.runs import Tokenizer
from experiments.runs.cleaning import CleanKey
from experiments.runs.mixture import Stages
from experiments.runs.parts import PartKey
from experiments.runs.recipes import RecipeChoice
from experiments.studies.settings import InitKey
from experiments.tables import Name, Table


class VariantTable(Table):
    init: InitKey = None
    optimizer: PartKey | None = None
    schedule: PartKey | None = None
    model: PartKey | None = None
    recipe: RecipeChoice | None = None
    overrides: dict[str, Any] = {}
    tokenizer: Tokenizer | None = None
    mixture: Name | None = None
    stages: Stages | None = None
    clean: CleanKey = None

    def laid_over(self, base: RecipeChoice) -> RecipeChoice:
        own = self.recipe or RecipeChoice()
        changes = {key: getattr(own, key) for key in own.model_fields_set}
        for key in "optimizer", "schedule", "model":
            if part := getattr(self, key) or getattr(own, key):
                changes[key] = part.laid_over(getattr(base, key))
        return base.model_copy(update=changes | {"overrides": base.overrides | own.overrides | self.overrides})

    def tokenizer_over(self, base: Tokenizer) -> Tokenizer:
        """An empty table means bytes. One that names no tokenizer changes the ladder's."""
        own = self.tokenizer
        if own is None:
            return base
        if own.path or own.hub or own.train or not own.model_fields_set:
            return own
        return base.model_copy(update=own.model_dump(exclude_unset=True))
