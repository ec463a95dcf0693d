"""A tokenizer, for text outside a cache."""

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from marin_data._errors import DataError
from marin_data._storage import as_location
from marin_data._tokenizer.encoder import decoder_for, encoder_for
from marin_data._tokenizer.files import SPEC_FILE, Tokenizer


class TextEncoder:
    """Encodes text as `tokenize` does, but adds no separators. Text that quotes a special token stays text."""

    def __init__(self, tokenizer: str | os.PathLike[str], eos_token: str | None = None) -> None:
        self._tokenizer = Tokenizer.load(as_location("tokenizer", tokenizer))
        self.identity: str = self._tokenizer.identity
        """A hash of whatever decides the ids. It equals the `tokenizer_identity` of a cache built with it."""
        self.vocab_size: int = self._tokenizer.vocab_size
        self.eos_id: int | None = self._tokenizer.separator("eos", eos_token) if eos_token else self._declared("eos")
        """That of `eos_token`, or else the one that the tokenizer's files name, if they do."""
        self.bos_id: int | None = self._declared("bos")

    def encode(self, texts: Sequence[str]) -> list[NDArray[np.int32]]:
        if isinstance(texts, str):
            raise DataError("encode takes a list of texts, not one text.")
        encoder = encoder_for(self._tokenizer.files[SPEC_FILE], () if self.eos_id is None else (self.eos_id,))
        return [ids.astype(np.int32) for ids in encoder.encode(list(texts))]

    def decode(self, ids: ArrayLike) -> str:
        return decoder_for(self._tokenizer.files[SPEC_FILE])(np.asarray(ids).tolist())

    def _declared(self, role: Literal["bos", "eos"]) -> int | None:
        with suppress(DataError):
            return self._tokenizer.separator(role, None)
        return None
