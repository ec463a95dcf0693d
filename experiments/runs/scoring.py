"""What a run is scored on."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Literal, Self

from marin_data import Leaks

from experiments.errors import LadderError
from experiments.tasks import Task

ALL = "all/"
"""What stands before a cleaned source's name, for all its held-out documents and not just those that are kept."""


@dataclass(frozen=True)
class Scoring:
    """Each source is scored on its held-out documents, and each counts the same in the mean."""

    sources: Sequence[str]
    _: KW_ONLY
    rows: int | None = None
    """The most rows to score in each source, evenly spread."""
    max_bytes: int | None = None
    """In place of `rows`: about this much of each source, which is the same documents under any tokenizer."""
    whole: Collection[str] = ()
    """Sources that no run trains on, and that are scored on all their documents."""
    tasks: Mapping[str, Task] = field(default_factory=dict, hash=False)
    metric: Literal["bits_per_byte", "loss"] = "bits_per_byte"
    """The one that studies go by. Both are always measured."""
    left_out: Mapping[str, tuple[int, ...]] | None = field(default=None, hash=False)
    """The documents of each source, and the items of each "tasks/NAME", that are not scored.

    By default a `Lab` leaves out those that stand in the training text, and those that a cleaning would drop. An empty
    mapping scores all.
    """

    def __post_init__(self) -> None:
        if isinstance(self.sources, str) or not self.sources:
            raise LadderError(f"Scoring needs a list of sources, and not {self.sources!r}.")
        object.__setattr__(self, "sources", tuple(sorted(self.sources)))
        object.__setattr__(self, "whole", frozenset(self.whole))

    @property
    def held_out(self) -> tuple[str, ...]:
        return tuple(name for name in self.sources if name not in self.whole)

    @property
    def with_all_held_out(self) -> Self | None:
        """Also on the documents that a cleaning would drop, and on no task. None if nothing is cleaned."""
        left_out = self.left_out or {}
        of_all = {name: left_out[ALL + name] for name in self.sources if ALL + name in left_out}
        return replace(self, tasks={}, left_out={**left_out, **of_all}) if of_all else None

    def without(self, leaks: Mapping[str, Leaks]) -> Self:
        return replace(self, left_out={name: found.left_out for name, found in leaks.items()})
