"""Reads a compressed file to its end.

A file may hold many streams, as `cat` and parallel compressors write it. Python's file readers for bzip2 and xz take
a damaged later stream for trailing rubbish and stop without an error, so each stream gets its own decompressor here.
"""

import bz2
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

from marin_data._compression import zstd

DAMAGE = (EOFError, gzip.BadGzipFile, zlib.error, zstd.ZstdError, lzma.LZMAError)
_READ_BYTES = 2**16


class _Streams(io.RawIOBase):
    def __init__(self, new_decompressor: Callable[[], Any], file: Any, padding: bytes = b"") -> None:
        self._new_decompressor, self._file, self._padding = new_decompressor, file, padding
        self._decompressor = new_decompressor()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while (block := self._next_block()) is not None:
            if content := self._decompressor.decompress(block, len(buffer)):
                buffer[: len(content)] = content
                return len(content)
        return 0

    def _next_block(self) -> bytes | None:
        """What to give the decompressor next, or None after the last stream."""
        block: bytes = b""
        if self._decompressor.eof:
            block = self._decompressor.unused_data
            while not (block := block.lstrip(self._padding)):
                if not (block := self._file.read(_READ_BYTES)):
                    return None
            self._decompressor = self._new_decompressor()
        elif self._decompressor.needs_input and not (block := self._file.read(_READ_BYTES)):
            raise EOFError("it ends inside a stream")
        return block


# Corpora are often compressed with --long=31, which decoders refuse unless they are told to expect it.
_new_zstd = partial(zstd.ZstdDecompressor, options={zstd.DecompressionParameter.window_log_max: 31})

COMPRESSIONS: dict[str, Callable[[Any], Any]] = {
    ".gz": gzip.open,
    ".zst": partial(_Streams, _new_zstd),
    ".zstd": partial(_Streams, _new_zstd),
    ".bz2": partial(_Streams, bz2.BZ2Decompressor),
    ".xz": partial(_Streams, lzma.LZMADecompressor, padding=b"\0"),
}
_OPENING = re.compile(rb"(?P<gz>\x1f\x8b\x08)|(?P<zst>\x28\xb5\x2f\xfd)|(?P<bz2>BZh\d1AY&SY)|(?P<xz>\xfd7zXZ\0)")


def compression_in(opening: bytes) -> str | None:
    """How a file is compressed, by its first bytes."""
    return f".{match.lastgroup}" if (match := _OPENING.match(opening)) else None
