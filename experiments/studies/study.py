"""What a ladder file asks of a study, and the state that studies hand on to each other."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Generic, Protocol, Self, TypeVar

from experiments.runs import Corpus, Lab, Measured, Rounds, Run, Variant
from experiments.studies.scope import Scope
from experiments.studies.sections import AnySection

Settings = TypeVar("Settings")
R = TypeVar("R", bound="Result")


class Result(Protocol):
    """What a study found."""

    @property
    def measured(self) -> Sequence[Measured]:
        """The runs that it made, for runs.csv and `--run`."""

    def sections(self) -> Iterable[AnySection]:
        """Its part of the terminal's summary and of the report."""

    def as_json(self) -> dict[str, Any]:
        """Its keys of `delphi run --json`. The lists under "warnings" are joined."""


@dataclass(frozen=True)
class State:
    scope: Scope
    variants: tuple[Variant, ...]
    """The first is the baseline. A study may change them for those after it, as tuning does."""
    source_tokens: Mapping[Corpus, Mapping[str, int]] = field(default_factory=dict)
    """What a run may read of each source before it repeats any, as far as that is known."""
    results: Mapping[type, Result] = field(default_factory=dict)

    def available(self, variant: Variant) -> Mapping[str, int]:
        return self.source_tokens.get(variant.data.corpus, {})

    def result(self, kind: type[R]) -> R | None:
        found = self.results.get(kind)
        return found if isinstance(found, kind) else None

    def adding(self, result: Result, **changes: Any) -> Self:
        """The next state. The result replaces an earlier one of its class."""
        return replace(self, results={**self.results, type(result): result}, **changes)


@dataclass(frozen=True)
class Expected:
    """A study's first runs, if the studies before it find what the recipe expects."""

    runs: Sequence[tuple[Variant, Run]] = ()
    notes: Sequence[str] = ()
    """On the runs that cannot be listed, since results will choose them."""
    is_provisional: bool = False
    """Results may replace even the listed runs."""


class Study(ABC, Generic[Settings]):
    """One question that a ladder file can ask. It holds its settings, and nothing that changes."""

    table: ClassVar[str | None] = None
    """The key of its settings in the ladder file."""
    stage: ClassVar[str | None] = None
    """`--until STAGE` stops after the last study of that stage."""
    changes_later_runs: ClassVar[bool] = False
    json_if_not_asked: ClassVar[Mapping[str, Any]] = {}

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    def is_asked(self, state: State) -> bool:
        return self.table is None or self.settings is not None

    def check(self, state: State) -> None:
        """Raises what would stop it later. It is called before anything is built, and again once sizes are known."""

    def expected(self, state: State) -> Expected:
        return Expected()

    @abstractmethod
    def rounds(self, lab: Lab, state: State) -> Rounds[State]: ...
