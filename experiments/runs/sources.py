"""Where text and tokenizers come from. Each class is one table of a ladder file, with the same keys."""

import glob
from typing import Annotated, Literal, Self

from marin_data import TextSource
from pydantic import Field, model_validator

from experiments.offline import byte_tokenizer
from experiments.runs.cleaning import CleanKey
from experiments.tables import Count, Location, Positive, Share, Table, Text, Version, Weight, matching

HubName = Annotated[str, matching(r"[\w.-]+/[\w.-]+", "expected a Hub name like OWNER/NAME")]
_HOW_TO_READ = {"text_key", "format", "template", "separator", "skip_bad_records", "validation_share"}
_OF_A_HUB_SOURCE = {"subset", "split", "revision", "max_bytes"}


class Source(Table):
    path: Location | None = None
    hub: HubName | None = None
    installed: Literal["numpy/docs", "numpy/code", "scipy/docs", "scipy/code", "jax/docs", "jax/code"] | None = None
    version: Version = "1"
    weight: Weight | None = None

    files: Text | None = None
    subset: Text | None = None
    split: Text = "train"
    revision: Text | None = None
    max_bytes: Count | None = None

    format: Literal["jsonl", "json", "parquet", "arrow", "csv", "tsv", "text", "lines"] | None = None
    text_key: str = "text"
    template: Text | None = None
    separator: Text | None = None
    skip_bad_records: bool = False
    shard_bytes: Count | None = None
    validation_path: Location | None = None
    validation_share: Annotated[float, Field(ge=0, lt=1)] | None = None
    clean: CleanKey = None

    unique_tokens: Count | None = None
    max_epochs: Positive | None = None
    min_share: Share | None = None
    max_share: Share | None = None

    def text(self, location: str, held_out: str | None) -> TextSource:
        """Which documents these are, given where the source's files lie."""
        within = f"{self.installed.partition('/')[2]}.jsonl" if self.installed else self.files
        within = None if self.hub else within  # Only those files were fetched.
        return TextSource(
            [f"{glob.escape(location)}/{within}" if within else location],
            validation_paths=[held_out] if held_out else [],
            **self.model_dump(include=_HOW_TO_READ, exclude_none=True),
        )

    @model_validator(mode="after")
    def _has_one_origin(self) -> Self:
        given = self.model_fields_set
        if sum(origin is not None for origin in (self.path, self.hub, self.installed)) != 1:
            raise ValueError("give one of `path`, `hub` and `installed`")
        if self.installed and (keys := sorted(given & {"version", "files", *_HOW_TO_READ} - {"validation_share"})):
            raise ValueError(f"the package of an installed source decides `{keys[0]}`, so remove that key")
        if not self.hub and (keys := sorted(given & _OF_A_HUB_SOURCE)):
            raise ValueError(f"`{keys[0]}` is for a `hub` data set. `files` and `unique_tokens` narrow other sources")
        if self.validation_path and self.validation_share:
            raise ValueError("give `validation_path` or `validation_share`, not both")
        return self


class Tokenizer(Table):
    path: Location | None = None
    hub: HubName | None = None
    train: Count | None = None
    version: Version = "1"
    eos_token: str | None = None
    add_bos: bool = False
    vocab_size: Count | None = None

    @property
    def own_size(self) -> int | None:
        """The size of a tokenizer that the toolkit makes."""
        return None if self.path or self.hub else self.train or byte_tokenizer.VOCAB_SIZE

    @model_validator(mode="after")
    def _has_one_origin(self) -> Self:
        if sum(origin is not None for origin in (self.path, self.hub, self.train)) > 1:
            raise ValueError("give only one of `path`, `hub` and `train`")
        if self.train and self.train < byte_tokenizer.VOCAB_SIZE:
            raise ValueError(f"`train` must be at least {byte_tokenizer.VOCAB_SIZE}, for the bytes and the markers")
        if self.own_size and self.vocab_size and self.vocab_size < self.own_size:
            raise ValueError(f"`vocab_size` must be at least the tokenizer's {self.own_size}")
        return self
