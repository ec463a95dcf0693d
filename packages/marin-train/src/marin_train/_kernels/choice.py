"""The outcome of choosing a kernel for a platform and a shape."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Kernel(NamedTuple):
    name: str
    run: Callable[..., Any]
    """Takes and gives what its reference does."""
    fallback: str | None = None
    """Why the platform's fast kernel was not chosen."""
