"""Copies the start of a data file, in whole records, without reading the rest."""

import io
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from marin_data._text.columnar import using_pyarrow
from marin_data._text.compression import COMPRESSIONS
from marin_data._text.listing import compression_of, format_by_name


def copy_head(stream: Any, name: str, size: int, target: Path) -> None:
    """Copies the records in about the first `size` bytes of `stream`. The copy is not compressed as a whole."""
    kind = format_by_name(name)
    if kind == "parquet":
        _copy_row_groups(stream, name, size, target)
    elif kind == "arrow":
        _copy_batches(stream, name, size, target)
    else:
        while not _copy_lines(stream, name, size, target):
            size *= 2


class _Head(io.RawIOBase):
    """Stops at exactly `size` bytes, so that the copy does not depend on how far a decompressor reads ahead."""

    def __init__(self, stream: Any, size: int) -> None:
        self._stream, self._size = stream, size

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        content = self._stream.read(min(len(buffer), self._size - self._stream.tell()))
        buffer[: len(content)] = content
        return len(content)


def _copy_lines(stream: Any, name: str, size: int, target: Path) -> bool:
    """False if `size` is too little for a header and a record."""
    stream.seek(0)
    head, compression = _Head(stream, size), compression_of(name)
    content = COMPRESSIONS[compression](head) if compression else head
    lines = io.BufferedReader(content) if isinstance(content, io.RawIOBase) else content
    records = whole = 0
    with target.open("wb") as output:
        if size >= stream.size:
            output.writelines(lines)
            return True
        with suppress(EOFError):
            for line, ends_record in _with_record_ends(lines, format_by_name(name)):
                output.write(line)
                if ends_record and line.endswith(b"\n"):
                    records, whole = records + 1, output.tell()
        output.truncate(whole)
    return records > 1


def _with_record_ends(lines: Iterable[bytes], kind: str | None) -> Iterator[tuple[bytes, bool]]:
    quotes, is_array = 0, False
    for line in lines:
        if kind == "jsonl":  # JSON in another layout has no place to cut, and so is copied to its end.
            is_array = is_array or line.startswith(b"[")
            yield line, not is_array and line.startswith(b"{") and line.rstrip().endswith(b"}")
        else:
            quotes += 0 if kind == "text" else line.count(b'"')
            yield line, quotes % 2 == 0


def _copy_row_groups(stream: Any, name: str, size: int, target: Path) -> None:
    with using_pyarrow(name, "Parquet") as pyarrow:
        table = pyarrow.parquet.ParquetFile(stream, pre_buffer=False)
        with pyarrow.parquet.ParquetWriter(target, table.schema_arrow, compression="zstd") as writer:
            for number in range(table.num_row_groups):
                writer.write_table(table.read_row_group(number, use_threads=False))
                group = table.metadata.row_group(number)
                size -= sum(group.column(column).total_compressed_size for column in range(group.num_columns))
                if size <= 0:
                    break


def _copy_batches(stream: Any, name: str, size: int, target: Path) -> None:
    compression = compression_of(name)
    content = io.BufferedReader(COMPRESSIONS[compression](stream) if compression else stream)
    if content.peek(6).startswith(b"ARROW1"):  # After this mark and its padding, a file is laid out as a stream.
        content.read(8)
    with using_pyarrow(name, "Arrow") as pyarrow:
        reader = pyarrow.ipc.open_stream(content)
        with pyarrow.ipc.new_stream(str(target), reader.schema) as writer:
            for batch in reader:
                writer.write_batch(batch)
                if (size := size - batch.nbytes) <= 0:
                    break
