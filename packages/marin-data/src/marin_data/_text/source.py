"""A corpus as a value, and a quick look at it."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from itertools import islice
from typing import get_args

from marin_data._errors import DataError, quoted, without_secrets
from marin_data._storage import as_location
from marin_data._text.documents import Parsing, PieceReader
from marin_data._text.listing import find_files, stem_of
from marin_data._text.records import POINTER_SIZES, Format, InputFile

_RECORDS_CHECKED = 20
_BYTES_CHECKED = 2**20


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
    template: str | None = None
    separator: str | None = None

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
        for name, kind in [("text_key", str), ("template", str | None), ("separator", str | None)]:
            if not isinstance(getattr(self, name), kind):
                raise DataError(f"{name} must be a string, not {getattr(self, name)!r}.")
        if self.template is not None and self.text_key != TextSource.text_key:
            raise DataError("A template names its own fields, so text_key has no effect. Leave one of them out.")
        _ = parsing_of(self).fields


@dataclass(frozen=True)
class TextFiles:
    """What `check_text` found."""

    train: tuple[str, ...]
    validation: tuple[str, ...]
    bytes: int
    """The size of both, as stored."""
    passed_over: tuple[str, ...]
    """The files and folders beside them that are not data."""
    warnings: tuple[str, ...] = ()
    """About files that are left out by their names, or are read but may not have been meant."""
    first_document: str = field(default="", repr=False)


@dataclass(frozen=True)
class Inputs:
    train: list[InputFile]
    validation: list[InputFile]
    passed_over: list[str]
    warnings: list[str]


def parsing_of(source: TextSource) -> Parsing:
    return Parsing(source.text_key, source.template, source.separator, bool(source.skip_bad_records))


def check_text(source: TextSource) -> TextFiles:
    """Lists the files and reads the first records of a few, raising the errors that tokenizing them would."""
    inputs = find_inputs(source)
    files = inputs.train + inputs.validation
    one_of_each_kind = {(file.format, file.compression): file for file in reversed(files)}.values()
    may_be_pointers = [file for file in files if file.size in POINTER_SIZES][:_RECORDS_CHECKED]
    ends = [*inputs.train[:1], *one_of_each_kind, *inputs.train[-1:], *inputs.validation[:1], *may_be_pointers]
    checked = {file.location: file for file in ends}.values()
    documents = [text for file in checked for text in _first_documents(file, parsing_of(source))]
    if not documents and sum(file.size for file in checked) == sum(file.size for file in files):
        raise no_documents(source, files)
    return TextFiles(
        train=tuple(without_secrets(file.location) for file in inputs.train),
        validation=tuple(without_secrets(file.location) for file in inputs.validation),
        bytes=sum(file.size for file in files),
        passed_over=tuple(map(without_secrets, inputs.passed_over)),
        warnings=tuple(map(without_secrets, inputs.warnings)),
        first_document=documents[0] if documents else "",
    )


def find_inputs(
    source: TextSource, is_output: Callable[[str], bool] = lambda location: False, every_file: bool = False
) -> Inputs:
    """With `every_file`, test files and copies are among the training files too."""
    validation = find_files(source.validation_paths, source.format, is_output, every_split=True)
    found = find_files(source.train_paths, source.format, is_output, every_split=every_file)
    held_out = {file.location for file in validation.files}
    train = [file for file in found.files if file.location not in held_out]
    if source.train_paths and not train:
        raise DataError(
            "Every training file is also a validation file, which leaves nothing to train on. "
            "Name no validation files, and a share of the documents is held out."
        )
    if not every_file:
        _refuse_copies(train, parsing_of(source))
    named = held_out | {file.location for file in train}
    warnings = _warnings(train, [location for location in found.other_splits if location not in named])
    return Inputs(train, validation.files, found.passed_over + validation.passed_over, list(warnings))


def _warnings(files: Sequence[InputFile], other_splits: Sequence[str]) -> Iterator[str]:
    if other_splits:
        yield f"Left out, as test or validation files: {quoted(other_splits, 3)}. To train on one, give its own path."
    texts = [file.location for file in files if file.format == "text"]
    if 0 < len(texts) < len(files):
        yield f"Beside files of records, each of {quoted(texts, 3)} is read as one document."
    if empty := [file.location for file in files if not file.size]:
        yield f"There is nothing in {quoted(empty, 3)}."


def _refuse_copies(files: Sequence[InputFile], parsing: Parsing) -> None:
    """Files whose names differ only in their suffixes, and that begin with the same documents, are copies."""
    by_stem = defaultdict(list)
    for file in files:
        by_stem[stem_of(file.location)].append(file)
    for namesakes in islice((group for group in by_stem.values() if len(group) > 1), _RECORDS_CHECKED):
        seen: dict[tuple[int, ...], InputFile] = {}
        for file in namesakes[:_RECORDS_CHECKED]:
            opening = tuple(document.hash for document in islice(PieceReader(file.whole(), parsing), _RECORDS_CHECKED))
            if opening and (first := seen.setdefault(opening, file)) is not file:
                raise DataError(
                    f"{first.location} and {file.location} begin with the same documents, which would be trained on "
                    "twice. Choose one kind of file with a glob."
                )


def no_documents(source: TextSource, files: Sequence[InputFile]) -> DataError:
    """The error for a source that gave nothing, with the fault of its first record if that was skipped."""
    reason = "It holds only empty text."
    try:
        for file in files[:_RECORDS_CHECKED]:
            _first_documents(file, replace(parsing_of(source), skip_bad_records=False))
    except DataError as error:
        reason = str(error)
    return DataError(f"There is no document in {', '.join([*source.train_paths, *source.validation_paths])}. {reason}")


def _first_documents(file: InputFile, parsing: Parsing) -> list[str]:
    """Where bad records may be skipped, some of the first thousand must be good."""
    texts, size = [], 0
    for document in islice(PieceReader(file.whole(), parsing, is_trial=True), _RECORDS_CHECKED):
        texts.append(document.text)
        if (size := size + document.size) > _BYTES_CHECKED:
            break
    return texts
