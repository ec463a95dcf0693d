"""The one error that users catch."""

from __future__ import annotations

import os
import traceback
from collections.abc import Sequence
from typing import TYPE_CHECKING

from marin_steps._secrets import without_secrets

if TYPE_CHECKING:
    from marin_steps._summary import Entry, Summary


class StepError(RuntimeError):
    """A step, a graph or a store is at fault. After a run that went on past a failure, `summary` says how far."""

    summary: Summary | None = None

    def __init__(self, message: str = "") -> None:
        super().__init__(without_secrets(str(message)))


class StaleError(StepError):
    """Stale steps stopped a run. `entries` says which, and why."""

    def __init__(self, message: str, entries: Sequence[Entry] = ()) -> None:
        super().__init__(message)
        self.entries = tuple(entries)
        self.add_note('In Python, pass on_stale="rebuild" or "accept" to the runner, or catch this StepError.')


def first_few(items: Sequence[str], limit: int = 5) -> list[str]:
    """A list that stays readable when a thousand things are wrong."""
    if len(items) <= limit + 1:
        return list(items)
    return [*items[:limit], f"and {len(items) - limit} more"]


def is_storage_error(error: BaseException) -> bool:
    """Each cloud client has errors of its own, for missing credentials or a host that does not answer."""
    clients = "botocore", "aiohttp", "gcsfs", "google", "requests", "httpx", "httpx2", "huggingface_hub"
    return isinstance(error, OSError) or type(error).__module__.partition(".")[0] in clients


def describe(error: BaseException) -> str:
    if isinstance(error, StepError):
        return str(error)
    return without_secrets(f"{type(error).__name__}: {error}".removesuffix(": "))


def describe_at(error: BaseException, folder: str) -> str:
    """The error, and the last line of the user's own files in `folder` that led to it."""
    files = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    own = [(file, line) for file, line in files if file.startswith(folder) and not _is_installed(file)]
    return describe(error) + (f" ({own[-1][0]}, line {own[-1][1]})" if own else "")


def _is_installed(file: str) -> bool:
    return "site-packages" in file or file.startswith(os.path.dirname(__file__))
