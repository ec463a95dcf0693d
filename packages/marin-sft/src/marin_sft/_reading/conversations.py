"""Conversations from files."""

import io
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import IO, Any, cast

from marin_sft._errors import ChatError
from marin_sft._format.messages import check_conversation
from marin_sft._reading.layouts import read_row
from marin_sft._reading.notices import Notices
from marin_sft._reading.paths import expand, open_file
from marin_sft._reading.records import read_records

Source = str | os.PathLike[str] | IO[bytes]


@dataclass(frozen=True)
class Conversation:
    """Messages and tools in the OpenAI shape, ready to render, and the file and line that they came from."""

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None
    origin: str = field(default="", compare=False)


def read_conversations(
    paths: Source | Iterable[Source], *, on_bad_row: Callable[[ChatError], object] | None = None
) -> Iterator[Conversation]:
    """Streams the conversations of files, folders, globs and open binary files, in order.

    A bad row raises a `ChatError` that names its file and line. Given `on_bad_row`, that receives the error instead,
    and the row is skipped. Open files are left open. Each key and file that is ignored is logged once, as a warning.
    """
    is_single = isinstance(paths, str | os.PathLike | io.IOBase) or hasattr(paths, "read")
    notices = Notices()
    for source in cast(Iterable[Source], [paths] if is_single else paths):
        if not isinstance(source, str | os.PathLike):
            name = getattr(source, "full_name", None) or getattr(source, "name", None) or "<file>"
            yield from _read_file(source, str(name), on_bad_row, notices)
            continue
        for path in expand(os.fspath(source), notices):
            with open_file(path) as file:
                yield from _read_file(file, path, on_bad_row, notices)


def _read_file(
    file: IO[bytes], name: str, on_bad_row: Callable[[ChatError], object] | None, notices: Notices
) -> Iterator[Conversation]:
    place = None
    for place, value in read_records(file, name):
        try:
            if isinstance(value, ChatError):
                raise value
            messages, tools, ignored = read_row(value)
            check_conversation(messages, tools)
        except ChatError as error:
            located = ChatError(f"{place}: {error}")
            if on_bad_row is None:
                raise located from None
            on_bad_row(located)
        else:
            notices.ignored_keys(place, ignored)
            yield Conversation(messages, tools, place)
    if place is None:
        raise ChatError(f"{name} holds no conversations")
