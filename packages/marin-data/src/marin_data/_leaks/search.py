"""Which scored documents and task items largely stand in the training text."""

import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import KW_ONLY, dataclass, field
from functools import partial

import numpy as np
from numpy.typing import NDArray

from marin_data._cache.finished import Cache, TokenizedCache, as_cache
from marin_data._cache.layout import Part
from marin_data._errors import DataError
from marin_data._leaks.cache_text import texts_of
from marin_data._leaks.passages import BOILERPLATE_ITEMS, PASSAGE, Passages, PassageSet, compact, fold
from marin_data._mixture.validation import scored_documents, scored_splits
from marin_data._order.interleave import Positions
from marin_data._parallel import map_tasks

# A passage is boilerplate if this many documents hold it, scored or trained on.
_BOILERPLATE_DOCUMENTS = 10
_NEARLY_WHOLE = 0.9
_LONGER_THAN_AN_IDIOM = 80  # Bytes. Unrelated code shares many shorter stretches.
_EXAMPLES = 3
_EXCERPT_CHARACTERS = 160


@dataclass(frozen=True)
class ScoredSource:
    """The documents that `validation_set` scores, given the same arguments."""

    cache: TokenizedCache | str | os.PathLike[str]
    _: KW_ONLY
    held_out: bool
    max_bytes: int | None = None
    leave_out: Sequence[int] = field(default=(), metadata={"fingerprint": "unless_default"})


@dataclass(frozen=True)
class LeakExample:
    index: int
    text: str
    """The start of the document or item."""
    source: str
    """The training source in which most of it was found."""


@dataclass(frozen=True)
class Leaks:
    left_out: tuple[int, ...]
    """The indices of the leaked documents, for `validation_set`, or of the leaked items."""
    scored: int
    """How many remain."""
    scored_bytes: int
    examples: tuple[LeakExample, ...]


@dataclass(frozen=True)
class LeakReport:
    sources: dict[str, Leaks]
    texts: dict[str, Leaks]


def find_leaks(
    training: Mapping[str, TokenizedCache | str | os.PathLike[str]],
    scored: Mapping[str, ScoredSource],
    texts: Mapping[str, Sequence[str]] | None = None,
    executor: Executor | None = None,
    progress: Callable[[float], None] | None = None,
) -> LeakReport:
    """Looks for the `scored` documents and the `texts` in the training splits of `training`, which it reads once.

    Shards run on `executor`, or else in this process; the result is the same. `progress` gets the fraction done.
    """
    caches = {name: as_cache(training[name]) for name in sorted(training)}
    documents = {name: _read(name, source) for name, source in scored.items()}
    items = {name: _Scored(range(len(each)), encoded(name, each)) for name, each in (texts or {}).items()}
    hashes = [each.passages.hashes for each in (*documents.values(), *items.values())]
    wanted = PassageSet(np.concatenate([np.empty(0, np.uint64), *hashes]))
    found = _Found(wanted, caches, executor, progress or (lambda _: None))
    return LeakReport(
        {name: each.leaks(found, _leaked_documents) for name, each in documents.items()},
        {name: each.leaks(found, _leaked_items) for name, each in items.items()},
    )


def encoded(name: str, texts: Sequence[str]) -> list[bytes]:
    if isinstance(texts, str) or not all(isinstance(text, str) for text in texts):
        raise DataError(f'The texts of "{name}" must be a list of strings.')
    return [text.encode(errors="replace") for text in texts]


def _leaked_documents(passages: Passages, in_training: Positions) -> NDArray[np.bool_]:
    is_found, is_boilerplate = in_training > 0, passages.holders + in_training >= _BOILERPLATE_DOCUMENTS
    is_half_found = _is_half_found(passages, is_found, is_boilerplate, _LONGER_THAN_AN_IDIOM)
    return is_half_found | (passages.covered(is_found) > _NEARLY_WHOLE * passages.lengths)


def _leaked_items(passages: Passages, in_training: Positions) -> NDArray[np.bool_]:
    is_found, is_boilerplate = in_training > 0, passages.holders >= BOILERPLATE_ITEMS
    # Nearly whole is not enough, since the few bytes that follow a long instruction may be the question.
    is_whole_found = passages.covered(is_found) >= passages.lengths.clip(min=PASSAGE)
    return _is_half_found(passages, is_found, is_boilerplate, PASSAGE) | is_whole_found


def _is_half_found(
    passages: Passages, is_found: NDArray[np.bool_], is_boilerplate: NDArray[np.bool_], shortest: int
) -> NDArray[np.bool_]:
    """Whether half of each text, boilerplate aside, was found in stretches of at least `shortest` bytes."""
    boilerplate = passages.covered(is_boilerplate, shortest)
    own_found = passages.covered(is_found | is_boilerplate, shortest) - boilerplate
    return own_found >= ((passages.lengths - boilerplate) / 2).clip(min=shortest)


class _Found:
    """For each wanted passage, how many training documents hold it, and the last source that does."""

    def __init__(
        self, wanted: PassageSet, caches: dict[str, Cache], executor: Executor | None, progress: Callable[[float], None]
    ) -> None:
        self.hashes, self.source_names = wanted.hashes, list(caches)
        self.documents, self.sources = np.zeros((2, len(wanted.hashes)), np.int64)
        parts = [(name, part) for name, cache in caches.items() for part in cache.parts("train") if len(wanted.hashes)]
        tasks = ((caches[name], part) for name, part in parts)
        for done, (passages, counts) in enumerate(map_tasks(partial(_search_part, wanted), tasks, executor), 1):
            self.documents[passages] += counts
            self.sources[passages] = self.source_names.index(parts[done - 1][0])
            progress(done / len(parts))


def _search_part(wanted: PassageSet, task: tuple[Cache, Part]) -> tuple[Positions, Positions]:
    """The passages that one shard's training documents hold, and how many hold each."""
    counts = np.zeros(len(wanted.hashes), np.int64)
    for texts in texts_of(*task):
        _, passages = wanted.find([compact(fold(text)) for text in texts])
        np.add.at(counts, passages, 1)
    return np.flatnonzero(counts), counts[counts > 0]


class _Scored:
    def __init__(self, indices: Sequence[int], texts: list[bytes]) -> None:
        self._indices, self._texts = indices, texts
        self.passages = Passages([compact(fold(text)) for text in texts])

    def leaks(self, found: _Found, rule: Callable[[Passages, Positions], NDArray[np.bool_]]) -> Leaks:
        numbers = found.hashes.searchsorted(self.passages.hashes)
        leaked = np.flatnonzero(rule(self.passages, found.documents[numbers])).tolist()
        examples = []
        for place in leaked[:_EXAMPLES]:
            own = numbers[self.passages.owners == place]
            source = found.source_names[np.bincount(found.sources[own], found.documents[own] > 0).argmax()]
            examples.append(
                LeakExample(self._indices[place], excerpt(self._texts[place].decode(errors="replace")), source)
            )
        return Leaks(
            left_out=tuple(self._indices[place] for place in leaked),
            scored=len(self._texts) - len(leaked),
            scored_bytes=sum(map(len, self._texts)) - sum(len(self._texts[place]) for place in leaked),
            examples=tuple(examples),
        )


def excerpt(text: str) -> str:
    """The start of a text, on one line."""
    line = " ".join(text[: 10 * _EXCERPT_CHARACTERS].split())
    return line if len(line) <= _EXCERPT_CHARACTERS else f"{line[:_EXCERPT_CHARACTERS]}…"


def _read(name: str, source: ScoredSource) -> _Scored:
    if not isinstance(source, ScoredSource):
        raise DataError(f'"{name}" must be a ScoredSource(cache, held_out=...), not {source!r}.')
    cache = as_cache(source.cache)
    parts = cache.stream(*scored_splits(cache, source.held_out)).parts
    indices = np.setdiff1d(scored_documents(cache, parts, source.max_bytes), source.leave_out).tolist()
    texts = (text for part in parts for block in texts_of(cache, part) for text in block)
    chosen = set(indices)
    return _Scored(indices, [text for index, text in enumerate(texts) if index in chosen])
