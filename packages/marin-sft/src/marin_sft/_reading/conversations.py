"""Conversations from files."""

import io
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import IO, Any, cast

from marin_sft._errors import ChatError
from marin_sft._format.messages import check_conversation
from marin_sft._reading.columns import Columns, checked_columns
from marin_sft._reading.layouts import read_row
from marin_sft._reading.notices import Notices
from marin_sft._reading.paths import expand, open_file
from marin_sft._reading.records import Record, read_records

Source = str | os.PathLike[str] | IO[bytes]


@dataclass(frozen=True)
class Conversation:
    """Messages and tools in the OpenAI shape, ready to render, and the file and line that they came from."""

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None
    origin: str = field(default="", compare=False)


def read_conversations(
    paths: Source | Iterable[Source],
    *,
    columns: Columns | None = None,
    on_bad_row: Callable[[ChatError], object] | None = None,
) -> Iterator[Conversation]:
    """Streams the conversations of files, folders, globs and open binary files, in order.

    `columns` says which key of a row has which meaning, as in `{"reply": "solution", "reasoning": None}`.
    A bad row raises a `ChatError` that names its file and line. Given `on_bad_row`, that receives the error instead,
    and the row is skipped. Open files are left open. Each key and file that is ignored is logged once, as a warning.
    """
    columns, notices = checked_columns(columns or {}), Notices()
    never_seen = {key for key in columns.values() if key}
    for place, value in _records(paths):
        try:
            if isinstance(value, ChatError):
                raise value
            row = read_row(value, columns)
            check_conversation(row.messages, row.tools)
        except ChatError as error:
            located = ChatError(f"{place}: {error}")
            if on_bad_row is None:
                raise located from None
            on_bad_row(located)
        else:
            never_seen -= row.keys
            notices.ignored_keys(place, row.ignored)
            yield Conversation(row.messages, row.tools, place)
    if never_seen:
        raise ChatError(f'`columns` names the key "{min(never_seen)}", which no usable row has.')


def _records(paths: Source | Iterable[Source]) -> Iterator[Record]:
    is_single = isinstance(paths, str | os.PathLike | io.IOBase) or hasattr(paths, "read")
    for source in cast(Iterable[Source], [paths] if is_single else paths):
        if isinstance(source, str | os.PathLike):
            for path in expand(os.fspath(source)):
                with open_file(path) as file:
                    yield from read_records(file, path)
        else:
            name = getattr(source, "full_name", None) or getattr(source, "name", None) or "<file>"
            yield from read_records(source, str(name))
