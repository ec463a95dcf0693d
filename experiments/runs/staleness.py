"""Stale steps, in a line for each cause."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from marin_steps import Entry

_MOST_NAMED = 3
_OUR_MODULES = r"(marin_(data|scaling|sft|steps|train)|experiments)\b"


def stale_notes(entries: Iterable[Entry]) -> Iterator[str]:
    by_cause = defaultdict(list)
    for entry in entries:
        by_cause[_cause(entry)].append(entry.name)
    for cause, names in by_cause.items():
        rest = len(names) - _MOST_NAMED
        listed = ", ".join(names[:_MOST_NAMED]) + f" and {rest} more" * (rest > 0)
        yield (
            f"{listed} {'are' if len(names) > 1 else 'is'} stale, and served as built: {cause}. "
            "`--stale accept` keeps them, and `--stale rebuild` builds them again."
        )


def _cause(entry: Entry) -> str:
    others = [reason for reason in entry.reasons if not _is_our_code(reason)]
    return "; ".join(others) or "the toolkit's own code has changed since"


def _is_our_code(reason: str) -> bool:
    """A reason lists definitions, as MODULE:NAME, and where there are many it starts with their packages."""
    if many := re.match(r"much code changed in ([^:]*):", reason):
        modules = many[1].split(", ")
    else:
        modules = re.findall(r"([\w.]+):\w", reason) if reason.startswith("code changed") else []
    return bool(modules) and all(re.match(_OUR_MODULES, module) for module in modules)
