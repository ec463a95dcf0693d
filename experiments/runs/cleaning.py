"""How a source is cleaned, and what the step that cleans it does."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from marin_data import CleanConfig, Cleaned, TextSource, clean
from marin_steps import StepError, current_step, import_file
from pydantic import BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from experiments.errors import LadderError
from experiments.runs.train_settings import own_code
from experiments.tables import Name, Table, beside_the_file
from experiments.tasks import PinnedTask, read_task


class Cleaning(Table):
    dedup: Literal["exact", "near"] | None = None
    filter: Callable[[str], bool] | None = None
    """It may be given as "FILE.py:NAME"."""
    against: Annotated[list[Name], Field(max_length=10_000)] = []

    @cached_property
    def filter_code(self) -> tuple[str, ...]:
        return own_code([self.filter] if self.filter else [])

    @field_validator("filter", mode="before")
    @classmethod
    def _imported(cls, value: Any, info: ValidationInfo) -> Any:
        if value is None or callable(value):
            return value
        file, _, name = str(value).rpartition(":")
        if not file:
            raise ValueError(f'expected "FILE.py:NAME", such as "filters.py:keep", not {value!r}')
        try:
            function = getattr(import_file(beside_the_file(file, info)), name, None)
        except StepError as error:
            raise ValueError(str(error)) from error
        if not callable(function):
            raise ValueError(f"{file} has no function {name!r}")
        return function

    @model_validator(mode="after")
    def _has_a_rule(self) -> Self:
        if not (self.dedup or self.filter or self.against):
            raise ValueError("give `dedup`, `filter` or `against`, or else write `clean = false`")
        return self


def _false_is_none(value: Any) -> Any:
    if value is None or value is False:
        return None
    if not isinstance(value, dict | Cleaning):
        raise ValueError(f'expected false, or a table such as {{ dedup = "near" }}, not {value!r}')
    return value


CleanKey = Annotated[Cleaning | None, BeforeValidator(_false_is_none)]


@dataclass(frozen=True)
class CleanText:
    """The config of a cleaning step. Its names and fields are in stored fingerprints."""

    source: TextSource
    output_path: str
    dedup: Literal["exact", "near"] | None
    keep: Callable[[str], bool] | None = field(metadata={"fingerprint": "never"})
    keep_code: tuple[str, ...]
    against_sources: dict[str, TextSource]
    against_tasks: dict[str, PinnedTask]
    shard_bytes: int


def clean_text(config: CleanText) -> Cleaned:
    items = {f"tasks/{name}": [item.own_text for item in read_task(t)] for name, t in config.against_tasks.items()}
    settings = CleanConfig(
        config.source,
        config.output_path,
        dedup=config.dedup,
        keep=config.keep,
        against={**config.against_sources, **items},
        shard_bytes=config.shard_bytes,
    )
    result = clean(settings, current_step().executor(), current_step().progress)
    if result.documents and not result.kept:
        reasons = ", ".join(f"{count:,} for `{reason}`" for reason, count in result.dropped.items() if count)
        raise LadderError(f"`clean` leaves no document to train on. It drops {reasons}.")
    return result
