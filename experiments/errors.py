"""The error that the `delphi` command shows as one message, and help with mistyped names."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class LadderError(ValueError):
    """The settings of an experiment are wrong, or its runs cannot answer what they ask."""


@contextmanager
def trainer_errors(prefix: str = "") -> Iterator[None]:
    """Raises marin-train's error as a `LadderError`, which the command can catch without importing JAX."""
    from marin_train import TrainError

    try:
        yield
    except TrainError as error:
        raise LadderError(f"{prefix}{error}") from error


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the known word nearest to a mistyped one, or all of them where none is near."""
    by_folded = {candidate.casefold(): candidate for candidate in known}
    if nearest := difflib.get_close_matches(word.casefold(), by_folded, n=1):
        return f"Did you mean {by_folded[nearest[0]]!r}?"
    return f"The choices are {', '.join(by_folded.values())}."
