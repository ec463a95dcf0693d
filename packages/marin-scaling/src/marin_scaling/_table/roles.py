"""A ladder's table holds the runs of all its studies, and a `role` column says which is whose."""

from collections import Counter
from collections.abc import Collection, Iterable

from marin_scaling._table.columns import key, match
from marin_scaling._table.sheet import Sheet

TUNING = frozenset({"tuning"})
MIXING = frozenset({"proxy", "check"})


def for_study(sheet: Sheet, own: Collection[str], filtered: Iterable[str]) -> tuple[Sheet, list[str]]:
    """The rows of a study's `own` roles, if there are any. Without `own`, the rows that a law is fitted to.

    Where the column is among those that the user `filtered` by, their choice stands.
    """
    column = match(sheet.header, "role")
    if column is None or "role" in map(key, filtered):
        return sheet, []
    roles = [text.casefold() for text in sheet.texts(column)]
    # Targets test a sweep's law, so they stay out of it.
    aside = set(roles) - set(own) if own else TUNING | MIXING | ({"target"} if "sweep" in roles else set())
    kept = [index for index, role in enumerate(roles) if role not in aside]
    if len(kept) in (0, len(roles)):
        return sheet, []
    counts = ", ".join(f"{count} {role!r}" for role, count in Counter(r for r in roles if r in aside).most_common(8))
    return sheet.only(kept), [f"Set aside by column {column!r}: {counts}. To choose rows, give --where {column}=ROLE."]
