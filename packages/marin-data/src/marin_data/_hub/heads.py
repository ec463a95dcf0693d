"""Copies the start of a data file, in whole records, without reading the rest."""

import io
from pathlib import Path
from typing import Any

from marin_data._errors import missing_extra
from marin_data._text.compression import COMPRESSIONS
from marin_data._text.listing import compression_of, format_by_name


def can_cut(name: str) -> bool:
    kind = format_by_name(name)
    return kind == "jsonl" or (kind == "parquet" and not compression_of(name))


def copy_head(stream: Any, name: str, size: int, target: Path) -> None:
    """Copies the records in about the first `size` bytes of `stream`. Lines are written uncompressed."""
    if format_by_name(name) == "parquet":
        _copy_row_groups(stream, name, size, target)
        return
    compression = compression_of(name)
    lines = io.BufferedReader(COMPRESSIONS[compression](stream) if compression else stream)
    with target.open("wb") as output:
        for line in lines:
            output.write(line)
            # JSON in another layout has no line that is a whole object, and so is copied to its end.
            is_record = line.startswith(b"{") and line.rstrip().endswith(b"}")
            if is_record and (stream.tell() if compression else output.tell()) >= size:
                break


def _copy_row_groups(stream: Any, name: str, size: int, target: Path) -> None:
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise missing_extra(f"Reading {name}", "parquet") from error
    table = pyarrow.parquet.ParquetFile(stream, pre_buffer=False)
    with pyarrow.parquet.ParquetWriter(target, table.schema_arrow, compression="zstd") as writer:
        for number in range(table.num_row_groups):
            writer.write_table(table.read_row_group(number, use_threads=False))
            group = table.metadata.row_group(number)
            size -= sum(group.column(column).total_compressed_size for column in range(group.num_columns))
            if size <= 0:
                break
