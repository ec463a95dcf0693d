"""Groups and cuts the input files into shards, by their sizes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from marin_data._hashing import hash_json
from marin_data._text.columnar import row_groups
from marin_data._text.documents import Parsing
from marin_data._text.json_text import holds_json_lines
from marin_data._text.records import InputFile, Piece, is_compressed
from marin_data._text.source import Inputs

_FILES_PER_SHARD = 4096

Role = Literal["train", "validation"]


@dataclass(frozen=True)
class Shard:
    role: Role
    """Whether its files came from `train_paths` or `validation_paths`."""
    pieces: tuple[Piece, ...]

    def describe(self) -> object:
        """All that decides what the shard holds, short of the files' content and wherever they are."""
        return [self.role, [[p.file.name, p.file.size, p.file.format, p.start, p.stop] for p in self.pieces]]


def plan_shards(inputs: Inputs, shard_bytes: int, parsing: Parsing) -> list[Shard]:
    train = _shards("train", inputs.train, shard_bytes, parsing)
    return train + _shards("validation", inputs.validation, shard_bytes, parsing)


def hash_of_plan(shards: Sequence[Shard]) -> str:
    return hash_json([shard.describe() for shard in shards])


def _shards(role: Role, files: Sequence[InputFile], shard_bytes: int, parsing: Parsing) -> list[Shard]:
    groups: list[list[Piece]] = []
    room = -1
    for file in files:
        for piece in cut(file, shard_bytes, parsing):
            if piece.size > room or len(groups[-1]) == _FILES_PER_SHARD:
                groups.append([])
                room = shard_bytes
            groups[-1].append(piece)
            room -= piece.size
    return [Shard(role, tuple(group)) for group in groups]


def cut(file: InputFile, piece_bytes: int, parsing: Parsing) -> Iterator[Piece]:
    """Only Parquet and uncompressed files of lines can be read from the middle. Any other file is one piece."""
    if file.size <= piece_bytes or is_compressed(file):
        yield file.whole()
    elif file.format == "parquet":
        piece = Piece(file, 0, None, 0)
        for number, group in enumerate(row_groups(file)):
            if piece.size and piece.size + group.total_byte_size > piece_bytes:
                yield replace(piece, stop=number)
                piece = Piece(file, number, None, 0)
            piece = replace(piece, size=piece.size + group.total_byte_size)
        yield piece
    elif file.format == "lines" or (file.format == "jsonl" and holds_json_lines(file, parsing.fields.keys)):
        for start in range(0, file.size, piece_bytes):
            stop = min(start + piece_bytes, file.size)
            yield Piece(file, start, stop, stop - start)
    else:
        yield file.whole()
