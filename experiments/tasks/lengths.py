"""Items as token ids, cut to a model's length as lm-eval cuts them."""

import posixpath
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from marin_data import TextEncoder
from numpy.typing import NDArray

from experiments.errors import LadderError
from experiments.tasks.items import Item

Ids = NDArray[np.int32]
_MOST_NAMED = 5


class Request(NamedTuple):
    context: Ids
    continuation: Ids
    scored_text: str
    """The text that `continuation` encodes."""


class Encoded(NamedTuple):
    item: Item
    requests: list[Request]
    """One for each choice."""


@dataclass(frozen=True)
class TooLong:
    max_length: int
    cut: int
    """Items that were scored without the start of their context."""
    left_out: int
    """Items with a choice that is longer than the model reads."""
    first_cut: tuple[str, ...]
    first_left_out: tuple[str, ...]

    def notes(self) -> list[str]:
        """A sentence for each count that is not zero."""
        limit = f"than the {self.max_length:,} tokens that the model reads"
        said = [
            (self.cut, f"Cut from the left, for being longer {limit}", self.first_cut),
            (self.left_out, f"Left out, for a choice longer {limit}", self.first_left_out),
        ]
        return [
            f"{what}: {count:,} {'item' if count == 1 else 'items'} ({_places(first, count)})."
            for count, what, first in said
            if count
        ]


def _places(origins: Sequence[str], count: int) -> str:
    """Names each file once and without its folder, as in "arc.jsonl, lines 3, 8"."""
    numbers = defaultdict(list)
    for origin in origins:
        file_and_unit, _, number = origin.rpartition(" ")
        numbers[file_and_unit].append(number)
    places = [
        f"{posixpath.basename(file_and_unit)}{'s' if len(own) > 1 else ''} {', '.join(own)}"
        for file_and_unit, own in numbers.items()
    ]
    return "; ".join(places) + (", …" if count > len(origins) else "")


def too_long(tokenizer: str, items: Sequence[Item], max_length: int) -> TooLong:
    """What scoring would find, without a model."""
    return encode_items(tokenizer, items, max_length)[1]


def encode_items(
    tokenizer: str, items: Sequence[Item], max_length: int, prefix: Sequence[int] = ()
) -> tuple[list[Encoded], TooLong]:
    """The last token is predicted and not read, so a request may have one more than `max_length`."""
    encoder, room = TextEncoder(tokenizer), max_length + 1
    encoded, cut, left_out = [], [], []
    for item in items:
        requests = _requests(encoder, item, prefix)
        if any(len(request.continuation) > max_length for request in requests):
            left_out.append(item.origin)
            continue
        if any(len(context) + len(ids) > room for context, ids, _ in requests):
            cut.append(item.origin)
        fitting = [Request(context[-(room - len(ids)) :], ids, text) for context, ids, text in requests]
        encoded.append(Encoded(item, fitting))
    return encoded, TooLong(max_length, len(cut), len(left_out), (*cut[:_MOST_NAMED],), (*left_out[:_MOST_NAMED],))


def _requests(encoder: TextEncoder, item: Item, prefix: Sequence[int]) -> list[Request]:
    continuations = [item.continuation(choice) for choice in range(len(item.choices))]
    try:
        if item.beginnings:
            pairs = zip(item.beginnings, continuations, strict=True)
            requests = [_split(encoder, item.prompt + beginning, [text])[0] for beginning, text in pairs]
        else:
            requests = _split(encoder, item.prompt, continuations)
        return [request._replace(context=_started(encoder, request.context, prefix)) for request in requests]
    except LadderError as error:
        raise LadderError(f"{item.origin}: {error}.") from None


def _split(encoder: TextEncoder, prompt: str, continuations: list[str]) -> list[Request]:
    """Tokenizes each whole text, and splits them all at one place, where a token ends in every one of them.

    lm-eval splits before the prompt's trailing whitespace. Where a token spans that place, the split is at the last
    token boundary in the prompt, and the rest of the prompt is scored with every choice.
    """
    texts, bare = [prompt + continuation for continuation in continuations], prompt.rstrip()
    context, *wholes = encoder.encode([bare, *texts])
    if any(np.array_equal(whole, context) for whole in wholes):
        raise LadderError("the tokenizer makes no token of one of its choices")
    end, other_ends = len(bare), iter(range(len(prompt), -1, -1))
    while end and not all(len(ids) > len(context) and (ids[: len(context)] == context).all() for ids in wholes):
        end = next(other_ends)
        (context,) = encoder.encode([prompt[:end]])
    return [Request(context, ids[len(context) :], text[end:]) for ids, text in zip(wholes, texts, strict=True)]


def _started(encoder: TextEncoder, context: Ids, prefix: Sequence[int]) -> Ids:
    """A model needs a token to predict the first one from."""
    if not len(context) and not prefix:
        if (start := encoder.eos_id if encoder.bos_id is None else encoder.bos_id) is None:
            raise LadderError("the context is empty, and the tokenizer names no token to start from")
        prefix = [start]
    return np.concatenate([np.array(prefix, np.int32), context])
