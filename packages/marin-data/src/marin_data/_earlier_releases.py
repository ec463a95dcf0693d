"""Whatever exists only so that things stored by earlier releases still open."""

from collections.abc import Callable
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from marin_data import _cache
from marin_data._cache.finished import Cache, TokenizedCache
from marin_data._cache.layout import MANIFEST, Part
from marin_data._errors import DataError
from marin_data._text.cutting import Shard, hash_of_plan

_LARGEST_ERROR = 0.001

# Pipelines store a `TokenizedCache` as a step's result, and their oldest records look for the class here.
vars(_cache)["TokenizedCache"] = TokenizedCache


def plan_of_finished_cache(cache: Cache, plan: Callable[[bool], list[Shard]]) -> list[Shard]:
    """The shards to compare a finished cache with. `plan(True)` takes every file in a folder, as releases once did."""
    built_from = cache.manifest.get("inputs")
    with suppress(DataError):
        if hash_of_plan(shards := plan(False)) == built_from:
            return shards
    if hash_of_plan(plan(True)) == built_from:
        raise DataError(
            f"The cache at {cache.folder.location} was built from all the files of its folder, and so would train on "
            "test or validation files, or on copies. Delete it, and it is built again without them."
        )
    return plan(False)


def estimate_document_bytes(cache: Cache, part: Part, scored_tokens: int) -> NDArray[np.float64]:
    """The size of each document's text, in a cache that stored only their total.

    The sizes add up to that total. They are refused if the scored ones could be more than 0.1% off.
    """
    blocks = cache.document_blocks(part)
    spelt = np.concatenate([np.diff(np.r_[0, np.cumsum(cache.spelt_bytes(t, ends))][ends]) for t, ends in blocks])
    total = part.record["bytes"]
    if spelt.sum() - total > len(spelt) / 2:  # The tokenizer puts a space before each document.
        spelt = np.maximum(spelt - 1, 0)
    unexplained, unscored = abs(spelt.sum() / total - 1), 1 - scored_tokens / part.record["tokens"]
    if unexplained * unscored > _LARGEST_ERROR:
        raise DataError(
            f"The cache at {cache.folder.location} does not record the size of each document, and its tokenizer "
            f"changes the text, so bits per byte cannot be counted on a part of it. Delete its {MANIFEST} and build it "
            "again."
        )
    return np.asarray(spelt * (total / max(spelt.sum(), 1)))
