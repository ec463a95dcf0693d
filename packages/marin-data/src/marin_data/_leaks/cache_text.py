"""A cache's documents as text again. Looking ids up in a table is many times faster than the tokenizer's decoder."""

import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from marin_data._cache.finished import Cache
from marin_data._cache.layout import Part
from marin_data._tokenizer.identity import Json, is_byte_level

_SLICE_TOKENS = 2**16

# A byte-level vocabulary spells a visible Latin-1 byte as itself, and the others as the characters from U+0100 up.
_INVISIBLE = [byte for byte in range(256) if byte == ord(" ") or not chr(byte).isprintable()]
_TO_LATIN_1 = dict(enumerate(_INVISIBLE, 256))


def texts_of(cache: Cache, part: Part) -> Iterator[list[bytes]]:
    """The UTF-8 text of a part's documents, some at a time."""
    spelling = _spelling(cache.folder.location, cache.manifest["tokenizer"]["identity"])
    before, after = (int(cache.settings.get(separator) is not None) for separator in ("bos_id", "eos_id"))
    for tokens, offsets in cache.document_blocks(part):
        sizes = spelling.sizes[tokens]
        if before:
            sizes[offsets[:-1]] = 0
        if after:
            sizes[offsets[1:] - 1] = 0
        slices = (slice(start, start + _SLICE_TOKENS) for start in range(0, len(tokens), _SLICE_TOKENS))
        text = b"".join(spelling.spell(tokens[stretch], sizes[stretch]) for stretch in slices)
        bounds = np.append(0, np.cumsum(sizes, dtype=np.int64))[offsets]
        yield [text[start:stop] for start, stop in pairwise(bounds.tolist())]


class _Spelling:
    """The bytes that each id stands for. Special tokens stand for none."""

    def __init__(self, spec: Json, vocab_size: int) -> None:
        model, pieces = spec["model"], [b""] * vocab_size
        vocabulary, has_bytes = model["vocab"], is_byte_level(spec)
        if isinstance(vocabulary, list):
            vocabulary = {token: number for number, (token, _) in enumerate(vocabulary)}
        for token, number in vocabulary.items():
            pieces[number] = _byte_level_piece(token) if has_bytes else _text_piece(token, model)
        for added in spec.get("added_tokens") or []:
            pieces[added["id"]] = b"" if added.get("special") else added["content"].encode()
        self.sizes = np.array([len(piece) for piece in pieces], np.int32)
        self._ends, self._bytes = np.cumsum(self.sizes), np.frombuffer(b"".join(pieces), np.uint8)

    def spell(self, tokens: NDArray[Any], sizes: NDArray[np.int32]) -> bytes:
        places = np.repeat(self._ends[tokens] - np.cumsum(sizes), sizes)
        return bytes(self._bytes[places + np.arange(len(places))].data)


@lru_cache(maxsize=4)
def _spelling(location: str, identity: str) -> _Spelling:
    """A worker keeps the table from one shard to the next. `identity` tells a cache that was built anew."""
    tokenizer = Cache(location).tokenizer
    return _Spelling(tokenizer.spec, tokenizer.vocab_size)


def _byte_level_piece(token: str) -> bytes:
    return token.translate(_TO_LATIN_1).encode("latin-1", errors="ignore")


def _text_piece(token: str, model: Json) -> bytes:
    if model.get("byte_fallback") and re.fullmatch(r"<0x[0-9A-F]{2}>", token):
        return bytes.fromhex(token[3:5])
    if prefix := model.get("continuing_subword_prefix"):
        token = token.removeprefix(prefix) if token.startswith(prefix) else f" {token}"
    if suffix := model.get("end_of_word_suffix"):
        token = token.replace(suffix, " ")
    return token.replace("▁", " ").encode()
