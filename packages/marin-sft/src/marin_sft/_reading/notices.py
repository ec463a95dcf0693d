"""Names what reading leaves out, once."""

import logging
from collections.abc import Iterable

logger = logging.getLogger("marin_sft")

_MOST_NAMED = 100


class Notices:
    def __init__(self) -> None:
        self._named: set[str] = set()

    def ignored_keys(self, place: str, keys: Iterable[str]) -> None:
        new = [key for key in dict.fromkeys(keys) if key not in self._named][: _MOST_NAMED - len(self._named)]
        if new:
            self._named.update(new)
            more = " Further keys will not be named." if len(self._named) == _MOST_NAMED else ""
            logger.warning("%s: ignoring %s, here and in later rows.%s", place, ", ".join(new), more)


def skipped_files(folder: str, names: list[str]) -> None:
    if names:
        listed = ", ".join(map(repr, names[:10])) + (f" and {len(names) - 10:,} more" if len(names) > 10 else "")
        logger.warning("%s: not reading %s. To have a file read as chats, give its own path.", folder, listed)
