"""A corpus as a value, and a quick look at it."""

import os
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import islice
from typing import get_args

from marin_data._errors import DataError
from marin_data._storage import as_location
from marin_data._text.documents import Format, InputFile, Piece, PieceReader
from marin_data._text.inputs import find_files


@dataclass(frozen=True)
class TextSource:
    """Which documents a corpus holds. Each setting is the one of that name in `TokenizeConfig`."""

    train_paths: Sequence[str]
    text_key: str = "text"
    _: KW_ONLY
    validation_paths: Sequence[str] = ()
    validation_share: float = 0.01
    format: Format | None = None
    skip_bad_records: bool = False

    def __post_init__(self) -> None:
        for name in ("train_paths", "validation_paths"):
            paths = getattr(self, name)
            if isinstance(paths, set | frozenset):
                paths = sorted(paths)
            paths = [paths] if isinstance(paths, str | os.PathLike) else paths
            object.__setattr__(self, name, tuple(as_location(f"Each of {name}", path) for path in paths))
        if not self.train_paths and not self.validation_paths:
            raise DataError("There is nothing to tokenize: train_paths and validation_paths are both empty.")
        if not isinstance(self.validation_share, int | float) or not 0 <= self.validation_share < 1:
            raise DataError(f"validation_share must be at least 0 and below 1, not {self.validation_share!r}.")
        if self.format not in (None, *get_args(Format)):
            raise DataError(f"format must be one of {', '.join(get_args(Format))}, not {self.format!r}.")
        object.__setattr__(self, "validation_share", float(self.validation_share))


@dataclass(frozen=True)
class TextFiles:
    """What `check_text` found."""

    train: tuple[str, ...]
    validation: tuple[str, ...]
    bytes: int
    """The size of both, as stored."""
    passed_over: tuple[str, ...]
    """The files and folders beside them that are not data."""


def check_text(source: TextSource) -> TextFiles:
    """Lists the files and reads the first records of a few, raising the errors that tokenizing them would."""
    train, validation = input_files(source)
    for file in [*train[:1], *train[-1:], *validation[:1]]:
        list(islice(PieceReader(Piece(file, 0, None, file.size), source.text_key, source.skip_bad_records), 20))
    size = sum(file.size for file in train + validation)
    return TextFiles(tuple(f.location for f in train), tuple(f.location for f in validation), size, ())


def input_files(source: TextSource, cache: str | None = None) -> tuple[list[InputFile], list[InputFile]]:
    """The training files and the validation files, without those inside the folder `cache`."""
    validation = find_files(source.validation_paths, source.format, cache)
    held_out = {file.location for file in validation}
    train = [file for file in find_files(source.train_paths, source.format, cache) if file.location not in held_out]
    if source.train_paths and not train:
        raise DataError(
            "Every file of train_paths is also in validation_paths, which leaves nothing to train on. "
            "Leave validation_paths out, and a share of the documents is held out."
        )
    return train, validation
