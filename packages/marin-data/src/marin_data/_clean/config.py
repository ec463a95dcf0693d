"""What to clean, and what came of it."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal

from marin_data._clean.keep import Keep
from marin_data._clean.output import VALIDATION
from marin_data._errors import DataError, whole_number
from marin_data._storage import as_location
from marin_data._text.source import TextSource


@dataclass(frozen=True)
class CleanConfig:
    """Making one reads nothing."""

    source: TextSource
    """Its held-out documents all pass through, and never decide which training documents stay."""
    output_path: str
    _: KW_ONLY
    dedup: Literal["exact", "near"] | None = None
    keep: Keep | str | None = None
    """A function of a document's text that says whether it stays, or its place, as "FILE.py:NAME"."""
    against: Mapping[str, TextSource | Sequence[str]] = field(default_factory=dict)
    """Corpora and lists of texts, by name. A document that overlaps one of their texts goes."""
    shard_bytes: int = 32 * 2**20

    def __post_init__(self) -> None:
        if not isinstance(self.source, TextSource) or not self.source.train_paths:
            raise DataError(f"The source to clean must be a TextSource with train_paths, not {self.source!r}.")
        if self.dedup not in (None, "exact", "near"):
            raise DataError(f'dedup must be "exact" or "near", not {self.dedup!r}.')
        if not (self.keep is None or isinstance(self.keep, str) or callable(self.keep)):
            raise DataError(f'keep must be a function or "FILE.py:NAME", not {self.keep!r}.')
        if not isinstance(self.against, Mapping):
            raise DataError("against must map names to TextSources or to lists of texts.")
        object.__setattr__(self, "output_path", as_location("output_path", self.output_path))
        object.__setattr__(self, "shard_bytes", whole_number("shard_bytes", self.shard_bytes, 1))

    @property
    def cleaned_source(self) -> TextSource:
        """The result, to tokenize. It has the same held-out documents as `source`, in the same order."""
        return TextSource(
            [self.output_path],
            self.source.text_key,
            validation_paths=[f"{self.output_path.rstrip('/')}/{VALIDATION}"] if self.source.validation_paths else [],
            validation_share=self.source.validation_share,
        )


@dataclass(frozen=True)
class Excerpt:
    file: str
    line: int
    text: str
    """The start of the document."""


@dataclass(frozen=True)
class Dropped:
    reason: str
    document: Excerpt
    copy_of: Excerpt | None


@dataclass(frozen=True)
class Cleaned:
    """The counts and samples are of training documents."""

    documents: int
    kept: int
    dropped: dict[str, int]
    """By reason: "exact", "near", "filter" and "against"."""
    skipped: dict[str, int]
    """Records that gave no document: "bad" and "empty"."""
    samples: tuple[Dropped, ...]
    held_out_dropped: tuple[int, ...]
    """The indices of the held-out documents that would have gone too, for `validation_set`'s `leave_out`."""
