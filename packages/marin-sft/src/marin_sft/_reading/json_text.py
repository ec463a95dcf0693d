"""JSON as text: one value, or a document of any size that is parsed a row at a time."""

import codecs
import json
import re
from collections.abc import Iterator
from itertools import count
from typing import IO, Any

from marin_sft._errors import ChatError

MAX_ROW_BYTES = 2**28
NOT_UTF8 = "this is not UTF-8 text; the file must be Parquet, or JSONL or JSON in UTF-8, plain or as gz, zst, xz or bz2"
_CHUNK_BYTES = 2**20
# An error this near the end of what has been read may only be a word, a number or an escape that is cut short.
_LONGEST_WORD = 16
_NOT_WHITESPACE = re.compile(r"[^ \t\r\n]")
_DECODER = json.JSONDecoder()


def parse_json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ChatError(_not_json(error, getattr(error, "colno", 1))) from None


class JsonDocument:
    """Rows, or arrays of rows, one after another. Only the row being parsed is held in memory.

    ijson would give no line numbers, and would silently turn half of a surrogate pair into "?".
    """

    def __init__(self, start: bytes, rest: IO[bytes], name: str, first_line: int) -> None:
        self._rest, self._name = rest, name
        self._decoder = codecs.getincrementaldecoder("utf-8-sig")()
        self._text, self._position = "", 0
        self._line, self._column, self._counted_to = first_line, 1, 0
        self._append(start)

    def rows(self) -> Iterator[tuple[str, Any]]:
        """Each row's place and value."""
        numbers = count(1)
        while self._peek():
            if not self._skip("["):
                yield self._row(next(numbers))
                continue
            while not self._skip("]"):
                yield self._row(next(numbers))
                if not self._skip(",") and self._peek() != "]":
                    raise ChatError(f'{self._place(self._position)}: this is not valid JSON (expecting "," or "]")')

    def _row(self, number: int) -> tuple[str, Any]:
        place = f"{self._place(self._position)} (row {number})"
        while True:
            try:
                value, self._position = _DECODER.raw_decode(self._text, self._position)
                return place, value
            except (ValueError, RecursionError) as error:
                position, held = getattr(error, "pos", self._position), len(self._text) - self._position
                is_cut = "Unterminated" in str(error) or position >= len(self._text) - _LONGEST_WORD
                if is_cut and held > MAX_ROW_BYTES:
                    raise ChatError(f"{place}: the row is longer than the limit of {MAX_ROW_BYTES:,} bytes") from None
                # Doubling keeps the time linear in the length of the row.
                if not is_cut or not (more := self._rest.read(max(_CHUNK_BYTES, min(held, MAX_ROW_BYTES - held)))):
                    raise ChatError(f"{self._place(position)}: {_not_json(error, self._column)}") from None
            self._append(more)

    def _peek(self) -> str:
        while not (found := _NOT_WHITESPACE.search(self._text, self._position)):
            self._position = len(self._text)
            self._append(more := self._rest.read(_CHUNK_BYTES), is_last=not more)
            if not more:
                return ""
        self._position = found.start()
        return found[0]

    def _skip(self, character: str) -> bool:
        found = self._peek() == character
        self._position += found
        return found

    def _append(self, data: bytes, is_last: bool = False) -> None:
        """Also forgets what has been parsed."""
        self._place(self._position)
        try:
            self._text = self._text[self._position :] + self._decoder.decode(data, is_last)
        except UnicodeDecodeError as error:
            self._line += error.object.count(b"\n", 0, error.start)
            raise ChatError(f"{self._place(len(self._text))}: {NOT_UTF8}") from None
        self._position = self._counted_to = 0

    def _place(self, position: int) -> str:
        newline = self._text.rfind("\n", self._counted_to, position)
        self._line += self._text.count("\n", self._counted_to, position)
        self._column = position - newline if newline >= 0 else self._column + position - self._counted_to
        self._counted_to = position
        return f"{self._name}, line {self._line}"


def _not_json(error: Exception, column: int) -> str:
    if isinstance(error, RecursionError):
        return "this JSON is nested too deeply"
    if isinstance(error, json.JSONDecodeError):
        return f"this is not valid JSON ({error.msg.removesuffix(' at')} at column {column})"
    return f"this is not valid JSON ({error})"
