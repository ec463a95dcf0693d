"""A file's bytes, decompressed by what they start with and not by the file's name."""

import bz2
import io
import lzma
import sys
import zipfile
import zlib
from collections.abc import Callable
from typing import Any

from marin_scaling._errors import ScalingError

_CHUNK = 2**16


def _zstd() -> Any:
    try:
        if sys.version_info >= (3, 14):
            from compression import zstd
        else:
            from backports import zstd
    except ModuleNotFoundError:
        raise ScalingError('A zstd file needs the zstd extra: pip install "./packages/marin-scaling[zstd]"') from None
    return zstd.ZstdDecompressor()


_DECOMPRESSORS: dict[bytes, Callable[[], Any]] = {
    b"\x1f\x8b": lambda: zlib.decompressobj(wbits=31),
    b"BZh": bz2.BZ2Decompressor,
    b"\xfd7zXZ\0": lzma.LZMADecompressor,
    b"\x28\xb5\x2f\xfd": _zstd,
}


def decompressed(data: bytes, limit: int) -> bytes:
    """It stops as soon as it has more than `limit` bytes."""
    new_decompressor = next((new for magic, new in _DECOMPRESSORS.items() if data.startswith(magic)), None)
    try:
        if data.startswith(b"PK\3\4"):
            return _only_member(data, limit)
        return _streams(data, new_decompressor, limit) if new_decompressor else data
    except ScalingError:
        raise
    except Exception as error:  # Each format has error types of its own.
        raise ScalingError(f"The compressed file is damaged ({error}). Copy or export it again.") from None


def _streams(data: bytes, new_decompressor: Callable[[], Any], limit: int) -> bytes:
    # bz2.open and lzma.open take a damaged second stream for the end of the file, and lose its rows in silence.
    output, position, stream = bytearray(), 0, None
    while position < len(data) and len(output) <= limit:
        if stream is None and data[position] == 0:
            position += 1  # Zeros may pad a stream.
            continue
        stream, chunk = stream or new_decompressor(), data[position : position + _CHUNK]
        output += stream.decompress(chunk, limit + 1 - len(output))
        position += len(chunk) - len(stream.unused_data)
        stream = None if stream.eof else stream
    if stream and len(output) <= limit:
        raise EOFError("it is cut short")
    return bytes(output)


def _only_member(data: bytes, limit: int) -> bytes:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        names = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX/")]
        if len(names) != 1:
            raise ScalingError("The file is a workbook or an archive of several files. Save the one table as CSV.")
        return archive.open(names[0]).read(limit + 1)
