"""A bounded, seeded sample of a corpus's text, for which only a bounded part of it is read."""

import heapq
from collections.abc import Callable, Iterator, Sequence

import xxhash

from marin_data._hashing import hash_to_int
from marin_data._text.cutting import cut
from marin_data._text.documents import Document, Parsing, PieceReader
from marin_data._text.records import InputFile, Piece

_MOST_PIECES = 2**16
_FEWEST_FILES = 256
_FEWEST_PIECES = 32
_PIECE_BYTES = 2**20
_PASSAGE_CHARACTERS = 2**13
_READ_FACTOR = 4  # Reading more than is kept spreads the sample through files that can be read only from the start.


def sample_text(
    files: Sequence[InputFile], parsing: Parsing, is_wanted: Callable[[Document], bool], size: int, seed: int
) -> list[bytes]:
    """Passages of about `size` bytes in all, or all that there are, in a random order."""
    pieces = _choose_pieces(files, parsing, _READ_FACTOR * size, seed)
    stored = max(1, sum(piece.size for piece in pieces))
    kept: list[tuple[int, bytes]] = []
    kept_bytes = 0
    for piece in pieces:
        allowance = max(_PIECE_BYTES, 2 * _READ_FACTOR * size * piece.size // stored)
        for passage in _passages(PieceReader(piece, parsing), is_wanted, allowance):
            heapq.heappush(kept, (xxhash.xxh3_64_intdigest(passage, seed), passage))
            kept_bytes += len(passage)
            while kept_bytes - len(kept[0][1]) >= size:
                kept_bytes -= len(heapq.heappop(kept)[1])
    return [passage for _, passage in sorted(kept, reverse=True)]


def _choose_pieces(files: Sequence[InputFile], parsing: Parsing, size: int, seed: int) -> list[Piece]:
    files = sorted(files, key=lambda file: hash_to_int([seed, file.name]))
    files = files[: _count_to_reach([file.size for file in files], size, _FEWEST_FILES)]
    piece_bytes = max(_PIECE_BYTES, sum(file.size for file in files) // _MOST_PIECES)
    pieces = [piece for file in files for piece in cut(file, piece_bytes, parsing)]
    pieces.sort(key=lambda piece: hash_to_int([seed, piece.file.name, piece.start]))
    return pieces[: _count_to_reach([piece.size for piece in pieces], size, _FEWEST_PIECES)]


def _count_to_reach(sizes: list[int], total: int, fewest: int) -> int:
    for count, size in enumerate(sizes, 1):
        if (total := total - size) <= 0 and count >= fewest:
            return count
    return len(sizes)


def _passages(reader: PieceReader, is_wanted: Callable[[Document], bool], allowance: int) -> Iterator[bytes]:
    for document in reader:
        if is_wanted(document):
            for start in range(0, len(document.text), _PASSAGE_CHARACTERS):
                yield document.text[start : start + _PASSAGE_CHARACTERS].encode()
        if (allowance := allowance - document.size) <= 0:
            return
