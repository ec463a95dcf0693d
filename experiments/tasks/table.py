"""The `[tasks.NAME]` table of a ladder file."""

from typing import Annotated

from pydantic import Field

from experiments.tables import Count, Location, Seed, Table, Text, Whole
from experiments.tasks.task import Task


class TaskFile(Table):
    path: Location
    shots: Annotated[Whole, Field(ge=0)] = 0
    examples: Location | None = None
    limit: Count | None = None
    seed: Seed = 0
    cloze: bool = False
    template: Text | None = None
    choices: Text | list[Text] = Field(default_factory=list)
    answer: Text | None = None
    continuation: Text | None = None
    labels: Text | list[Text] = Field(default_factory=list)
    ignore: Text | list[Text] = Field(default_factory=list)

    def task(self) -> Task:
        return Task(**self.model_dump())
