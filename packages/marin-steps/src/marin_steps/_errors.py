"""The one error that users catch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ._summary import Summary


class StepError(RuntimeError):
    """A step, a graph or a store is at fault. After a run that went on past a failure, `summary` says how far."""

    summary: Summary | None = None


def first_few(items: Sequence[str], limit: int = 5) -> list[str]:
    """A list that stays readable when a thousand things are wrong."""
    if len(items) <= limit + 1:
        return list(items)
    return [*items[:limit], f"and {len(items) - limit} more"]


def describe(error: BaseException) -> str:
    if isinstance(error, StepError):
        return str(error)
    return f"{type(error).__name__}: {error}".removesuffix(": ")
