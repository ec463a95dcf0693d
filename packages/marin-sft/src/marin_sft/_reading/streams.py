"""A file's bytes, decompressed if its first bytes say so."""

import bz2
import gzip
import io
import lzma
import sys
import zlib
from collections.abc import Callable
from typing import IO, Any

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

STREAM_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError)
_BUFFER_BYTES = 2**20
# The second is a frame that holds no data, with which pzstd starts a file.
_ZSTD_MAGIC = (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")
_LONG_WINDOWS: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}


def decompressed(file: IO[bytes]) -> io.BufferedReader:
    stream = _buffered(file.read)
    start = stream.peek()
    if start.startswith(b"\x1f\x8b"):
        return _buffered(gzip.GzipFile(fileobj=stream).read)
    if start.startswith(_ZSTD_MAGIC):
        return _buffered(zstd.ZstdFile(stream, options=_LONG_WINDOWS).read)
    if start.startswith(b"\xfd7zXZ"):
        return _buffered(_EveryStream(stream, lzma.LZMADecompressor).read)
    if start.startswith(b"BZh"):
        return _buffered(_EveryStream(stream, bz2.BZ2Decompressor).read)
    return stream


def _buffered(read: Callable[[int], bytes]) -> io.BufferedReader:
    return io.BufferedReader(_Borrowed(read), _BUFFER_BYTES)


class _Borrowed(io.RawIOBase):
    """Lets a caller's file be buffered, whatever its class, without being closed."""

    def __init__(self, read: Callable[[int], bytes]) -> None:
        self._read = read

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._read(len(buffer))
        if isinstance(data, str):
            raise OSError('it is open as text; open it with mode "rb"')
        buffer[: len(data)] = data
        return len(data)


class _EveryStream:
    """`lzma.open` and `bz2.open` take a later stream that is padded or damaged for the end of the file."""

    def __init__(self, file: IO[bytes], new_decoder: Callable[[], Any]) -> None:
        self._file, self._new_decoder, self._decoder = file, new_decoder, new_decoder()

    def read(self, size: int) -> bytes:
        while True:
            if self._decoder.eof:
                if not (packed := self._next_stream()):
                    return b""
                self._decoder = self._new_decoder()
            elif not self._decoder.needs_input:
                packed = b""
            elif not (packed := self._file.read(_BUFFER_BYTES)):
                raise EOFError("it ends in the middle of its compressed data")
            if data := self._decoder.decompress(packed, size):
                return bytes(data)

    def _next_stream(self) -> bytes:
        start: bytes = self._decoder.unused_data.lstrip(b"\0")
        while not start and (more := self._file.read(_BUFFER_BYTES)):
            start = more.lstrip(b"\0")
        return start
