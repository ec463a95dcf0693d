"""Counts the scored documents that are also trained on."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from marin_data._cache.finished import Cache, TokenizedCache, as_cache, document_hashes
from marin_data._cache.layout import Part
from marin_data._mixture.validation import scored_splits
from marin_data._order.interleave import Positions
from marin_data._order.permutation import Words, subkey
from marin_data._tokenizer.files import require_one_tokenizer

_SKETCH_TOKENS = 4


@dataclass(frozen=True)
class Overlap:
    documents: int
    """How many documents are scored."""
    trained_on: int
    """How many of those have an exact copy among the training documents."""
    by_source: dict[str, int]
    """The same count for each training source that has any."""


def overlap(
    scored: TokenizedCache | str | os.PathLike[str],
    training: Mapping[str, TokenizedCache | str | os.PathLike[str]],
    *,
    held_out: bool,
) -> Overlap:
    """Looks for the documents of `validation_set(scored, held_out=held_out)` in the training splits of `training`.

    Each source is read once at most, and memory grows only with the count of scored documents.
    """
    cache, sources = as_cache(scored), {name: as_cache(source) for name, source in training.items()}
    every = {cache.folder.location: cache} | sources
    require_one_tokenizer({name: each.manifest["tokenizer"]["parts"] for name, each in every.items()})
    splits = scored_splits(cache, held_out)
    parts = [part for split in splits for part in cache.parts(split)]
    documents = sum(part.record["documents"] for part in parts)
    suspects = {name: source for name, source in sources.items() if not _is_kept_out(cache, splits, source)}
    if not suspects or not documents:
        return Overlap(documents, 0, {})

    keys = [np.stack([_sketches(*block), document_hashes(*block)]) for block in _blocks(cache, parts)]
    sketches, hashes = np.concatenate(keys, axis=1)
    sketches, (hashes, copies) = np.unique(sketches), np.unique(hashes, return_counts=True)
    found_anywhere, by_source = np.zeros(len(hashes), np.bool_), {}
    for name, source in suspects.items():
        found = np.zeros(len(hashes), np.bool_)
        for tokens, starts, stops in _blocks(source, source.parts("train")):
            likely = _is_among(_sketches(tokens, starts, stops), sketches)
            candidates = document_hashes(tokens, starts[likely], stops[likely])
            found[hashes.searchsorted(candidates[_is_among(candidates, hashes)])] = True
        if found.any():
            by_source[name] = int(copies[found].sum())
            found_anywhere |= found
    return Overlap(documents, int(copies[found_anywhere].sum()), by_source)


def _is_kept_out(scored: Cache, splits: tuple[str, ...], source: Cache) -> bool:
    """Whether the way in which `source` was built proves that it trains on none of the scored documents."""
    if splits != ("validation",) or scored.row_length:
        return False
    if scored.manifest == source.manifest:
        return True
    shares = scored.settings["validation_share"], source.settings.get("validation_share")
    return None not in shares and shares[0] <= shares[1]


def _blocks(cache: Cache, parts: list[Part]) -> Iterator[tuple[NDArray[Any], Positions, Positions]]:
    """Tokens, with the start and the stop of each document in them, separators left out."""
    before, after = (int(cache.settings.get(separator) is not None) for separator in ("bos_id", "eos_id"))
    for part in parts:
        for tokens, offsets in cache.document_blocks(part):
            yield tokens, offsets[:-1] + before, offsets[1:] - after


def _sketches(tokens: NDArray[Any], starts: Positions, stops: Positions) -> Words:
    """A hash of each document's length and a few of its tokens. It is made without a loop, and rules most out."""
    lengths = stops - starts
    sketches = lengths.astype(np.uint64)
    for step in range(1, _SKETCH_TOKENS + 1):
        places = starts + lengths * step // (_SKETCH_TOKENS + 1)
        sketches = subkey(sketches, (tokens.take(places, mode="clip") * (lengths > 0)).astype(np.uint64))
    return sketches


def _is_among(values: Words, ordered: Words) -> NDArray[np.bool_]:
    found: NDArray[np.bool_] = ordered.take(ordered.searchsorted(values), mode="clip") == values
    return found
