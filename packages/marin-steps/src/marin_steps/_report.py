"""What a running step tells its runner."""

from collections.abc import Sequence
from typing import NamedTuple


class Report(NamedTuple):
    """All that a running step has to tell the runner. A later report replaces an earlier one."""

    fraction: float = 0.0
    note: str = ""
    said: tuple[str, ...] = ()
    is_stopping: bool = False


def merged(ranks: Sequence[Report]) -> Report:
    """Any rank may be the one that reports: JAX numbers the hosts of a TPU slice in an order of its own."""
    return Report(
        fraction=max(rank.fraction for rank in ranks),
        note=max(ranks, key=lambda rank: (bool(rank.note), rank.fraction)).note,
        said=tuple(dict.fromkeys(text for rank in ranks for text in rank.said)),
        is_stopping=any(rank.is_stopping for rank in ranks),
    )
