"""Plain text, where a document is a file, a line, or what stands between two separators."""

import re
from collections.abc import Iterator
from functools import partial

from marin_data._text.records import (
    BUFFER_BYTES,
    MAX_DOCUMENT_BYTES,
    BadFile,
    InputFile,
    Piece,
    Records,
    check_size,
    decode_line,
    decode_text,
    lines_of,
    opened,
)

_END_MARKERS = (b"<|endoftext|>", b"<|end_of_text|>", b"</s>", b"<eos>")
_URL = re.compile(rb"(?:https?|ftp|s3|gs|hf)://\S+")


def text_records(piece: Piece, separator: str | None) -> Records:
    if separator:
        return Records(_between(piece.file, separator.encode()), decode_text, "line")
    return Records(_whole_file(piece.file, separator), decode_text, None)


def line_records(piece: Piece, separator: str | None) -> Records:
    return Records(lines_of(piece) if separator is not None else _unmarked_lines(piece), decode_line, "line")


def _whole_file(file: InputFile, separator: str | None) -> Iterator[tuple[int, bytes]]:
    with opened(file) as stream:
        if separator is None:  # First, since a file of many documents is likely to be over the limit too.
            _refuse_urls(head := stream.peek(1))
            if file.size > BUFFER_BYTES or file.compression:
                _refuse_markers(head)
        check_size(file.size, 1)
        content = stream.read(file.size)
        if stream.peek(1):  # It is compressed.
            content += stream.read(MAX_DOCUMENT_BYTES + 1)
    check_size(len(content), 1)
    if separator is None:
        _refuse_markers(content)
    yield 1, content


def _refuse_urls(head: bytes) -> None:
    words = head[:4096].split(maxsplit=10)[:10]
    if len(words) > 1 and all(map(_URL.fullmatch, words)):
        advice = 'Fetch the files that it names, or leave it out. To keep it as text, set `separator` to ""'
        raise BadFile(0, f"this is a list of URLs, not text. {advice}")


def _refuse_markers(content: bytes) -> None:
    """Text may quote a marker, but does not give it a line of its own, or end one line after another with it."""
    for marker in _END_MARKERS:
        if marker in content:
            pattern = re.escape(marker)
            is_alone = re.search(rb"(?m)^[ \t]*%b[ \t\r]*$" % pattern, content)
            is_repeated = marker.startswith(b"<|") and len(re.findall(rb"(?m)%b(?:[ \r]*$|\w)" % pattern, content)) > 1
            if is_alone or is_repeated:
                raise _unexpected(marker, 1, "")


def _unmarked_lines(piece: Piece) -> Iterator[tuple[int, bytes]]:
    if not piece.start:
        with opened(piece.file) as stream:
            _refuse_urls(stream.peek(1))
    for number, line in lines_of(piece):
        if line.startswith(b"<") and line.strip() in _END_MARKERS:
            raise _unexpected(line.strip(), number, ' and set `format` to "text"')
        yield number, line


def _unexpected(marker: bytes, number: int, also: str) -> BadFile:
    return BadFile(
        number,
        f'{marker.decode()} seems to separate documents here. To split at it, set `separator` to "{marker.decode()}"'
        f'{also}. To keep it as text, set `separator` to ""',
    )


def _between(file: InputFile, separator: bytes) -> Iterator[tuple[int, bytes]]:
    line, pending = 1, bytearray()
    with opened(file) as stream:
        for block in iter(partial(stream.read, BUFFER_BYTES), b""):
            if block.endswith(b"\r") and stream.peek(1).startswith(b"\n"):
                block += stream.read(1)
            searched = max(0, len(pending) - len(separator))
            pending += block.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
            if pending.find(separator, searched) >= 0:
                *documents, pending = pending.split(separator)
                for document in documents:
                    yield _trimmed(line, document)
                    line += document.count(b"\n") + separator.count(b"\n")
            check_size(len(pending), line)
    yield _trimmed(line, pending)


def _trimmed(line: int, document: bytearray) -> tuple[int, bytes]:
    return line + len(document) - len(document.lstrip(b"\n")), bytes(document)
