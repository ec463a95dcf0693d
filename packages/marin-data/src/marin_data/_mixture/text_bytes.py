"""How many bytes of the user's text lie behind some tokens, where the tokens do not spell that text as it was."""

import numpy as np
from numpy.typing import NDArray

from marin_data._cache.finished import READ_TOKENS, Cache
from marin_data._cache.layout import Part
from marin_data._cache.stream import Stream
from marin_data._earlier_releases import estimate_document_bytes
from marin_data._order.interleave import Positions


def predicted_bytes(cache: Cache, stream: Stream, starts: Positions, stops: Positions) -> float:
    """The text in segments of `stream`, without their first tokens. They are in order, each inside one document."""
    total, base = 0.0, 0
    for part in stream.parts:
        here = slice(*starts.searchsorted([base, base + part.record["tokens"]]))
        if len(starts[here]):
            total += _bytes_in_part(cache, stream, part, starts[here] - base, stops[here] - base)
        base += part.record["tokens"]
    return total


def _bytes_in_part(cache: Cache, stream: Stream, part: Part, starts: Positions, stops: Positions) -> float:
    if "bytes" in part.record["hashes"]:
        document_bytes = stream.read_part(part, "bytes")
    else:
        document_bytes = estimate_document_bytes(cache, part, scored_tokens=int(np.sum(stops - starts)))
    offsets = stream.offsets(part)
    documents = offsets.searchsorted(starts, side="right") - 1
    # Neighbouring documents are read together, a bounded block at a time.
    is_apart = (np.diff(documents) > 1) | (np.diff(offsets[documents] // READ_TOKENS) > 0)
    total = 0.0
    for segments in np.split(np.arange(len(starts)), np.flatnonzero(is_apart) + 1):
        first, last = documents[segments[[0, -1]]]
        base, bounds = int(offsets[first]), offsets[first : last + 2] - offsets[first]
        tokens = stream.read_part(part, "tokens", base, base + int(bounds[-1]))
        first_text_token = int(cache.settings["bos_id"] is not None)
        sizes = _share_out(
            document_bytes[first : last + 1], cache.spelt_bytes(tokens, bounds), bounds, first_text_token
        )
        up_to = np.cumsum(sizes)
        total += float(np.sum(up_to[stops[segments] - base - 1] - up_to[starts[segments] - base]))
    return total


def _share_out(
    document_bytes: NDArray[np.number], spelt: Positions, bounds: Positions, first_text_token: int
) -> NDArray[np.float64]:
    """Shares each document's bytes among its tokens, in proportion to what they spell."""
    sizes, totals = spelt.astype(np.float64), np.diff(np.r_[0, np.cumsum(spelt)][bounds])
    # Many tokenizers put a space before the text, so the first byte of any excess is in the first token.
    space = np.clip(totals - document_bytes, 0, 1)
    sizes[bounds[:-1][space > 0] + first_text_token] -= space[space > 0]
    scale = np.divide(document_bytes, totals - space, out=np.zeros(len(totals)), where=totals > space)
    sizes *= np.repeat(scale, np.diff(bounds))
    return sizes
