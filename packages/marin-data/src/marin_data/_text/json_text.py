"""JSON Lines, and JSON in other layouts. The content says which, since both are saved under either suffix."""

import io
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import orjson

from marin_data._text.fields import has_fields
from marin_data._text.records import (
    BLANK,
    BUFFER_BYTES,
    BadFile,
    BadRecord,
    InputFile,
    Piece,
    Records,
    Wanted,
    check_size,
    decode,
    decode_line,
    lines_of,
    opened,
)

_ORJSON_BYTES = 2**24  # It sets aside twelve times its input's size.
_LONGEST_FIRST_LINE = 2**28
_SPACE = re.compile(r"[\s\ufeff]*")
_BLANKS = b" \t\r\n\xef\xbb\xbf"
_DECODER = json.JSONDecoder()


def json_records(piece: Piece, wanted: Wanted) -> Records:
    if piece.stop is not None or holds_json_lines(piece.file, wanted.keys):
        # orjson rounds integers beyond 64 bits, such as hashes that serve as ids.
        return Records(lines_of(piece), _load_line if wanted.other_fields else _load_line_fast, "line")
    return Records(_numbered_records(piece.file, wanted.keys), lambda value: value, "record")


def holds_json_lines(file: InputFile, keys: Sequence[str]) -> bool:
    """Judges by the first two lines. Either may be a bad record."""
    with opened(file) as stream:
        opening = stream.peek(1)[:4096].lstrip(_BLANKS)[:1]
        if opening not in (b"[", b"{"):
            return True
        limit = BUFFER_BYTES if opening == b"[" else _LONGEST_FIRST_LINE
        first = _next_line(stream, limit)
        second = _next_line(stream, BUFFER_BYTES) if first.endswith(b"\n") else b""
    ending = first[-4096:].rstrip()[-1:]
    if opening == b"[":
        return ending == b"]" and second.lstrip(_BLANKS)[:1] in (b"[", b"{")
    if second:
        return ending == b"}" or (second.startswith(b"{") and ending not in (b"[", b"{", b",", b":"))
    with suppress(BadRecord):
        return _is_record(_load_line(first), keys)
    return False


def _next_line(stream: Any, limit: int) -> bytes:
    return next((line for line in iter(partial(stream.readline, limit), b"") if line[:4096].strip(_BLANKS)), b"")


def _load_line(line: bytes) -> object:
    # The standard parser is slower, but it accepts the NaN that Python itself writes into other fields.
    if (text := decode_line(line) if len(line) <= _ORJSON_BYTES else decode(line)) is BLANK:
        return BLANK
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        reason = f"{error.msg}: column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise BadRecord(f"this is not one JSON object on one line ({reason})") from None


def _load_line_fast(line: bytes) -> object:
    try:
        return orjson.loads(line) if len(line) <= _ORJSON_BYTES else _load_line(line)
    except orjson.JSONDecodeError:
        return _load_line(line)


def _numbered_records(file: InputFile, keys: Sequence[str]) -> Iterator[tuple[int, object]]:
    number = 0
    with opened(file) as stream:
        values = _Values(io.TextIOWrapper(stream, "utf-8", newline=""))
        try:
            while opening := values.peek():
                for record in values.items() if opening == "[" else _records_in(values.take(), keys):
                    number += 1
                    yield number, record
        except UnicodeDecodeError:
            raise BadFile(0, "this is not UTF-8 text; save the file as UTF-8") from None
        except (ValueError, RecursionError) as error:
            reason = error.msg.removesuffix(" at") if isinstance(error, json.JSONDecodeError) else error
            raise BadFile(number + 1, f"this is not valid JSON ({reason}, on line {values.line}). Mend it") from None


def _is_record(value: Any, keys: Sequence[str]) -> bool:
    """If no field is known, any object is one, unless it has a list under "data" or under its only key."""
    if keys or not isinstance(value, dict):
        return has_fields(value, keys)
    return not any(isinstance(member, list) and (key == "data" or len(value) == 1) for key, member in value.items())


def _records_in(value: Any, keys: Sequence[str]) -> list[Any]:
    """An object is one record, unless it is a table as pandas, `datasets` or an API lays it out."""
    if not isinstance(value, dict) or not value or _is_record(value, keys):
        return [value]
    members = list(value.values())
    if isinstance(value.get("columns"), list) and isinstance(rows := value.get("data"), list):
        return [dict(zip(value["columns"], row, strict=True)) if isinstance(row, list) else row for row in rows]
    if not keys:
        return list(value.get("data", members[0]))
    is_record = partial(has_fields, keys=keys)
    lists = [member for member in members if isinstance(member, list) and any(map(is_record, member))]
    if len(lists) == 1:
        return lists[0]
    if all(isinstance(member, dict) for member in members) and len(members) > 1 and all(map(is_record, members)):
        return members
    if keys[0].partition(".")[0] in value or keys[0] in value:
        if all(isinstance(column, list) and len(column) == len(members[0]) for column in members):
            return [dict(zip(value, row, strict=True)) for row in zip(*members, strict=True)]
        if all(isinstance(column, dict) and all(map(str.isdecimal, column)) for column in members):
            return [{name: column.get(row) for name, column in value.items()} for row in members[0]]
    return [value]


class _Values:
    """Takes JSON values from a stream one at a time, so that an array of any length needs the memory of one item."""

    def __init__(self, stream: io.TextIOBase) -> None:
        self._stream, self._text, self._at, self._lines_dropped = stream, "", 0, 0

    @property
    def line(self) -> int:
        return 1 + self._lines_dropped + self._text.count("\n", 0, self._at)

    def peek(self) -> str:
        """The next character that is not blank, or "" at the end."""
        while True:
            self._at = space.end() if (space := _SPACE.match(self._text, self._at)) else self._at
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def take(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                may_go_on = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if not (may_go_on and self._read_more()):
                    self._at = error.pos
                    raise
            else:
                if end < len(self._text) or not self._read_more():
                    self._at = end
                    return value

    def items(self) -> Iterator[Any]:
        self._at += 1
        while self.peek() != "]":
            yield self.take()
            if (after := self.peek()) == ",":
                self._at += 1
            elif after != "]":
                raise ValueError("a comma is missing" if after else "the file ends inside the array")
        self._at += 1

    def _read_more(self) -> bool:
        pending = len(self._text) - self._at
        check_size(pending, 0)
        if not (more := self._stream.read(max(BUFFER_BYTES, pending // 2))):
            return False
        self._lines_dropped = self.line - 1
        self._text, self._at = self._text[self._at :] + more, 0
        return True
