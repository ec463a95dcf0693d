"""Conversations from files."""

import glob
import io
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, cast

from marin_sft._errors import ChatError
from marin_sft._format.messages import check_conversation
from marin_sft._reading.layouts import read_row
from marin_sft._reading.records import read_records

Source = str | os.PathLike[str] | IO[bytes]

_SUFFIXES = (".jsonl", ".ndjson", ".json", ".jsonl.gz", ".ndjson.gz", ".json.gz", ".parquet")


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
    and the row is skipped. Open files are left open.
    """
    is_single = isinstance(paths, str | os.PathLike | io.IOBase) or hasattr(paths, "read")
    for source in cast(Iterable[Source], [paths] if is_single else paths):
        if not isinstance(source, str | os.PathLike):
            name = getattr(source, "full_name", None) or getattr(source, "name", None) or "<file>"
            yield from _read_file(source, str(name), on_bad_row)
            continue
        for path in _expand(os.fspath(source)):
            with _open(path) as file:
                yield from _read_file(file, path, on_bad_row)


def _read_file(file: IO[bytes], name: str, on_bad_row: Callable[[ChatError], object] | None) -> Iterator[Conversation]:
    place = None
    for place, value in read_records(file, name):
        try:
            if isinstance(value, ChatError):
                raise value
            messages, tools = read_row(value)
            check_conversation(messages, tools)
        except ChatError as error:
            located = ChatError(f"{place}: {error}")
            if on_bad_row is None:
                raise located from None
            on_bad_row(located)
        else:
            yield Conversation(messages, tools, place)
    if place is None:
        raise ChatError(f"{name} holds no conversations")


def _expand(path: str) -> list[str]:
    if os.path.isdir(path):
        visible = glob.glob(os.path.join(glob.escape(path), "**"), recursive=True)
        files = [file for file in visible if file.lower().endswith(_SUFFIXES) and os.path.isfile(file)]
        if not files:
            raise ChatError(f"The folder {path} holds no JSONL, JSON or Parquet file.")
        return sorted(files)
    if os.path.exists(path):
        return [path]
    if "://" in path:
        raise ChatError(f"{path} is not a local path. Download it, or open it yourself and pass the open file.")
    if matches := sorted(filter(os.path.isfile, glob.glob(path, recursive=True))):
        return matches
    raise ChatError(f"No file is at or matches {path}.")


def _open(path: str) -> IO[bytes]:
    try:
        return Path(path).open("rb")
    except OSError as error:
        raise ChatError(f"{path} cannot be read: {error.strerror}") from error
