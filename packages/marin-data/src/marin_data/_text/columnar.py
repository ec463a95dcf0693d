"""Parquet, and Arrow as `datasets` saves it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from marin_data._errors import DataError, missing_extra
from marin_data._text.records import (
    BUFFER_BYTES,
    POINTER_SIZES,
    InputFile,
    Piece,
    Records,
    Wanted,
    is_compressed,
    opened,
    refuse_pointer,
)

_BATCH_ROWS = 256
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


def parquet_records(piece: Piece, wanted: Wanted) -> Records:
    return Records(enumerate(_parquet_rows(piece, wanted), 1), _as_is, "row")


def arrow_records(piece: Piece, wanted: Wanted) -> Records:
    return Records(enumerate(_arrow_rows(piece.file, wanted), 1), _as_is, "row")


def _as_is(row: dict[str, Any]) -> dict[str, Any]:
    return row


def row_groups(file: InputFile) -> list[Any]:
    with _parquet(file) as table:
        return [table.metadata.row_group(group) for group in range(table.num_row_groups)]


def _parquet_rows(piece: Piece, wanted: Wanted) -> Iterator[dict[str, Any]]:
    with _parquet(piece.file) as table:
        leaves = {table.schema.column(number).path for number in range(len(table.schema))}
        columns = _columns(piece.file, table.schema_arrow, wanted)
        if not wanted.other_fields and leaves.issuperset(wanted.keys):
            columns = list(wanted.keys)  # A nested field is read without its siblings, which may be large.
        for group in range(table.num_row_groups)[piece.start : piece.stop]:
            for batch in table.iter_batches(_BATCH_ROWS, row_groups=[group], columns=columns, use_threads=False):
                yield from _rows(batch)


def _arrow_rows(file: InputFile, wanted: Wanted) -> Iterator[dict[str, Any]]:
    with using_pyarrow(file.location, "Arrow") as pyarrow, opened(file) as stream:
        if stream.peek(6).startswith(b"ARROW1"):
            reader = pyarrow.ipc.open_file(stream)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = reader = pyarrow.ipc.open_stream(stream)
            # pyarrow accepts a stream that stops between two batches, as that of a killed writer does.
            if not is_compressed(file) and file.fs.cat_file(file.path, file.size - 8, file.size) != _END_OF_STREAM:
                raise DataError(f"{file.location} is cut short. Fetch it again.")
        columns = _columns(file, reader.schema, wanted)
        for batch in batches:
            (chosen := batch.select(columns)).validate(full=True)
            for start in range(0, len(batch), _BATCH_ROWS):
                yield from _rows(chosen.slice(start, _BATCH_ROWS))


def _rows(batch: Any) -> list[dict[str, Any]]:
    if batch.num_columns > 1:
        return list(batch.to_pylist())
    name = batch.schema.names[0]
    return [{name: value} for value in batch.column(0).to_pylist()]


def _columns(file: InputFile, schema: Any, wanted: Wanted) -> list[str]:
    """The top-level columns to read."""
    columns = {key if key in schema.names else key.partition(".")[0]: key for key in wanted.keys}
    if wanted.other_fields:
        columns = {name: name for name in schema.names} | columns
    for column, key in columns.items():
        if column not in schema.names:
            names = [leaf.name for field in schema for leaf in field.flatten()]
            raise DataError(f'{file.location} has no column "{key}". {wanted.advice(names)}.')
        if schema.names.count(column) > 1:
            raise DataError(f'{file.location} has several columns named "{column}". Rename all but one.')
    return list(columns)


@contextmanager
def _parquet(file: InputFile) -> Iterator[Any]:
    # In a name like part.parquet.gz, the last suffix tells how the columns inside are compressed.
    if file.size in POINTER_SIZES:
        refuse_pointer(file, file.fs.cat_file(file.path))
    with using_pyarrow(file.location, "Parquet") as pyarrow, file.fs.open(file.path, "rb") as stream:
        yield pyarrow.parquet.ParquetFile(
            stream, buffer_size=BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
        )


@contextmanager
def using_pyarrow(location: str, kind: str) -> Iterator[Any]:
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise missing_extra(f"Reading {location}", "parquet") from error
    try:
        yield pyarrow
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise DataError(f"Cannot read {location} as {kind}: {error}") from None
