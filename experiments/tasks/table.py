"""The `[tasks.NAME]` table of a ladder file."""

from typing import Annotated

from pydantic import Field

from experiments.tables import Count, Location, Seed, Table, Whole
from experiments.tasks.task import Task


class TaskFile(Table):
    path: Location
    shots: Annotated[Whole, Field(ge=0)] = 0
    examples: Location | None = None
    limit: Count | None = None
    seed: Seed = 0
    cloze: bool = False

    def task(self) -> Task:
        return Task(**self.model_dump())
